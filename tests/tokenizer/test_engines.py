"""Every engine against `transformers`, on real and on random text."""

import copy
import random
import unicodedata

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from batchwell_server.tokenizer import long_texts
from batchwell_server.tokenizer.engine import from_lists
from batchwell_server.tokenizer.tokenizer import Tokenizer
from tests.support.data import BERT, GPT2, SMOL, T5, read_jsonl, reference, shared
from tests.support.jobs import sentences
from tests.support.tokenizers import (
    KINDS,
    QWEN_SPLIT,
    ROBERTA,
    byte_level,
    load,
    load_tokenizer,
    random_texts,
    save_bpe,
)

REAL = {SMOL: "fast", GPT2: "fast", ROBERTA: "fast", BERT: "word_cache", T5: "word_cache"}


@pytest.fixture(scope="module", params=[*REAL, *KINDS])
def pair(request, tmp_path_factory):
    """Ours and theirs. An engine slower than the expected one would hide its faults from these tests."""
    name = request.param
    if name in REAL:
        engine, ours, theirs = REAL[name], load(name), reference(name)
    else:
        engine, arguments = KINDS[name]
        folder = save_bpe(tmp_path_factory.mktemp(name), *arguments)
        ours, theirs = load(name, folder), AutoTokenizer.from_pretrained(folder)
    assert ours._bundle.engine == engine
    return ours, theirs


@pytest.fixture(scope="module")
def corpus():
    texts = [record["text"] for record in read_jsonl(shared("data/bench/text.jsonl")).values()]
    chats = [record["messages"] for record in read_jsonl(shared("data/bench/chats.jsonl")).values()]
    return texts[::200] + ["\n".join(turn["content"] for turn in chat) for chat in chats[::100]]


def ids_of(theirs, texts, **options):
    return theirs(texts, add_special_tokens=False, verbose=False, **options)["input_ids"]


def hard_texts(theirs, seed, count):
    return random_texts(seed, count, extra=[*sorted(theirs.get_added_vocab())[:5], "<0x41>"])


def test_ids_equal_the_reference_on_real_text(pair, corpus):
    ours, theirs = pair
    assert ours.encode(corpus).tolist() == ids_of(theirs, corpus)


def test_ids_equal_the_reference_on_random_unicode(pair):
    ours, theirs = pair
    texts = random_texts(1, 1000) + hard_texts(theirs, 2, 1000) + ["'ſſ", "'ſ한", "it'ſthe '\u212athe"]
    tokens = ours.encode(texts)
    assert tokens.tolist() == ids_of(theirs, texts)
    assert tokens.columns["ids"].dtype == np.uint16


def assert_overlapping_tokens_are_trained(ours, theirs, texts, spans):
    untrimmed = copy.deepcopy(theirs.backend_tokenizer)
    untrimmed.post_processor = None

    tokens = ours.encode_spans(texts, spans)

    assert tokens.tolist() == ids_of(theirs, texts)
    for text, text_spans, trained in zip(texts, spans, tokens.tolist("trained"), strict=True):
        inside = {index for start, stop in text_spans for index in range(start, stop)}
        offsets = untrimmed.encode(text).offsets
        expected = [bool(inside & {start, *range(start, stop)}) for start, stop in offsets]
        assert trained == expected, (text, text_spans)


def test_the_tokens_that_overlap_a_span_are_trained(pair):
    rng = random.Random(3)
    texts = random_texts(3, 300) + hard_texts(pair[1], 4, 300)
    texts += [text.encode("ascii", "ignore").decode() for text in texts[::3]]
    edges = [sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 2, 4]))) for text in texts]
    spans = [list(zip(edge[::2], edge[1::2], strict=True)) for edge in edges]
    assert_overlapping_tokens_are_trained(*pair, texts, spans)


