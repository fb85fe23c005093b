import itertools

import pytest
import torch
from transformers import DataCollatorWithPadding

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import BERT, SMOL, T5, reference
from tests.support.jobs import sentences
from tests.support.sources import save
from tests.support.tasks import as_lists, batch_of, dataset_of
from tests.support.tokenizers import ROBERTA

TEXTS = ["Where is my card?", "", "Größe 天气 " * 6, "It was declined, twice."]
SINGLE, MULTI = "single_label_classification", "multi_label_classification"


def labelled(*labels):
    return [{"text": text, "label": label} for text, label in zip(itertools.cycle(TEXTS), labels)]


def from_transformers(name, labels, *texts, max_length=64):
    tokenizer = reference(name)
    encoded = tokenizer(*texts, truncation=True, max_length=max_length)
    rows = [{key: encoded[key][at] for key in encoded} | {"label": label} for at, label in enumerate(labels)]
    return DataCollatorWithPadding(tokenizer)(rows)


def assert_same(batch, expected):
    assert as_lists(batch) == as_lists(expected)
    assert {key: one.dtype for key, one in batch.items()} == {key: one.dtype for key, one in expected.items()}


@pytest.fixture
def classify(server, folder):
    def make(records, options=None, tokenizer=BERT, **keywords):
        task = {"classification": options}
        return dataset_of(server, folder, records, tokenizer=tokenizer, task=task, **keywords)

    return make


@pytest.mark.parametrize(
    ("labels", "options", "expected", "names", "problem_type"),
    [
        (["sad", "glad", " sad", "mad"], {}, [2, 0, 2, 1], ["glad", "mad", "sad"], SINGLE),
        ([10, "2", 0.0, "2.0"], {}, [10, 2, 0, 2], [*map(str, range(11))], SINGLE),
        ([True, False, True, True], {}, [1, 0, 1, 1], ["false", "true"], SINGLE),
        (
            ["sad", 2, "glad", 0],
            {"labels": ["sad", "glad", "mad"]},
            [0, 2, 1, 0],
            ["sad", "glad", "mad"],
            SINGLE,
        ),
        ([5, 1, 1, 3], {"labels": [1, 3, 5]}, [2, 0, 0, 1], ["1", "3", "5"], SINGLE),
        ([1, -100, "0.1", 4], {}, [1.0, -100.0, 0.1, 4.0], ["target"], "regression"),
        ([1, 2, 3, 4], {"labels": ["stars"]}, [1.0, 2.0, 3.0, 4.0], ["stars"], "regression"),
        (["[0-9]", "[10, 20)"] * 2, {}, [0, 1, 0, 1], ["[0-9]", "[10, 20)"], SINGLE),
        ([1, 2, 3, 4], {"problem_type": "regression"}, [1.0, 2.0, 3.0, 4.0], ["target"], "regression"),
        (
            [[], ["b", "a"], "b", '["a"]'],
            {},
            [[0.0, 0.0], [1.0, 1.0], [0.0, 1.0], [1.0, 0.0]],
            ["a", "b"],
            MULTI,
        ),
        ([[0], [0, 1], [1], [1]], {}, [[1.0, 0.0], [1.0, 1.0], [0.0, 1.0], [0.0, 1.0]], ["0", "1"], MULTI),
        ([[0, 0, 1.0]] * 4, {}, [[0.0, 0.0, 1.0]] * 4, ["0", "1", "2"], MULTI),
    ],
)
def test_labels_of_every_kind(classify, labels, options, expected, names, problem_type):
    dataset = classify(labelled(*labels), options)
    [batch] = dataset
    assert_same(batch, from_transformers(BERT, expected, TEXTS))
    assert dataset.label_names == names
    assert dataset.label_config == {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": problem_type,
    }


@pytest.mark.parametrize("max_length", [11, 12])
@pytest.mark.parametrize("name", [BERT, ROBERTA, SMOL, pytest.param(T5, marks=pytest.mark.slow)])
def test_texts_and_pairs_are_cut_as_the_tokenizer_cuts_them(classify, name, max_length):
    lengths = list(itertools.product((1, 3, 4, 5, 6, 9), repeat=2))
    firsts, seconds = ([" ".join(["the"] * pair[side]) for pair in lengths] for side in (0, 1))
    labels = [at % 3 for at in range(len(lengths))]
    records = [
        {"premise": a, "hypothesis": b, "label": c} for a, b, c in zip(firsts, seconds, labels, strict=True)
    ]
    [batch] = classify(records, tokenizer=name, max_length=max_length)
    assert_same(batch, from_transformers(name, labels, firsts, seconds, max_length=max_length))
    [batch] = classify(labelled(0, 1, 1, 0)[2:], tokenizer=name, max_length=max_length)
    assert_same(batch, from_transformers(name, [1, 0], TEXTS[2:], max_length=max_length))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "jsonl.gz", "parquet"])
def test_all_names_are_found_before_the_first_batch_of_a_sorted_file(server, folder, suffix):
    """Both splits and every rank get one map, although each sees only some of the names."""
    names = ["a"] * 1500 + ["b"] * 40 + ["c"]
    records = [
        {"Text": text, "Category": name} for text, name in zip(sentences(len(names)), names, strict=True)
    ]
    spec = {"tokenizer": BERT, "task": "classification", "max_length": 64, "batch_size": 8, "shuffle": False}
    spec |= {
        "data": save(folder / f"sorted.{suffix}", records),
        "validation_share": 0.1,
        "shuffle_window": 16384,
    }
    for split, rank in (("train", 0), ("validation", 1)):
        dataset = BatchDataset(server.address, split=split, rank=rank, world_size=2, **spec)
        assert next(iter(dataset))["labels"].tolist() == [0] * 8
        assert dataset.label_names == ["a", "b", "c"]


