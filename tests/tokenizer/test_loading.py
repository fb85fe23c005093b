import json
import os
import pickle
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from transformers import AutoTokenizer

from batchwell.errors import SpecError
from batchwell_server.tokenizer.bundle import Locator
from batchwell_server.tokenizer.loading import load_candidates
from batchwell_server.tokenizer.tokenizer import ENGINES, Tokenizer
from tests.support.data import BERT, GPT2, SMOL, T5, reference
from tests.support.ports import free_port
from tests.support.tokenizers import ROBERTA, byte_level, load, load_tokenizer, save_bpe


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_bpe(tmp_path_factory.mktemp("original"), byte_level())


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def edit_model(folder, **changes):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit(folder / "tokenizer.json", model=model | changes)


def run(code, **env):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("name", "offset"), [(SMOL, 0), (BERT, 0), (ROBERTA, 2), (T5, 0)])
def test_the_vocabulary_describes_the_reference(name, offset):
    vocabulary, theirs = load(name).vocabulary, reference(name)
    [bare] = load(name).encode(["A whale."]).tolist()
    assert [*vocabulary.prefix, *bare, *vocabulary.suffix] == theirs.encode("A whale.")
    assert (vocabulary.size, vocabulary.ids) == (len(theirs), theirs.get_vocab())
    assert vocabulary.special_ids >= set(theirs.all_special_ids)
    assert vocabulary.special_id("pad") == theirs.pad_token_id
    assert vocabulary.chat_templates.get("default") == theirs.chat_template
    assert vocabulary.position_offset == offset


def test_only_the_model_tells_bart_from_roberta(tmp_path):
    reference(ROBERTA).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", model_type="bart")
    assert load_tokenizer("bart", tmp_path, (), False).vocabulary.position_offset == 0


def test_added_tokens_get_the_references_ids_and_a_type_that_holds_them(saved):
    added = tuple(f"<{number}>" for number in range(65_000))
    theirs = AutoTokenizer.from_pretrained(saved)
    theirs.add_tokens(list(added))
    tokens = Tokenizer(load_tokenizer("saved", saved, added, False)).encode(["a <64999><3>"])
    assert tokens.tolist() == [theirs.encode("a <64999><3>")]
    assert tokens.columns["ids"].dtype == np.uint32


def test_the_files_own_padding_and_truncation_are_off(saved):
    theirs, texts = AutoTokenizer.from_pretrained(saved), ["a", "the whale " * 20]
    expected = theirs(texts)["input_ids"]
    theirs.backend_tokenizer.enable_truncation(4)
    theirs.backend_tokenizer.enable_padding(length=8)
    theirs.backend_tokenizer.save(str(saved / "tokenizer.json"))
    assert Tokenizer(load_tokenizer("saved", saved, (), False)).encode(texts).tolist() == expected


def test_a_setting_that_tokenizer_json_does_not_hold_is_honoured(saved):
    edit(saved / "tokenizer_config.json", split_special_tokens=True)
    ids = Tokenizer(load_tokenizer("saved", saved, (), False)).encode(["a</s>"]).tolist()
    assert ids == [AutoTokenizer.from_pretrained(saved).encode("a</s>")]
    assert len(ids[0]) > 2


