import itertools
import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import BERT, GPT2, reference, shared
from tests.support.encoders import losses_while_training, tiny_encoder
from tests.support.tasks import batch_of, dataset_of, seen
from tests.support.tokenizers import CHINESE_BERT, ROBERTA

CLS, SEP, MASK = 101, 102, 103
# With BERT's tokenizer each of these is one token, and each of the long ones several.
SHORT = ["the", "whale", "sea", "ship", "man", "boat", "old", "white"]
LONG = ["unbelievably", "snowboarding", "harpooneer"]


def texts_of(count, length, words=SHORT):
    rng = random.Random(0)
    return [{"text": " ".join(rng.choices(words, k=length))} for _ in range(count)]


@pytest.fixture
def mlm(server, folder):
    def make(records, options=None, **keywords):
        keywords = {"tokenizer": BERT, "task": {"mlm": options or {}}, "max_length": 512} | keywords
        return dataset_of(server, folder, records, **keywords)

    return make


def restored(batch):
    return torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])


def chosen_of(dataset):
    """Of examples of one length: whether each token between the special ones has a label."""
    (batch,) = dataset
    return (batch["labels"] != -100)[:, 1:-1].numpy()


def runs_of(row):
    return [len(list(run)) for flag, run in itertools.groupby(row) if flag]


def assert_share(count, total, share):
    assert abs(count / total - share) <= 4 * math.sqrt(share * (1 - share) / total)


