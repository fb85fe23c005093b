import importlib.util
import sys

import pytest

from batchwell.errors import SpecError
from batchwell_server.cli import serve
from batchwell_server.store.store import open_store
from tests.support.cli import run

MIB = 1 << 20


@pytest.mark.parametrize(
    ("location", "size", "remedy"),
    [
        ("ftp://me:hunter2@host/tokens", None, "ftp:// URL. Give a folder's path"),
        ("simplecache::s3://bucket/hunter2", None, "chained"),
        ("s3://me:hunter2/x@bucket", None, "Credentials come from"),
        ("s3://", None, "s3://BUCKET/PATH"),
        ("s3://bucket/tokens", MIB, "lifecycle rules"),
        ("gs://bucket/tokens", None, r"needs gcsfs.*\[all\]"),
    ],
)
def test_a_location_that_can_never_work_is_refused(monkeypatch, location, size, remedy):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SpecError, match=remedy) as error:
        open_store(location, size)
    assert "hunter2" not in str(error.value)


@pytest.fixture
def chosen(monkeypatch):
    """Runs a command up to where it would serve, and gives the store that it chose, or its error."""
    seen = []

    async def record(settings, *_, **__):
        seen.append((settings.store, settings.store_bytes, settings.store_private))

    monkeypatch.setattr(serve, "_serve", record)
    monkeypatch.setattr(serve, "_start_logging", lambda level: None)

    def choose(command, **env):
        result = run(*command.split(), env=env)
        return result.err if result.status else seen.pop()

    return choose


def test_serve_has_a_store_only_if_one_is_named(chosen):
    assert chosen("serve") == (None, None, False)
    assert chosen("serve --store /s") == ("/s", None, False)
    assert chosen("serve --store-size 5", BATCHWELL_STORE="/s") == ("/s", 5 * MIB, False)
    assert chosen("serve --store-size 5", BATCHWELL_STORE="off")[0] is None
    assert "Name a folder with --store" in chosen("serve --store-size 5")


def test_a_private_server_has_a_bounded_store_in_the_users_cache(chosen, monkeypatch, user_cache):
    assert chosen("private socket") == (f"{user_cache}/batchwell", 10240 * MIB, True)
    assert chosen("private socket", BATCHWELL_STORE="/s", BATCHWELL_STORE_SIZE="7") == ("/s", 7 * MIB, True)
    assert chosen("private socket", BATCHWELL_STORE="s3://bucket")[:2] == ("s3://bucket", None)
    assert chosen("private socket", BATCHWELL_STORE="OFF")[0] is None
    for platform, cache in {"linux": ".cache", "darwin": "Library/Caches"}.items():
        monkeypatch.setattr(sys, "platform", platform)
        assert chosen("private socket", XDG_CACHE_HOME="", HOME="/me")[0] == f"/me/{cache}/batchwell"


@pytest.mark.parametrize("command", ["serve", "private socket"])
def test_a_bad_value_names_its_variable(chosen, command):
    for size in ("10GB", "0", "-1"):
        assert "BATCHWELL_STORE_SIZE" in chosen(command, BATCHWELL_STORE="/s", BATCHWELL_STORE_SIZE=size)
    assert 'takes a folder, a URL or "off"' in chosen(command, BATCHWELL_STORE="false")
