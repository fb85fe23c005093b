import pytest

from batchwell import DataError, SpecError
from tests.support.data import GPT2, T5, reference, shared
from tests.support.encoders import losses_while_training, tiny_t5
from tests.support.tasks import dataset_of

EOS = 1
SENTINELS = range(32099, 31999, -1)


@pytest.fixture
def corrupt(server, folder):
    def make(records, options=None, **keywords):
        keywords = {"tokenizer": T5, "task": {"span_corruption": options or {}}} | keywords
        return dataset_of(server, folder, records, **keywords)

    return make


def merge(dataset, sentinels=SENTINELS, eos=EOS):
    """For each example: its ids with the spans put back, and the spans."""
    for batch in dataset:
        for ids, mask, labels in zip(*(batch[key].tolist() for key in batch), strict=True):
            ids, labels = ids[: sum(mask)], [label for label in labels if label != -100]
            assert ids.pop() == labels.pop() == eos
            spans = {}
            for label in labels:
                if label in sentinels:
                    span = spans[label] = []
                else:
                    span.append(label)
            places = [index for index, token in enumerate(ids) if token in sentinels]
            assert [ids[index] for index in places] == list(spans) == list(sentinels[: len(spans)])
            assert all(spans.values())
            assert not {index + 1 for index in places} & set(places)
            yield [token for given in ids for token in spans.get(given, [given])], list(spans.values())


@pytest.mark.parametrize(
    ("options", "density", "mean"), [({}, 0.15, 3), ({"density": 0.5, "mean_span": 8}, 0.5, 8)]
)
def test_real_text_merges_back_at_the_stated_density_and_mean_span(options, density, mean, corrupt):
    lines = shared("data/as-published/wikitext2_valid.txt").read_text(encoding="utf-8").splitlines()
    texts = ["\n".join(lines[start : start + 40]) for start in range(0, len(lines), 40)]
    examples = list(merge(corrupt([{"text": text} for text in texts], options, max_length=512)))
    expected = reference(T5)(texts, add_special_tokens=False, verbose=False)["input_ids"]
    merged = [token for ids, _ in examples for token in ids]
    lengths = [len(span) for _, spans in examples for span in spans]
    assert merged == [token for ids in expected for token in ids]
    assert sum(lengths) / len(merged) == pytest.approx(density, rel=0.005)
    assert sum(lengths) / len(lengths) == pytest.approx(mean, rel=0.005)


@pytest.mark.parametrize(("density", "mean_span"), [(0.15, 3), (0.01, 1), (0.5, 1), (0.99, 1), (0.9, 50)])
@pytest.mark.parametrize("max_length", [3, 4, 17, 64])
def test_texts_of_any_length_merge_back_and_both_sides_fit(density, mean_span, max_length, corrupt):
    records = [{"input_ids": list(range(10, 10 + length))} for length in range(80)]
    dataset = corrupt(
        records, {"density": density, "mean_span": mean_span}, max_length=max_length, batch_size=999
    )
    batches = list(dataset)
    assert max(tensor.shape[1] for batch in batches for tensor in batch.values()) <= max_length
    merged = [token for ids, _ in merge(batches) for token in ids]
    assert merged == [token for record in records for token in record["input_ids"]]
    assert dataset.stats()["dropped"] == {"no_label": 1}


@pytest.mark.parametrize(("max_length", "longest"), [(512, 567), (4096, 2000)])
def test_a_piece_fills_the_input_as_far_as_the_sentinels_last(max_length, longest, corrupt):
    dataset = corrupt([{"input_ids": [7] * 9000}], max_length=max_length)
    assert len(next(merge(dataset))[0]) == longest


def test_spans_lie_anywhere_and_are_new_each_epoch(corrupt):
    dataset = corrupt([{"input_ids": list(range(10, 50))}] * 300)
    first, again = list(merge(dataset)), list(merge(dataset))
    dataset.set_epoch(1)
    assert first == again != list(merge(dataset))
    assert {token for _, spans in first for span in spans for token in span} == set(range(10, 50))
    assert {len(span) for _, spans in first for span in spans} == {1, 2, 3, 4, 5}


def test_sentinels_can_be_added_to_any_tokenizer(corrupt):
    added = ["<extra_id_0>", "<extra_id_1>"]
    dataset = corrupt([{"input_ids": list(range(40))}], tokenizer=GPT2, added_tokens=added)
    assert [ids for ids, _ in merge(dataset, range(50257, 50259), eos=50256)] == [list(range(40))]


def test_a_text_that_holds_a_sentinel_is_a_bad_record(corrupt):
    records = [{"text": "the old man"}, {"text": "the <extra_id_3> sea"}]
    with pytest.raises(DataError, match="line 2: it holds a sentinel"):
        list(corrupt(records))
    dataset = corrupt(records, on_error="skip")
    assert len(list(merge(dataset))) == 1
    assert dataset.stats()["skipped"] == {"sentinel": 1}


def test_a_model_learns_from_the_batches_as_they_come(corrupt):
    records = [{"text": "the old man and the sea"}, {"text": "a white whale"}]
    losses = losses_while_training(tiny_t5(), corrupt(records))
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"tokenizer": GPT2}, "needs the sentinel tokens.*added_tokens"),
        ({"density": 1}, {}, "< 1.*density"),
        ({"mean_span": 0.5}, {}, ">= 1.*mean_span"),
        ({}, {"max_length": 2}, "Pass at least 3"),
        ({}, {"layout": "pack"}, "encoder-decoder"),
    ],
)
def test_a_bad_spec_is_refused_with_the_reason(options, keywords, message, corrupt):
    with pytest.raises(SpecError, match=message):
        list(corrupt([{"text": "the sea"}], options, **keywords))