def real_texts(name):
    if name == CHINESE_BERT:
        lines = shared("data/as-published/mgsm_zh.tsv").read_text(encoding="utf-8").splitlines()
        return [line.split("\t")[0] for line in lines]
    lines = shared("data/as-published/wikitext2_valid.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line.strip()]


@pytest.mark.parametrize("name", [BERT, ROBERTA, CHINESE_BERT])
@pytest.mark.parametrize("pattern", ["token", "word"])
def test_real_text_is_masked_at_the_stated_shares_and_its_labels_restore_it(name, pattern, mlm):
    texts, theirs = real_texts(name), reference(name)
    (batch,) = mlm([{"text": text} for text in texts], {"patterns": pattern}, tokenizer=name, max_length=1024)
    expected = theirs(texts, padding=True, return_tensors="pt", verbose=False)
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert torch.equal(restored(batch), expected["input_ids"])
    assert torch.equal(batch["attention_mask"], expected["attention_mask"])

    special = torch.tensor(theirs.all_special_ids)
    ordinary, chosen = ~torch.isin(expected["input_ids"], special), batch["labels"] != -100
    ids, labels = batch["input_ids"][chosen], batch["labels"][chosen]
    masked, kept = ids == theirs.mask_token_id, ids == labels
    assert chosen.any(1).all()
    assert not (chosen & ~ordinary).any()
    assert not torch.isin(ids[~masked], special).any()
    assert_share(len(ids), ordinary.sum(), 0.15)
    for count, share in ((masked.sum(), 0.8), (kept.sum(), 0.1), ((~masked & ~kept).sum(), 0.1)):
        assert_share(count, len(ids), share)

    if pattern == "word":
        for row, flags in enumerate(chosen.tolist()):
            fates = {(word, flag) for word, flag in zip(expected.word_ids(row), flags, strict=True)}
            assert len(fates) == len(dict(fates))


def test_token_chooses_the_share_of_each_example_and_favours_no_place(mlm):
    chosen = chosen_of(mlm(texts_of(2000, 30)))
    assert set(chosen.sum(1)) == {4, 5}
    for count in chosen.sum(0):
        assert_share(count, len(chosen), 0.15)


def test_span_chooses_runs_of_geometric_length(mlm):
    chosen = chosen_of(mlm(texts_of(20, 8000), {"patterns": "span"}, max_length=8192))
    lengths = Counter(length for row in chosen for length in runs_of(row))
    assert set(chosen.sum(1)) == {1200}
    assert set(lengths) == set(range(1, 11))
    for length, count in lengths.items():
        assert_share(count, lengths.total(), 0.2 * 0.8 ** (length - 1) / (1 - 0.8**10))


@pytest.mark.parametrize("pattern", ["word", "span"])
def test_words_are_chosen_whole(pattern, mlm):
    (batch,) = mlm(texts_of(200, 40, SHORT + LONG), {"patterns": pattern})
    for ids, chosen in zip(restored(batch).tolist(), (batch["labels"] != -100).tolist(), strict=True):
        inner = [token.startswith("##") for token in reference(BERT).convert_ids_to_tokens(ids)]
        assert all(chosen[index] == chosen[index - 1] for index in np.flatnonzero(inner))
        assert sum(flag and not continues for flag, continues in zip(chosen, inner, strict=True)) == 6


@pytest.mark.parametrize(("pattern", "direction"), [("upper", 1), ("lower", -1)])
def test_the_cuts_of_upper_and_lower_make_a_triangle(pattern, direction, mlm):
    chosen = chosen_of(mlm(texts_of(200, 5), {"patterns": pattern}))
    rows = {"".join(map(str, row[::direction] * 1)) for row in chosen}
    assert rows == {"00001", "00011", "00111", "01111"}


@pytest.mark.parametrize(
    ("patterns", "shares"),
    [
        ("auto", {"token": 0.9, "upper": 0.025, "lower": 0.025, "span": 0.05}),
        ({"upper": 3, "span": 1, "word": 0}, {"upper": 0.75, "span": 0.25}),
    ],
)
def test_each_example_draws_its_pattern_by_weight(patterns, shares, mlm):
    def pattern_of(row):
        runs = len(runs_of(row))
        return ("upper" if row[-1] else "lower") if runs == 1 else "span" if runs < 30 else "token"

    found = Counter(map(pattern_of, chosen_of(mlm(texts_of(1000, 320), {"patterns": patterns})).tolist()))
    assert set(found) == set(shares)
    for pattern, share in shares.items():
        assert_share(found[pattern], 1000, share)


@pytest.mark.parametrize("pattern", ["token", "word", "span", "upper", "lower"])
@pytest.mark.parametrize("mask_prob", [0.001, 0.9, 1])
def test_every_example_gets_a_label_and_one_that_can_have_none_is_dropped(pattern, mask_prob, mlm):
    texts = ["", "sea", "[SEP] [UNK]", "the sea", "the", "old [MASK] white whale ship man the boat"]
    options = {"patterns": pattern, "mask_prob": mask_prob, "ignore_token_ids": [1996]}
    dataset = mlm([{"text": text} for text in texts], options)
    (batch,) = dataset
    counts = (batch["labels"] != -100).sum(1).tolist()
    assert counts[:2] == [1, 1]
    assert counts[2] in (
        range(1, 6) if pattern in ("upper", "lower") else {0.001: [1], 0.9: [5, 6], 1: [6]}[mask_prob]
    )
    assert not torch.isin(batch["labels"], torch.tensor([1996, CLS, SEP, MASK])).any()
    assert dataset.stats()["dropped"] == {"no_label": 3}


def test_random_tokens_are_drawn_from_all_ordinary_ones(mlm):
    options = {"mask_prob": 1, "replace_prob": 0, "random_prob": 1, "ignore_token_ids": [7]}
    records = [{"input_ids": [2000] * 500}] * 1000
    (batch,) = mlm(records, options, tokenizer=CHINESE_BERT, pad_token_id=9)
    barred = {*reference(CHINESE_BERT).all_special_ids, 7, 9}
    assert set(batch["input_ids"][:, 1:-1].unique().tolist()) == set(range(21128)) - barred


def test_two_epochs_differ_from_the_same_cached_tokens_and_two_runs_agree(mlm, server, folder):
    dataset = mlm(texts_of(8, 50))
    (first,) = dataset
    tokenized = server.metric("batchwell_tokenized_tokens_total")
    dataset.set_epoch(1)
    (second,) = dataset
    assert torch.equal(restored(first), restored(second))
    assert not torch.equal(first["labels"], second["labels"])
    assert server.metric("batchwell_tokenized_tokens_total") == tokenized

    # Another batch size is another cache entry, so the masks are drawn again.
    (path,) = folder.iterdir()
    again = BatchDataset(
        server.address,
        data=str(path),
        tokenizer=BERT,
        task="mlm",
        max_length=512,
        batch_size=4,
        shuffle=False,
    )
    assert torch.equal(torch.cat([batch["input_ids"] for batch in again]), first["input_ids"])


@pytest.mark.parametrize(
    ("overlong", "rows"),
    [("split", [[11, 12, 13], [14, 15]]), ("truncate", [[11, 12, 13]]), ("truncate_left", [[13, 14, 15]])],
)
@pytest.mark.parametrize("ids", [[11, 12, 13, 14, 15], [CLS, 11, 12, 13, 14, 15, SEP]])
def test_each_piece_gets_its_own_special_tokens(overlong, rows, ids, mlm):
    batches = mlm([{"input_ids": ids}], {"patterns": "word"}, max_length=5, overlong=overlong)
    assert [restored(batch)[0].tolist() for batch in batches] == [[CLS, *row, SEP] for row in rows]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("attention", "mask"),
    [
        ("causal", ["1000", "1100", "1110", "0001"]),
        ("reverse", ["1110", "0110", "0010", "0001"]),
        ("full", ["1110", "1110", "1110", "0001"]),
    ],
)
def test_a_query_depends_on_exactly_the_tokens_that_it_may_see(attention, mask, implementation, mlm):
    dense = {"dense_mask": "float32"} if attention == "full" else {}
    (batch,) = mlm([{"text": "sea"}, {"text": "old man"}], {"attention": attention}, **dense)
    assert seen(batch["attention_mask"])[0] == mask
    model = tiny_encoder("bert", 30522, implementation)
    before = model(**batch).logits[0]
    for key in range(4):
        ids = batch["input_ids"].clone()
        ids[0, key] = 5000
        moved = (model(**batch | {"input_ids": ids}).logits[0] != before).any(-1)
        assert moved.tolist() == [query[key] == "1" for query in mask]


