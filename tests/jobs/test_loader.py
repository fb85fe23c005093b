"""A tokenizer's description is used again for as long as nothing that it was made from changes."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from batchwell.errors import UnavailableError
from batchwell_server.jobs import loader
from batchwell_server.tokenizer.bundle import Locator
from batchwell_server.tokenizer.loading import describe, load_candidates
from batchwell_server.tokenizer.reference import locate
from tests.support.data import BERT
from tests.support.loopback import Handler, Host
from tests.support.tokenizers import token_a_byte


@pytest.fixture
def locator(tmp_path):
    token_a_byte(["<s>"], bos_token="<s>").save_pretrained(tmp_path / "saved")
    return Locator(name="saved", folder=tmp_path / "saved", added_tokens=(), trust_remote_code=False)


@pytest.fixture(autouse=True)
def described(tmp_path, monkeypatch):
    """Counts the loads by `transformers`, from an empty cache."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(loader, "describe", mock := Mock(side_effect=describe))
    return mock


def load(locator):
    return pickle.loads(loader.load_pickled(locator)[1])


def test_a_second_load_gives_the_same_without_importing_transformers(described, monkeypatch):
    bert = Locator(name=BERT, folder=None, added_tokens=("<new>",), trust_remote_code=False)
    assert load(bert) == load(bert) and described.call_count == 1
    code = f"""
import sys
from batchwell_server.jobs.loader import Locator, load_pickled, preload
sys.path[:] = {sys.path!r}
preload()
print(load_pickled({bert!r})[0].size, "transformers" in sys.modules)
"""
    monkeypatch.setenv("HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["30523", "False"]


def test_every_change_to_a_folder_or_to_the_added_tokens_is_seen(locator, described):
    definition, templates = locator.folder / "tokenizer.json", locator.folder / "additional_chat_templates"
    templates.mkdir()
    lowercase = json.dumps(json.loads(definition.read_text()) | {"normalizer": {"type": "Lowercase"}})
    seen = [load(locator)]
    for file, text in [
        (definition, lowercase),
        (locator.folder / "chat_template.jinja", "{{ 1 }}"),
        (locator.folder / "chat_template.jinja", "{{ 22 }}"),
        (templates / "tool_use.jinja", "{{ 3 }}"),
    ]:
        file.write_text(text)
        assert load(locator) == load(locator) == load_candidates(locator) not in seen
        seen.append(load(locator))
    assert described.call_count == 5
    assert load(replace(locator, added_tokens=("<new>",))).reference.vocabulary.size == 258


def test_another_commit_or_a_dead_hub_is_a_miss(locator, described, monkeypatch):
    pinned, on_hub = locate(locator), replace(locator, folder=None)
    moved = replace(pinned, folder=shutil.copytree(pinned.folder, pinned.folder.with_name("moved")))
    offline = replace(pinned, options={"local_files_only": True})
    for location, loads in [(pinned, 1), (offline, 2), (moved, 3)]:
        monkeypatch.setattr(loader, "locate", Mock(return_value=location))
        load(on_hub), load(on_hub)
        assert described.call_count == loads


class ModelHandler(Handler):
    """A hub with one commit of one model. It fails on the paths that hold `broken`."""

    def do_GET(self):
        files, commit = self.server.files, "c" * 40
        path = unquote(self.path.partition("?")[0])
        if any(part in path for part in self.server.broken):
            return self.answer(503)
        if "/tree/" in path:
            folder = path.partition(commit)[2].lstrip("/")
            names = (name for name in files if name.startswith(folder))
            listing = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in names]
            return self.answer(200, json.dumps(listing).encode())
        if path.startswith("/api/"):
            info = {"id": "org/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode())
        if (data := files.get(path.split("/", 5)[5])) is None:
            return self.answer(404, headers={"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        self.answer(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET


@pytest.fixture
def hub(locator, tmp_path, monkeypatch):
    with Host(ModelHandler) as host:
        host.files = {file.name: file.read_bytes() for file in locator.folder.iterdir()}
        host.files |= {"chat_template.jinja": b"new", "additional_chat_templates/tool_use.jinja": b"tools"}
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, host.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "ENDPOINT", host.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
        yield host


@pytest.mark.parametrize(
    "broken", ["chat_template.jinja", "tokenizer_config.json", "tool_use.jinja", "/tree/"]
)
def test_a_hub_that_fails_on_one_file_never_gives_half_a_tokenizer(broken, hub, locator):
    on_hub = replace(locator, name="org/name", folder=None)

    def check():
        vocabulary = load(on_hub).reference.vocabulary
        assert vocabulary.chat_templates == {"default": "new", "tool_use": "tools"}
        assert vocabulary.special_tokens == {"bos_token": "<s>"}

    hub.broken = [broken]
    with suppress(UnavailableError):
        check()
    hub.broken = []
    check()


def test_a_file_that_arrives_during_a_load_without_the_hub_is_read_next_time(locator, described, monkeypatch):
    def describe_while_another_server_downloads(*arguments):
        description = describe(*arguments)
        (locator.folder / "chat_template.jinja").write_text("late")
        return description

    offline = replace(locate(locator), options={"local_files_only": True})
    monkeypatch.setattr(loader, "locate", Mock(return_value=offline))
    described.side_effect = describe_while_another_server_downloads
    templates = [load(replace(locator, folder=None)).reference.vocabulary.chat_templates for _ in range(2)]
    assert templates == [{}, {"default": "late"}]


def test_a_new_package_or_edited_code_is_a_miss(locator, described, monkeypatch, tmp_path):
    (code := tmp_path / "edited.py").write_text("")
    monkeypatch.setitem(sys.modules, "transformers.edited", SimpleNamespace(__file__=str(code)))
    monkeypatch.syspath_prepend(tmp_path)

    def loads_after_a_restart():
        monkeypatch.setattr(loader, "_STARTED_NS", time.time_ns())
        described.reset_mock()
        load(locator), load(locator)
        return described.call_count

    load(locator)  # The file is newer than this process, so it may not be what ran.
    assert (loads_after_a_restart(), loads_after_a_restart()) == (1, 0)
    code.write_text("edited")
    assert loads_after_a_restart() == 1
    (tmp_path / "sentencepiece-1.0.dist-info").mkdir()
    assert loads_after_a_restart() == 1


def test_a_server_that_may_run_a_tokenizers_code_keeps_nothing(locator, described):
    load(locator)
    assert load(replace(locator, trust_remote_code=True)).reference.locator.trust_remote_code
    assert described.call_count == 2


def test_a_damaged_or_unusable_cache_is_a_miss(locator, described, tmp_path):
    expected = load(locator)
    [entry] = (
        file
        for file in (tmp_path / "assets").rglob("*")
        if b"<s>" in ((file.is_file() and file.read_bytes()) or b"")
    )
    entry.write_bytes(entry.read_bytes().replace(b"<s>", b"<t>"))
    assert load(locator) == expected
    shutil.rmtree(tmp_path / "assets")
    (tmp_path / "assets").write_text("no folder")
    assert load(locator) == expected and described.call_count == 3


def test_only_the_users_own_folder_is_private_and_only_a_private_one_is_read(locator, described, tmp_path):
    load(locator)
    folder = tmp_path / "assets" / f"batchwell-{os.getuid()}"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert folder.parent.stat().st_mode == locator.folder.stat().st_mode
    folder.chmod(0o777)
    load(locator)
    assert described.call_count == 2


def test_another_users_folder_is_not_used(locator, described, monkeypatch):
    monkeypatch.setattr(os, "getuid", Mock(return_value=os.getuid() + 1))
    assert load(locator) == load(locator) and described.call_count == 2


def test_an_import_path_that_cant_be_opened_is_passed_over(locator, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, "/" + "x" * 300])
    assert load(locator) == load_candidates(locator)
