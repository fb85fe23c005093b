"""Which spans are drawn. `test_glm.py` compares their layout with the official code's."""

import math
import random
from collections import Counter
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from tests.support.data import GPT2, reference
from tests.support.glm import GLM_TOKENS, save_glm_tokenizer
from tests.support.tasks import dataset_of

PAD, MASK, GMASK, SMASK, SOP, EOP = range(256, 262)


@pytest.fixture(scope="module")
def tokenizer(server):
    return AutoTokenizer.from_pretrained(save_glm_tokenizer(server.data_root / "glm-infill"))


@pytest.fixture
def infill(server, folder, tokenizer):
    def make(texts, options, max_length=700, **keywords):
        records, task = [{"text": text} for text in texts], {"glm_infill": options}
        keywords = {"tokenizer": tokenizer.name_or_path, "batch_size": 16} | keywords
        return dataset_of(server, folder, records, task=task, max_length=max_length, **keywords)

    return make


def prose(seed, size):
    draw, text = random.Random(seed), ""
    while len(text) < size:
        text += "".join(draw.choices("abc ", k=draw.randint(5, 25))) + draw.choice([".", "?!", "..."])
    return text[:size]


def read(dataset):
    """Of each row: part A, and the spans by the place of their mask, in the order of part B."""
    for batch in dataset:
        tensors = (batch[key].tolist() for key in ("input_ids", "labels", "position_ids"))
        for ids, labels, (places, steps) in zip(*tensors, strict=True):
            part_a, spans = ids[: ids.index(SOP)], {}
            assert labels[: len(part_a)] == [-100] * len(part_a)
            for token, label, place, step in zip(ids, labels, places, steps, strict=True):
                if label != -100:
                    span = spans.setdefault(place, [SOP])
                    assert (token, step) == (span[-1], len(span))
                    span.append(label)
            assert all(span[-1] == EOP for span in spans.values())
            yield part_a, {place: span[1:-1] for place, span in spans.items()}


def restore(part_a, spans):
    assert sorted(spans) == [place for place, token in enumerate(part_a) if token > PAD]
    return [token for place, kept in enumerate(part_a) for token in spans.get(place, [kept])]


@pytest.mark.parametrize("objective", ["span", "sentence", "tail"])
@pytest.mark.parametrize(("max_length", "density"), [(3, 0.15), (24, 0.9), (64, 0.15)])
def test_any_text_is_restored_from_rows_that_fit(infill, tokenizer, objective, max_length, density):
    texts = [prose(size, size) for size in (*range(12), 63, 64, 200)] + ["a." * 50]
    dataset = infill(texts, {"objectives": objective, "density": density}, max_length)
    assert all(batch["input_ids"].shape[1] <= max_length for batch in dataset)
    assert tokenizer.decode([token for row in read(dataset) for token in restore(*row)]) == "".join(texts)
    assert dataset.stats()["dropped"] == {"no_label": 1}


def test_short_spans_are_poisson_apart_shuffled_and_15_percent_of_the_text(infill):
    rows = list(read(infill([prose(seed, 500) for seed in range(200)], {})))
    lengths = Counter(len(span) for _, spans in rows for span in spans.values())
    assert sum(lengths.elements()) / (200 * 500) == pytest.approx(0.15, abs=0.003)
    for length in range(1, 9):
        poisson = 3**length / math.factorial(length) / (math.exp(3) - 1)
        assert lengths[length] / lengths.total() == pytest.approx(poisson, abs=0.02)
    assert not any(pair == (MASK, MASK) for part_a, _ in rows for pair in pairwise(part_a))
    rises = [one < other for _, spans in rows for one, other in pairwise(spans)]
    assert sum(rises) / len(rises) == pytest.approx(0.5, abs=0.03)
    fifths = Counter(5 * place // len(part_a) for part_a, spans in rows for place in spans)
    assert [count / fifths.total() for count in fifths.values()] == pytest.approx([0.2] * 5, abs=0.025)


def test_sentences_are_whole_and_15_percent_of_the_text(infill, tokenizer):
    texts = [prose(seed, 499) + "." for seed in range(200)]
    blanked = 0
    for part_a, spans in read(infill(texts, {"objectives": "sentence"})):
        for place, span in spans.items():
            words = tokenizer.decode(span).rstrip(".?!")
            assert 0 < len(words) < len(span) and set(words) <= set("abc ")
            assert place == 0 or tokenizer.decode(part_a[place - 1]) in (".", "!", "[sMASK]")
            blanked += len(span)
    assert blanked / (200 * 500) == pytest.approx(0.15, abs=0.005)


def test_chinese_sentences_end_in_a_byte_level_vocabulary_too(infill):
    options = {"objectives": "sentence", "density": 0.01}
    texts = ["天气好。我们走。好吧。"] * 30
    (batch,) = infill(texts, options, tokenizer=GPT2, added_tokens=GLM_TOKENS, batch_size=30)
    spans = {reference(GPT2).decode(row[row >= 0][:-1]) for row in batch["labels"]}
    assert spans == {"天气好。", "我们走。", "好吧。"}


def test_a_tail_is_from_half_of_the_text_to_all_but_one_token(infill):
    rows = list(read(infill([prose(0, 20)] * 200, {"objectives": "tail"})))
    assert {len(span) for _, spans in rows for span in spans.values()} == set(range(10, 20))
    assert all(part_a[-1] == GMASK and len(spans) == 1 for part_a, spans in rows)


def test_each_example_draws_one_objective_by_weight(infill):
    rows = read(infill([prose(0, 60)] * 1000, {"objectives": {"span": 5, "sentence": 2, "tail": 3}}))
    drawn = Counter(tuple({part_a[place] for place in spans}) for part_a, spans in rows)
    assert drawn == pytest.approx({(MASK,): 500, (SMASK,): 200, (GMASK,): 300}, abs=50)


def test_spans_are_new_each_epoch_and_the_same_in_each_run(infill):
    dataset = infill([prose(0, 200)] * 4, {})
    first = list(read(dataset))
    assert list(read(dataset)) == first
    dataset.set_epoch(1)
    assert all(one != other for one, other in zip(read(dataset), first, strict=True))