@pytest.mark.parametrize(("name", "kind"), [(BERT, "bert"), (ROBERTA, "roberta")])
@pytest.mark.parametrize(
    "keywords",
    [{"layout": "pack"}, {"layout": "pack", "dense_mask": "float32"}, {"padding_side": "left"}],
    ids=json.dumps,
)
def test_a_packed_or_left_padded_example_has_the_logits_that_it_has_alone(name, kind, keywords, mlm):
    records = [texts_of(1, length)[0] for length in (3, 9, 5, 2)]
    (batch,) = mlm(records, tokenizer=name, max_length=16, **keywords)
    theirs = reference(name)
    model = tiny_encoder(kind, len(theirs))
    logits, ids = model(**batch).logits.flatten(0, 1), batch["input_ids"].flatten()
    edges = [(ids == token).nonzero()[:, 0].tolist() for token in (theirs.cls_token_id, theirs.sep_token_id)]
    assert len(edges[0]) == len(records)
    for first, last in zip(*edges, strict=True):
        torch.testing.assert_close(logits[first : last + 1], model(ids[None, first : last + 1]).logits[0])


@pytest.mark.parametrize("layout", ["pad", "pack"])
def test_a_model_learns_from_the_batches_as_they_come(layout, mlm):
    losses = losses_while_training(
        tiny_encoder("bert", 30522), mlm(texts_of(4, 6), layout=layout, max_length=16)
    )
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"tokenizer": GPT2}, "needs a tokenizer with a mask token"),
        ({"mask_prob": 15}, {}, "<= 1.*mask_prob"),
        ({"mask_prob": 0}, {}, "> 0.*mask_prob"),
        ({"replace_prob": -0.1}, {}, ">= 0.*replace_prob"),
        ({"random_prob": 0.5}, {}, "add up to more than 1"),
        ({"patterns": "words"}, {}, 'Did you mean "word"'),
        ({"patterns": {"auto": 1}}, {}, 'Unknown pattern "auto"'),
        ({"patterns": {"word": 0}}, {}, "no pattern a weight above 0"),
        ({"attention": "upper"}, {}, "Choose from: full, causal, reverse"),
        ({"ignore_token_ids": [30522]}, {}, "ignore_token_ids is 30522.*0 to 30,521"),
        ({"ignore_token_ids": list(range(30522))}, {}, "ignore_token_ids leaves no token"),
        ({}, {"max_length": 2}, "Pass at least 3"),
        ({}, {"layout": "concat"}, "its own special tokens"),
    ],
)
def test_a_bad_spec_is_refused_with_the_reason(options, keywords, message, mlm):
    with pytest.raises(SpecError, match=message):
        list(mlm(texts_of(1, 5), options, **keywords))


def test_an_id_outside_the_vocabulary_names_its_line(server, folder):
    with pytest.raises(DataError, match="line 2: its input_ids hold 30522"):
        batch_of(server, folder, [{"input_ids": [5]}, {"input_ids": [30522]}], tokenizer=BERT, task="mlm")
