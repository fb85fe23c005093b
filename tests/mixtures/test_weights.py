"""Weights by tokens, stages, budgets and accounts."""

import logging
from collections import Counter
from itertools import accumulate, chain, islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

from batchwell import BatchDataset, SpecError
from tests.support.jobs import LAYOUTS, content, ranks, steps, trained_ids
from tests.support.mixtures import ENDLESS, FINITE, SIZES, ids_in, origins, source_of, tokens_by_source

WEIGHTS = {"long": 0.45, "short": 0.5, "tiny": 0.05}
LATER = {"long": 0.1, "short": 0.2, "tiny": 0.7}
RAMP = {"after_tokens": 600, "weights": LATER, "ramp_tokens": 1500}


def hundred_steps(server, mixture, layout):
    """The steps, and for any 100 in a row their tokens and how far each source is from its share of them."""
    spec = ENDLESS | {"mixture": mixture("weight", WEIGHTS), "weight_by": "tokens", "layout": layout}
    job = list(islice(steps(server.address, 2, batch_size=4, **spec), 300))
    so_far = np.cumsum(
        [[0] * 3] + [[one[name] for name in WEIGHTS] for one in map(tokens_by_source, job)], axis=0
    )
    spans = so_far[100:] - so_far[:-100]
    tokens = spans.sum(axis=1, keepdims=True)
    return job, tokens, np.abs(spans - tokens * list(WEIGHTS.values()))


@pytest.mark.parametrize("layout", ["pad", "pack", "concat"])
def test_token_shares_are_within_one_percent_over_any_hundred_steps(server, mixture, layout):
    _, tokens, errors = hundred_steps(server, mixture, layout)
    assert (errors / tokens).max() < 0.01


def test_buckets_keep_their_low_padding_and_token_shares_to_within_one_step(server, mixture):
    """A step of long examples has 5% of the tokens of a hundred. Short ones among them would be padded."""
    job, _, errors = hundred_steps(server, mixture, "bucket")
    assert errors.max() < max(step[0].info.tokens for step in job)
    assert len(trained_ids(chain(*job))) > 0.9 * sum(batch["input_ids"].numel() for batch in chain(*job))


