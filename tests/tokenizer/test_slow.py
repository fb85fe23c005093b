"""Tokenizers that only their own Python code can run."""

import random

import pytest
from transformers import AutoTokenizer

from batchwell.errors import SpecError
from batchwell_server.tokenizer import long_texts
from batchwell_server.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import load, load_tokenizer, random_texts, save_slow


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return save_slow(tmp_path_factory.mktemp("slow"))


@pytest.fixture(scope="module")
def ours(slow):
    return load("slow", slow)


@pytest.fixture(scope="module")
def theirs(slow):
    return AutoTokenizer.from_pretrained(slow, trust_remote_code=True)


def test_its_code_never_runs_without_the_operators_flag(tmp_path):
    code = save_slow(tmp_path / "own") / "tokenization_pieces.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{code.read_text()}")
    with pytest.raises(SpecError, match="serve --trust-remote-code"):
        load_tokenizer("own", code.parent, (), False)
    assert not (tmp_path / "ran").exists()
    load_tokenizer("own", code.parent, (), True)
    assert (tmp_path / "ran").exists()


def test_a_failure_of_its_own_code_is_called_that(tmp_path):
    code = save_slow(tmp_path) / "tokenization_pieces.py"
    code.write_text(code.read_text().replace("self.pieces = ", "pieces = "))
    with pytest.raises(SpecError, match=r"AttributeError.*Its own code failed"):
        load_tokenizer("own", tmp_path, (), True)


def test_ids_equal_the_reference(ours, theirs):
    texts = random_texts(1, 300, extra=["</s>"])
    assert ours.encode(texts).tolist() == [theirs.encode(text, add_special_tokens=False) for text in texts]
    assert (ours.vocabulary.prefix, ours.vocabulary.suffix) == ((1,), ())


def test_a_long_text_is_never_cut_for_a_tokenizers_own_code(ours, monkeypatch):
    """SentencePiece gives other tokens for a part than for the whole, far from any cut."""
    for name, size in {"_LONG_TEXT": 1000, "_PART": 480, "_CONTEXT": 240}.items():
        monkeypatch.setattr(long_texts, name, size)
    text, given, encode = "the whale is singing. " * 100, [], ours._engine.encode
    monkeypatch.setattr(ours._engine, "encode", lambda texts: given.extend(texts) or encode(texts))
    ours.encode([text])
    assert given == [text]


def test_the_tokens_that_overlap_a_span_are_trained(ours, theirs):
    rng = random.Random(0)
    for _ in range(300):
        text = "x" + "".join(rng.choices([" the", " whale", "ing", "he", " ", "a", "中", "."], k=8))
        start, stop = sorted(rng.sample(range(1, len(text) + 1), 2))
        expected, edge = [], -1  # The first piece is a space that the text doesn't hold.
        for piece in theirs.tokenize(text):
            expected.append(edge < stop and edge + len(piece) > start)
            edge += len(piece)
        trained = ours.encode_spans([text], [[(start, stop)]]).tolist("trained")
        assert trained == [expected], (text, start, stop)


def test_a_special_token_in_a_literal_range_stays_text(ours, theirs):
    tokens = ours.encode_spans(["a</s>b</s>c</s>d"], [[(5, 15)]], [[(5, 11)]])
    assert theirs.convert_ids_to_tokens(tokens.tolist()[0]) == [*"▁a", "</s>", *"▁b</s>c", "</s>", *"▁d"]
    assert tokens.tolist("trained") == [[False] * 3 + [True] * 8 + [False] * 2]


def test_words_follow_its_pieces(ours, theirs):
    tokens = ours.mark_words(ours.encode(["the whale is 中文"]))
    assert theirs.convert_ids_to_tokens(tokens.tolist()[0]) == ["▁the", "▁wh", "ale", *"▁is▁中文"]
    assert tokens.tolist("word_start") == [[1, 1, 0, 1, 0, 0, 1, 0, 1]]


@pytest.mark.parametrize("file", ["pieces.txt", "tokenization_pieces.py"])
def test_a_changed_file_changes_the_digest_and_stops_a_worker_that_loads_it_late(file, tmp_path):
    before = load_tokenizer("slow", save_slow(tmp_path), (), True)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes() + b"\n")
    assert (
        load_tokenizer("slow", tmp_path, (), True).vocabulary.content_digest
        != before.vocabulary.content_digest
    )
    with pytest.raises(SpecError, match="has changed"):
        Tokenizer(before).encode(["a"])