def test_digests_follow_the_content_and_not_the_place(original, saved):
    def digests(folder, added=()):
        vocabulary = load_tokenizer(folder.name, folder, added, False).vocabulary
        return {vocabulary.content_digest, vocabulary.behaviour_digest}

    assert digests(saved) == digests(original)
    assert not digests(saved, ("<new>",)) & digests(original)
    edit(saved / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert not digests(saved) & digests(original)


def test_a_hub_name_never_means_a_local_folder(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(original, GPT2)
    assert load_tokenizer(f"{GPT2}@main", None, (), False).vocabulary.size == 50257
    for name in (str(original), f"./{GPT2}", f"../{tmp_path.name}/{GPT2}", f"{GPT2}@../.."):
        with pytest.raises(SpecError, match=r"Unknown tokenizer|no valid revision"):
            load_tokenizer(name, None, (), False)
    assert os.getcwd() == str(tmp_path)


@pytest.mark.parametrize("name", ["openai-community/no-such-model", f"{GPT2}@no-such-branch"])
def test_an_unknown_tokenizer_is_named(name):
    with pytest.raises(SpecError, match=f'Unknown tokenizer "{name}".*HF_TOKEN'):
        load_tokenizer(name, None, (), False)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "vocab", "{outside}"),
        ("tokenizer_config.json", "init_inputs", ["../{outside}"]),
        ("tokenizer_config.json", "fast_tokenizer_files", ["../tokenizer.4.0.0.json"]),
        ("special_tokens_map.json", "tokenizer_file", "{outside}"),
        ("config.json", "configuration_files", ["../config.4.0.0.json"]),
        ("tokenizer.json", "model", {"merges": "{outside}"}),
    ],
)
def test_a_setting_that_names_a_file_elsewhere_is_refused(file, key, value, saved, original):
    value = json.loads(json.dumps(value).replace("{outside}", str(original / "tokenizer.json")))
    edit(saved / file, **{key: value})
    with pytest.raises(SpecError, match=f"outside its folder.* in {file}"):
        load_tokenizer("saved", saved, (), False)


def test_the_paths_of_the_machine_that_saved_a_tokenizer_are_ignored(saved, original, tmp_path):
    other = save_bpe(tmp_path / "other", byte_level(), added=["<other>"]) / "tokenizer.json"
    edit(
        saved / "tokenizer_config.json", tokenizer_file=str(other), gguf_file=str(other), name_or_path="/old"
    )
    assert (
        load_tokenizer("saved", saved, (), False).vocabulary.ids == load("original", original).vocabulary.ids
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "can't be loaded"),
        (lambda folder: [file.unlink() for file in folder.iterdir()], "can't be loaded"),
        (lambda folder: edit_model(folder, dropout=0.1), "dropout"),
    ],
)
def test_an_unusable_folder_is_refused_with_the_cause(damage, message, saved):
    damage(saved)
    with pytest.raises(SpecError, match=message):
        load_tokenizer("saved", saved, (), False)


def test_a_model_without_its_tokenizer_files_is_refused(tmp_path):
    edit(tmp_path / "config.json", model_type="bert")
    with pytest.raises(SpecError, match="no vocabulary"):
        load_tokenizer("bert", tmp_path, (), False)


def test_without_a_hub_its_cache_serves_and_torch_is_never_imported():
    reference(BERT)
    code = f"""
import sys
from batchwell_server.jobs.loader import load_pickled
from batchwell_server.tokenizer.bundle import Locator
def load(name):
    return load_pickled(Locator(name=name, folder=None, added_tokens=(), trust_remote_code=False))[0]
print(load({BERT!r}).size, "torch" in sys.modules)
try:
    load("openai-community/not-cached")
except Exception as error:
    print(type(error).__name__)
"""
    output = run(
        code, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"
    )
    assert output.split() == ["30522", "False", "UnavailableError"]


class Panic(BaseException):
    """As Rust's reaches Python."""


def test_an_engine_that_panics_is_passed_over_but_a_workers_own_trouble_is_raised(original, monkeypatch):
    locator = Locator(name="original", folder=original, added_tokens=(), trust_remote_code=False)
    candidates = load_candidates(locator)
    monkeypatch.setitem(ENGINES, "fast", Mock(side_effect=[Panic, MemoryError]))
    assert candidates.choose()._bundle.engine == "tokenizers"
    with pytest.raises(MemoryError):
        candidates.choose()


def test_a_worker_loads_only_its_engine_and_starts_no_thread(original, tmp_path):
    locator = Locator(name="original", folder=original, added_tokens=(), trust_remote_code=False)
    (tmp_path / "candidates").write_bytes(pickle.dumps(load_candidates(locator)))
    code = f"""
import pickle, sys, psutil
candidates = pickle.load(open({str(tmp_path / "candidates")!r}, "rb"))
threads = psutil.Process().num_threads()
tokenizer = candidates.choose()
tokenizer.encode_spans(["the whale " * 1000] * 100, [[(3, 9)]] * 100)
print(psutil.Process().num_threads() - threads, *{{"tokenizers", "transformers", "torch"}} & set(sys.modules))
"""
    assert run(code).split() == ["0"]