@pytest.mark.parametrize("weight_by", ["rows", "tokens"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stage_starts_within_one_step_and_leaves_the_steps_before_it(server, mixture, layout, weight_by):
    spec = ENDLESS | {"layout": layout, "weight_by": weight_by, "batch_size": 4}
    spec["mixture"] = mixture("weight", {"long": 1, "short": 1, "tiny": 0})
    stages = [{"after_tokens": 2e3, "weights": {"long": 0, "short": 0, "tiny": 1}}]
    staged = list(islice(BatchDataset(server.address, stages=stages, **spec), 70))
    starts = [0, *accumulate(batch.info.tokens for batch in staged)]
    reaching = next(step for step in range(70) if starts[step + 1] >= 2000)
    assert tokens_by_source(staged[:reaching]).keys() == {"long", "short"}
    assert tokens_by_source(staged[reaching + 1 :]).keys() == {"tiny"}
    plain = islice(BatchDataset(server.address, **spec), reaching)
    assert list(map(content, plain)) == list(map(content, staged[:reaching]))


def test_a_ramp_moves_the_shares_evenly_even_from_zero(server, mixture):
    stage = {"after_tokens": 5000, "weights": {"long": 1, "short": 1, "tiny": 2}, "ramp_tokens": 20_000}
    spec = ENDLESS | {"weight_by": "tokens", "stages": [stage], "max_tokens": 30_000, "batch_size": 32}
    ids = trained_ids(
        BatchDataset(server.address, mixture=mixture("weight", {"long": 3, "short": 1, "tiny": 0}), **spec)
    )
    done = np.clip((np.arange(len(ids)) - 5000) / 20_000, 0, 1)
    for name, first, last in (("long", 0.75, 0.25), ("short", 0.25, 0.25), ("tiny", 0, 0.5)):
        given = np.cumsum([source_of(token) == name for token in ids])
        assert np.abs(given - np.cumsum(first + (last - first) * done)).max() < 54, name


@pytest.mark.parametrize("weight_by", ["rows", "tokens"])
@pytest.mark.parametrize("layout", ["pad", "bucket", "concat"])
def test_a_staged_run_resumes_from_every_step(server, mixture, layout, weight_by):
    spec = ENDLESS | {"mixture": mixture("weight", WEIGHTS), "stages": [RAMP], "max_tokens": 2500}
    spec |= {"layout": layout, "weight_by": weight_by, "batch_size": 8}
    batches = list(BatchDataset(server.address, **spec))
    assert sum(batch.info.tokens for batch in batches[:-1]) < 2500 <= sum(b.info.tokens for b in batches)
    for step, batch in enumerate(batches, 1):
        [resumed] = ranks(server.address, 1, batch.info.state, **spec)
        after = list(islice(resumed, 2))
        assert list(map(content, after)) == list(map(content, batches[step : step + 2]))
        assert [one.info.state for one in after] == [one.info.state for one in batches[step : step + 2]]


@pytest.mark.parametrize("weight_by", ["rows", "tokens"])
def test_a_ramp_goes_on_under_another_world_size(server, mixture, weight_by):
    spec = ENDLESS | {"mixture": mixture("weight", WEIGHTS), "stages": [RAMP], "weight_by": weight_by}
    whole = list(islice(BatchDataset(server.address, batch_size=3, **spec), 120))
    middle = next(n for n, tokens in enumerate(accumulate(b.info.tokens for b in whole), 1) if tokens > 1200)
    for number, step in enumerate(
        islice(steps(server.address, 3, whole[middle - 1].info.state, batch_size=2, **spec), 30)
    ):
        same = whole[middle + 2 * number :][:2]
        assert sorted(trained_ids(step)) == sorted(trained_ids(same))


def test_weights_and_stages_tokenize_nothing_again(server, mixture):
    for name in SIZES:
        BatchDataset(server.address, mixture=mixture("epochs", {name: 1}), batch_size=8, **FINITE).count()
    before = server.metric("batchwell_tokenized_tokens_total")
    spec = ENDLESS | {"seed": 91, "batch_size": 64, "max_tokens": 40_000, "weight_by": "tokens"}
    for weights, stages in ((WEIGHTS, []), (LATER, [RAMP | {"weights": WEIGHTS}])):
        assert list(BatchDataset(server.address, mixture=mixture("weight", weights), stages=stages, **spec))
    assert server.metric("batchwell_tokenized_tokens_total") == before


@pytest.mark.parametrize("repeat", [False, True])
def test_a_budget_ends_one_source_too_and_can_be_counted(server, files, repeat):
    spec = FINITE | {"data": files["short"], "batch_size": 5, "shuffle_window": 1 << 20, "repeat": repeat}
    dataset = BatchDataset(server.address, max_tokens=3000, **spec)
    batches, unlimited = list(dataset), list(islice(BatchDataset(server.address, **spec), 200))
    count = next(
        n for n, tokens in enumerate(accumulate(b.info.tokens for b in unlimited), 1) if tokens >= 3000
    )
    assert list(map(content, batches)) == list(map(content, unlimited[:count]))
    assert dataset.count() == count


def test_accounts_count_each_source_and_survive_a_resume(server, mixture, caplog):
    spec = ENDLESS | {"mixture": mixture("weight", {"long": 1, "tiny": 1}), "batch_size": 5}
    first = BatchDataset(server.address, **spec)
    batches = list(islice(first, 6))
    [resumed] = ranks(server.address, 1, first.state_dict(), **spec)
    assert resumed.stats()["sources"] == first.stats()["sources"]
    with caplog.at_level(logging.WARNING, "batchwell"):
        batches += islice(resumed, 196)
    accounts = resumed.stats()["sources"]
    assert {name: one["tokens"] for name, one in accounts.items()} == tokens_by_source(batches)
    assert {name: one["examples"] for name, one in accounts.items()} == {"long": 505, "tiny": 505}
    assert accounts["tiny"]["passes"] == 505 / 20
    assert accounts["long"]["passes"] == pytest.approx(505 / 400, abs=0.1)
    told = [(record.args[0], record.args[1]) for record in caplog.records]
    assert sorted(told) == [("long", 2), *(("tiny", number) for number in (*range(2, 11), 20))]


@pytest.mark.parametrize("workers", [0, 1])
def test_accounts_add_up_over_epochs(server, files, workers):
    dataset = BatchDataset(server.address, data=files["tiny"], batch_size=8, **FINITE)
    for epoch in (0, 0, 1, 2):  # Going over an epoch again, as a validation does, counts once.
        dataset.set_epoch(epoch)
        *_, last = DataLoader(dataset, batch_size=None, num_workers=workers)
    [resumed] = ranks(server.address, 1, last.info.state, data=files["tiny"], batch_size=8, **FINITE)
    resumed.set_epoch(3)
    list(resumed)
    tokens = len(ids_in(files["tiny"]))
    assert resumed.stats()["sources"] == {"data": {"tokens": 4 * tokens, "examples": 80, "passes": 4}}


def test_a_source_of_weight_zero_gives_nothing(server, mixture):
    spec = ENDLESS | {"mixture": mixture("weight", {"long": 0, "short": 3, "tiny": 1}), "batch_size": 4}
    batches = list(islice(BatchDataset(server.address, **spec), 10))
    assert Counter(origin.source for origin in origins(batches)) == {"short": 30, "tiny": 10}


ONE = {"long": {"weight": 1}}
STAGE = {"after_tokens": 5, "weights": {"long": 1}}
WRONG = [
    ({"long": {}}, {}, "neither a weight nor epochs.*repeat=True.*epochs=1"),
    ({"long": {}}, {"repeat": False}, "neither a weight nor epochs.*repeat=True.*epochs=1"),
    (ONE, {"repeat": False}, "has no end.*repeat=True.*epochs=1"),
    (ONE | {"tiny": {"epochs": 1}}, {}, '"long" has a weight, in a mixture that also has epochs'),
    ({"long": {"epochs": 0}}, {}, "epochs=0. Pass a number above 0"),
    ({"long": {"weight": 0}}, {}, "no weight above 0"),
    ({"long": {"weight": float("nan")}}, {}, "the weight nan"),
    (ONE, {"weight_by": "bytes"}, "rows, tokens"),
    ({"long": {"epochs": 1}}, {"stages": [STAGE]}, "stages is about the weights"),
    (ONE, {"stages": STAGE}, "Pass a list"),
    (ONE, {"stages": [{"weights": {"long": 1}}]}, r"stages\[0\] needs after_tokens"),
    (ONE, {"stages": [STAGE | {"after_steps": 1}]}, 'Unknown keyword "after_steps" in stages'),
    (ONE, {"stages": [STAGE | {"weights": {"lonk": 1}}]}, '"lonk", which is not in the mixture.*long'),
    (ONE | {"tiny": {"weight": 1}}, {"stages": [STAGE]}, 'no weight for "tiny"'),
    (ONE, {"stages": [STAGE | {"ramp_tokens": 9}, STAGE | {"after_tokens": 13}]}, "only from 14"),
    (ONE, {"max_tokens": 0}, "max_tokens is 0"),
    (ONE, {"max_tokens": 9, "order": "legacy"}, "does not support max_tokens"),
]


def test_a_wrong_recipe_is_refused_with_its_remedy(server, files):
    for sources, keywords, error in WRONG:
        mixture = {name: source | {"data": files[name]} for name, source in sources.items()}
        with pytest.raises(SpecError, match=error):
            next(chain(BatchDataset(server.address, mixture=mixture, batch_size=2, **ENDLESS | keywords)))
