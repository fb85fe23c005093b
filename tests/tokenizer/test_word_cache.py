"""Encoding each word once gives the ids of the whole text. See also BERT and T5 in `test_engines.py`."""

import random
import sys
import tracemalloc

import pytest
import regex
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from batchwell_server.tokenizer import word_cache_engine
from tests.support.data import BERT, T5, read_jsonl, reference, shared
from tests.support.tokenizers import CHINESE_BERT, load, random_texts

CHARACTERS = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
# Characters that SentencePiece's normalizer maps, and that form one grapheme cluster with a neighbour.
CLUSTERS = ["\u0344\u0301", "\uff9e\u0301", "\u0e33\u0301", "\xa0\u0301", "\u200d\u0301", "\u0600", "\r\n"]


def assert_same_ids(ours, theirs, texts):
    expected = theirs(texts, add_special_tokens=False, verbose=False)["input_ids"]
    for text, ids, right in zip(texts, ours.encode(texts).tolist(), expected, strict=True):
        assert ids == right, ascii(text[:300])


def saved(folder, added=(), **components):
    """T5's normalizer and split, or others. Each character is a token, so the ids show every difference."""
    t5 = reference(T5).backend_tokenizer
    backend = Tokenizer(
        models.Unigram([("<unk>", 0), *((char, -1) for char in ["▁", *CHARACTERS[:0x3100]])], 0)
    )
    backend.normalizer, backend.pre_tokenizer = t5.normalizer, t5.pre_tokenizer
    for name, component in components.items():
        setattr(backend, name, component)
    backend.add_tokens(list(added))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return load("saved", folder), AutoTokenizer.from_pretrained(folder)


def test_words_that_depend_on_their_neighbours_get_the_references_ids(tmp_path):
    flags = ("lstrip", "rstrip", "single_word", "special", "normalized")
    added = [AddedToken(f"<{flag}>", **{"normalized": False, flag: True}) for flag in flags]
    ours, theirs = saved(tmp_path, added)
    assert ours.engine_name == "word_cache"
    texts = random_texts(0, 3000, extra=CLUSTERS) + random_texts(1, 3000, extra=[*map(str, added), *CLUSTERS])
    assert_same_ids(ours, theirs, texts)


@pytest.mark.parametrize("name", [BERT, T5])
@pytest.mark.parametrize("added", [(), ("ab", "a-b", "b.")])
def test_plain_words_get_their_ids_beside_marks_and_added_tokens(name, added, tmp_path):
    """In small calls, since one odd word sends all the new words of its call the slow way."""
    theirs, rng = AutoTokenizer.from_pretrained(name), random.Random(0)
    theirs.add_tokens(list(added))
    theirs.save_pretrained(tmp_path)
    ours, pieces = load("saved", tmp_path), [*"abXq7   ,.;:!?\"'()-#\u0301\v", "the", "ing", "z" * 101]
    assert ours.engine_name == "word_cache"
    for _ in range(1000):
        assert_same_ids(ours, theirs, ["".join(rng.choices(pieces, k=rng.randrange(14))) for _ in range(2)])


def test_splits_of_equal_score_are_decided_as_in_the_reference():
    assert_same_ids(load(T5), reference(T5), [mark * count for mark in "-.=*_0" for count in range(1, 100)])


def numbered(*tokens):
    return {token: index for index, token in enumerate(tokens)}


@pytest.mark.parametrize(
    ("model", "spaces", "texts"),
    [
        (models.BPE(numbered("a", "b"), []), "", ["Q", "ab"]),
        (models.WordPiece(numbered("?", "▁a", "▁,"), unk_token="?"), "▁", ["Q", "a,"]),
        (models.Unigram([("<unk>", 0), ("▁a", -1), ("▁,", -1)], 0), "▁", ["Q", "a,"]),
        (models.Unigram([("<unk>", 0), ("▁", -1), ("_", -1)], 0), "▁_", ["a", "b"]),
    ],
    ids=["dropped", "unknown word", "unknown start", "another start"],
)
def test_words_that_begin_with_no_starting_token_keep_their_own_ids(model, spaces, texts, tmp_path):
    split = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), *map(pre_tokenizers.Metaspace, spaces)]
    )
    ours, theirs = saved(tmp_path, model=model, normalizer=normalizers.BertNormalizer(), pre_tokenizer=split)
    assert_same_ids(word_cache_engine.WordCacheEngine(ours._bundle), theirs, texts)


@pytest.mark.parametrize("texts", [[""], ["", " ", "\n"], ["", "a", ""]])
def test_texts_with_no_words_have_no_ids(texts):
    assert_same_ids(load(BERT), reference(BERT), texts)
    assert load(BERT).encode([]).tolist() == []


@pytest.mark.parametrize(
    "settings",
    [
        {"added": ["a e"]},
        {"added": ["中文"], "normalizer": normalizers.BertNormalizer()},
        {"normalizer": normalizers.Replace("a e", "T")},
        {"normalizer": normalizers.Replace(Regex("^a"), "T")},
        {"normalizer": normalizers.Prepend("T")},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {
            "pre_tokenizer": pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]
            )
        },
    ],
)
def test_a_tokenizer_that_looks_across_spaces_is_not_cached_by_word(settings, tmp_path):
    ours, _ = saved(tmp_path, **{"normalizer": normalizers.NFC()} | settings)
    assert ours.engine_name == "tokenizers"


def test_every_character_that_joins_a_space_is_known():
    everything = "".join(CHARACTERS)
    after = regex.findall(r"[\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}]", everything)
    before = regex.findall(r"\p{GCB=Prepend}", everything)
    words = [*(f"{char}a" for char in after), *(f"a{char}" for char in before)]
    assert len(words) > 2000 and all(map(word_cache_engine._may_join_a_space, words))


def test_a_full_cache_is_emptied_and_changes_no_id(monkeypatch):
    monkeypatch.setattr(word_cache_engine, "_CACHE_BYTES", 50_000)
    for seed in range(5):
        assert_same_ids(load(BERT), reference(BERT), random_texts(seed, 300))
    load(BERT).encode(["two words"])
    assert len(load(BERT)._engine._cache) == 2


@pytest.mark.parametrize("stem", ["word", "ภาษาไทย" * 20 + "🙂"], ids=["short", "long"])
def test_the_cache_counts_the_memory_that_it_takes(stem):
    engine = word_cache_engine.WordCacheEngine(load(BERT)._bundle)
    texts = [" ".join(f"{stem}{number}" for number in range(2000))]
    tracemalloc.start()
    engine.encode(texts)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.75 < taken / engine._cache_bytes < 1.25


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name",
    [
        *(BERT, T5, CHINESE_BERT, "google-bert/bert-base-multilingual-cased"),
        *("FacebookAI/xlm-roberta-base", "albert/albert-base-v2"),
    ],
)
def test_real_tokenizers_on_every_character_and_on_a_corpus(name):
    ours, theirs = load(name), reference(name)
    assert ours.engine_name == "word_cache"
    assigned = regex.findall(r"[^\p{Cn}\p{Co}\p{Han}]", "".join(CHARACTERS)) + CHARACTERS[::101]
    assert_same_ids(ours, theirs, [f"a {c}\u0301b{c} {c} e\n{c}{c}\n" for c in assigned])
    assert_same_ids(
        ours, theirs, random_texts(2, 20_000, extra=[*sorted(theirs.get_added_vocab())[-6:], *CLUSTERS])
    )
    corpus = [record["text"] for record in read_jsonl(shared("data/bench/text.jsonl")).values()]
    assert_same_ids(ours, theirs, corpus[::5])