def test_a_mixture_has_the_names_of_all_its_sources(server, folder):
    mixture = {name: {"data": save(folder / f"{name}.jsonl", labelled(name)), "weight": 1} for name in "yx"}
    spec = {"tokenizer": BERT, "task": "classification", "max_length": 64, "batch_size": 2, "repeat": True}
    batch = next(iter(dataset := BatchDataset(server.address, mixture=mixture, **spec)))
    assert [dataset.label_names[label] for label in batch["labels"]] == [
        one.source for one in batch.info.origins
    ]


def test_a_resume_is_refused_where_the_names_have_changed(server, folder):
    path = save(folder / "data.jsonl", labelled("b", "c", "b", "c"))
    spec = {"data": path, "tokenizer": BERT, "task": "classification", "max_length": 64, "batch_size": 2}
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    save(path, labelled("b", "c", "b", "a"))
    with pytest.raises(SpecError, match=r'option labels was \["b", "c"\] and is now \["a", "b", "c"\]'):
        BatchDataset(server.address, **spec).load_state_dict(state)


@pytest.mark.parametrize("labels", [(0, 1, 1, 0), (0.5, 1, 2, 3), ([0], [1], [0, 1], [])])
def test_a_batch_has_no_filler_beside_real_rows(classify, labels):
    batches = [batch for rank in range(3) for batch in classify(labelled(*labels), rank=rank, world_size=3)]
    assert sorted(len(batch["labels"]) for batch in batches) == [1, 1, 2]
    assert not torch.cat([batch.info.filler for batch in batches]).any()
    assert batches[0].info.loss_tokens == 4


@pytest.mark.parametrize(
    ("records", "options", "error", "message"),
    [
        (
            labelled("sad", "gald"),
            {"labels": ["sad", "glad"]},
            DataError,
            'line 2: its label "gald".*mean "glad"',
        ),
        (labelled(0, 1, -1), {}, DataError, 'line 3: its label "-1" is none of "0", "1"'),
        (labelled(1, 0), {"labels": [1, 2]}, DataError, 'line 2: its label "0"'),
        (labelled("a", "b", ""), {}, DataError, "line 3: a label is missing"),
        (labelled(0.5, "high"), {}, DataError, 'line 2: its label "high" is no finite number'),
        (labelled("a", ["a", "b"]), {"problem_type": SINGLE}, DataError, "line 2: it has a list of labels"),
        (labelled(["a", "b"], "['a', 'b']"), {}, DataError, "line 2: .*not valid JSON"),
        (labelled([0, 1]), {"labels": ["a", "b", "c"]}, DataError, "line 1: .*list of 3 zeros and ones"),
        (labelled("sad", "Sad"), {}, DataError, "differ only in case"),
        (
            labelled("3,5", "4"),
            {},
            DataError,
            '"3,5" may be several labels, or a number with a decimal comma',
        ),
        (labelled("sad", "mad", "sad; mad"), {}, DataError, '"sad; mad" may be several labels'),
        (labelled(1990, 2020), {}, DataError, "up to 2020, of which only 2 occur"),
        (labelled({"a": 1}, {"b": 1}), {}, DataError, "line 1: a label is an object"),
        (labelled("[0, 1]", "[0, 1"), {}, DataError, "line 2: .*not valid JSON"),
        (labelled("a", "a"), {}, DataError, 'only the label "a"'),
        (labelled("a"), {"labels": ["a", "a"]}, SpecError, "more than once"),
        (
            [{"text": "a", "intent": "b", "category": "c"}],
            {},
            DataError,
            "several columns that may hold the label",
        ),
        ([{"text": "a"}], {}, DataError, "no columns that are known to hold"),
        (
            [{"sentence1": "a", "sentence2": b, "label": len(b or "")} for b in ("b", None)],
            {"labels": [0, 1]},
            DataError,
            "line 2",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(classify, records, options, error, message):
    with pytest.raises(error, match=message):
        list(classify(records, options))


def test_an_unknown_label_can_be_skipped_and_is_counted(classify):
    dataset = classify(labelled(0, -1, 1, -1), on_error="skip")
    assert [batch["labels"].tolist() for batch in dataset] == [[0, 1]]
    assert dataset.stats()["skipped"] == {"unknown_label": 2}


def test_labels_that_are_all_0_at_first_are_not_passed_over_for_another_column(server, folder):
    records = [{"text": "a", "label": at // 40, "category": "news"} for at in range(41)]
    assert batch_of(server, folder, records, tokenizer=BERT, task="classification")["labels"].sum() == 1


def test_an_empty_text_is_noted(classify):
    texts = [("a", "b"), (" ", "b"), ("Total", "")]
    dataset = classify([{"text": a, "text_pair": b, "label": at} for at, (a, b) in enumerate(texts)])
    assert [batch["labels"].tolist() for batch in dataset] == [[0, 1, 2]]
    assert dataset.stats()["noted"] == {"empty_text": 2}