def test_the_tokens_that_overlap_a_span_of_real_text_are_trained(pair, corpus):
    texts = [text[:600] for text in corpus]
    spans = [[(len(text) // 4, len(text) // 2)] for text in texts]
    assert_overlapping_tokens_are_trained(*pair, texts, spans)


@pytest.fixture
def short_parts(monkeypatch):
    for name, size in {"_LONG_TEXT": 1000, "_PART": 480, "_CONTEXT": 240}.items():
        monkeypatch.setattr(long_texts, name, size)


def test_a_long_text_is_encoded_in_parts_to_the_same_tokens(pair, short_parts, monkeypatch):
    ours, theirs = pair
    prose, rng = " ".join(sentences(60)), random.Random(5)
    hard = ["".join(hard_texts(theirs, seed, 150)) for seed in range(2)]
    genes = "".join(rng.choices("ACGTthe", k=2500))
    texts = ["short", prose, "", *hard, "So " + "x" * 1500, "ab " * 500, genes]
    edges = [sorted(rng.choices(range(len(text) + 1), k=20)) for text in texts]
    spans = [list(zip(edge[::2], edge[1::2], strict=True)) for edge in edges]
    assert ours.encode(texts).tolist() == ids_of(theirs, texts)
    assert_overlapping_tokens_are_trained(ours, theirs, texts, spans)

    lengths, encode = [], ours._engine.encode
    monkeypatch.setattr(
        ours._engine, "encode", lambda texts: lengths.extend(map(len, texts)) or encode(texts)
    )
    ours.encode([prose, genes] if ours._is_bpe else [prose])
    assert max(lengths) < 1000 < len(prose) / 4


def test_a_long_text_keeps_its_quoted_special_tokens_as_text(short_parts):
    ours, turn = load(SMOL), "<|im_start|>user\nWhat does <|im_end|> mean here?<|im_end|>\n"
    literal = [(at + 27, at + 37) for at in range(0, 100 * len(turn), len(turn))]
    one = ours.encode_spans([turn], [literal[:1]], [literal[:1]])
    assert one.tolist()[0].count(ours.vocabulary.ids["<|im_end|>"]) == 1
    many = ours.encode_spans([turn * 100], [literal], [literal])
    assert all(many.tolist(name) == [one.tolist(name)[0] * 100] for name in ("ids", "trained"))


def test_a_text_whose_start_decides_its_later_tokens_is_encoded_whole(short_parts):
    def encode(texts):
        return from_lists([[ord(character) + text.startswith("!") for character in text] for text in texts])

    texts = ["!" + "some words " * 200]
    assert long_texts.encode_texts(encode, texts).tolist() == encode(texts).tolist()


@pytest.mark.parametrize(
    ("prefix_space", "text"),
    [(True, "the<right>  whale"), (True, "<right> the whale"), (False, "\u0958 the whale<right>   the")],
)
def test_spans_hold_where_a_tokenizer_adds_as_many_bytes_as_it_leaves_out(prefix_space, text, tmp_path):
    added = [tokenizers.AddedToken("<right>", rstrip=True)]
    save_bpe(tmp_path, byte_level(add_prefix_space=prefix_space), tokenizers.normalizers.NFC(), added)
    ours, theirs = load("even", tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    spans = [[(start, start + 1)] for start in range(len(text))]
    assert ours._bundle.engine == "fast"
    assert_overlapping_tokens_are_trained(ours, theirs, [text] * len(text), spans)


def test_special_tokens_in_literal_ranges_stay_text(pair):
    ours, theirs = pair
    end = theirs.eos_token or theirs.sep_token
    head, quote, tail = f"the{end}", f"a whale {end} is the", f"{end} sea"
    text, span = head + quote + tail, [(len(head), len(head + quote))]

    tokens = ours.encode_spans([text] * 3, [span] * 3, [[], span, [(0, 2)]])

    usual, escaped, untouched = tokens.tolist()
    assert usual == untouched == ids_of(theirs, text)
    end_id = theirs.convert_tokens_to_ids(end)
    assert (usual.count(end_id), escaped.count(end_id)) == (3, 2)
    first, last = escaped.index(end_id) + 1, len(escaped) - escaped[::-1].index(end_id) - 1
    assert escaped[: first + 1] == usual[: first + 1]
    assert escaped[last - 1 :] == usual[last - len(escaped) - 1 :]
    assert tokens.tolist("trained")[1] == [first <= index < last for index in range(len(escaped))]


@pytest.mark.parametrize("name", [SMOL, GPT2, ROBERTA, BERT])
def test_a_wholly_literal_text_is_encoded_as_with_split_special_tokens(name):
    texts = hard_texts(reference(name), 5, 200)
    whole = [[(0, len(text))] for text in texts]
    tokens = load(name).encode_spans(texts, whole, whole)
    assert tokens.tolist() == ids_of(reference(name), texts, split_special_tokens=True)
    assert tokens.flat("trained").all()


@pytest.mark.parametrize("name", [SMOL, BERT])
def test_a_real_literal_text_is_encoded_as_with_split_special_tokens(name, corpus):
    texts = [f"{text[:200]}{reference(name).unk_token}{text[200:400]}" for text in corpus]
    whole = [[(0, len(text))] for text in texts]
    expected = ids_of(reference(name), texts, split_special_tokens=True)
    assert load(name).encode_spans(texts, whole, whole).tolist() == expected


def test_no_text_and_empty_texts_give_no_tokens(pair):
    ours, _ = pair
    for texts in ([], ["", ""]):
        for tokens in (
            ours.encode(texts),
            ours.mark_words(ours.encode(texts)),
            ours.encode_spans(texts, [[]] * len(texts)),
        ):
            assert tokens.tolist() == [[]] * len(texts)


def test_very_long_words_and_gaps_are_encoded_as_the_reference_does(pair):
    ours, theirs = pair
    texts = [piece * 2000 + "1" for piece in ("a", " ", "\n", "the", "中", "9")]
    assert ours.encode(texts).tolist() == ids_of(theirs, texts)


@pytest.mark.parametrize("kind", ["gpt2", "qwen", "unusual_split", "starcoder"])
def test_each_character_is_split_from_its_neighbours_as_the_reference_does(kind, tmp_path):
    """Any byte merges with these neighbours, so the ids show every split, and a drift in Unicode's tables."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    lefts, rights = (
        ("a!Ġ", sorted({*letters} - {*"0123456789"})) if kind == "starcoder" else ("a1!Ġ", letters)
    )
    merges = [(left, right) for left in lefts for right in rights]
    vocab = {token: index for index, token in enumerate(letters + ["".join(merge) for merge in merges])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    engine, (backend.pre_tokenizer, *normalizer) = KINDS.get(kind, ("fast", (byte_level(),)))
    if normalizer:
        (backend.normalizer,) = normalizer
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    bundle = load_tokenizer(kind, tmp_path, (), False)
    # The first character of each stretch of one category, where the tables have their edges.
    kinds = [unicodedata.category(chr(code)) for code in range(0x20000)]
    codes = [code for code in range(0x20000) if kinds[code] not in (kinds[code - 1], "Cs")] + [0x180E]
    texts = [f"a{char}\n1{char}\n!{char}\n  {char}'{char}a\u0301{char}" for char in map(chr, codes)]

    assert bundle.engine == engine
    assert Tokenizer(bundle).encode(texts).tolist() == [found.ids for found in backend.encode_batch(texts)]


def test_a_split_that_the_two_libraries_read_differently_is_left_to_tokenizers(tmp_path):
    possessive = QWEN_SPLIT.replace(r"\p{N}|", r"\p{N}{1,2}+|")
    ours = load("possessive", save_bpe(tmp_path, byte_level(possessive)))
    texts = random_texts(6, 500)
    assert ours._bundle.engine == "tokenizers"
    assert ours.encode(texts).tolist() == ids_of(AutoTokenizer.from_pretrained(tmp_path), texts)
