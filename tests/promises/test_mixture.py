import logging
from collections import Counter
from itertools import islice

import pytest

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import GPT2, write_jsonl
from tests.support.jobs import LAYOUTS, content, numbered_records, ranks, steps, trained_ids

SPEC = {"tokenizer": GPT2, "task": "causal", "max_length": 32, "repeat": True, "shuffle_window": 4096}
SIZES = {"web": 300, "code": 40, "math": 3, "news": 50}
FIRST_IDS = {name: 10_000 * index + 100 for index, name in enumerate(SIZES)}
WEIGHTS = {"web": 0.6, "code": 0.29, "math": 0.11}


@pytest.fixture
def mixture(folder):
    files = {
        name: write_jsonl(folder / f"{name}.jsonl", numbered_records(size, first_id=FIRST_IDS[name]))
        for name, size in SIZES.items()
    }
    return lambda weights: {name: {"data": files[name], "weight": weight} for name, weight in weights.items()}


def sources_of(batches):
    """The source of each row, by its first token."""
    return [list(SIZES)[first // 10_000] for batch in batches for first in batch["input_ids"][:, 0].tolist()]


def ids_of(source, batches):
    return [token for token in trained_ids(batches) if list(SIZES)[token // 10_000] == source]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shares_are_within_one_row_of_the_weights_at_every_step(server, mixture, layout):
    job = steps(server.address, 2, mixture=mixture(WEIGHTS), layout=layout, batch_size=3, **SPEC)
    rows, slack = Counter(), 6 if layout == "bucket" else 1
    for step in islice(job, 120):
        rows.update(sources_of(step))
        assert all(abs(rows[name] - weight * rows.total()) < slack for name, weight in WEIGHTS.items())
        assert {origin.source for batch in step for origin in batch.info.origins} == set(sources_of(step))


def test_each_source_gives_every_example_once_a_pass(server, mixture):
    dataset = BatchDataset(server.address, mixture=mixture(WEIGHTS), batch_size=8, **SPEC)
    batches = list(islice(dataset, 70))
    for name in WEIGHTS:
        records = numbered_records(SIZES[name], first_id=FIRST_IDS[name])
        expected = [token for record in records for token in record["input_ids"]]
        assert sorted(ids_of(name, batches)[: len(expected)]) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mixture_resumes_exactly_from_any_step(server, forgetful, mixture, layout):
    spec = SPEC | {"mixture": mixture(WEIGHTS), "layout": layout, "batch_size": 8}
    batches = list(islice(BatchDataset(server.address, **spec), 16))
    for step in range(1, 12):
        forgetful.redis.client.flushall()
        [resumed] = ranks(forgetful.address, 1, batches[step - 1].info.state, **spec)
        assert list(map(content, islice(resumed, 4))) == list(map(content, batches[step : step + 4]))


def test_the_order_of_a_mixtures_rows_does_not_depend_on_the_batch_size(server, mixture):
    small, large = (
        islice(BatchDataset(server.address, mixture=mixture(WEIGHTS), batch_size=size, **SPEC), 210 // size)
        for size in (3, 7)
    )
    assert trained_ids(small) == trained_ids(large)


def test_a_mixture_is_reweighted_and_extended_only_with_strict_off(server, mixture):
    batches = list(islice(BatchDataset(server.address, mixture=mixture(WEIGHTS), batch_size=4, **SPEC), 80))
    state = batches[19].info.state
    new = BatchDataset(
        server.address, mixture=mixture({"web": 1, "code": 1, "news": 2}), batch_size=4, **SPEC
    )
    with pytest.raises(SpecError, match=r"weight of source web was 0.6 and is now(.|\n)*strict=False"):
        new.load_state_dict(state)

    new.load_state_dict(state, strict=False)
    after = list(islice(new, 20))
    assert all(sorted(sources_of([batch])) == ["code", "news", "news", "web"] for batch in after)
    for name in ("web", "code"):
        went_on = ids_of(name, after)
        assert went_on == ids_of(name, batches[20:])[: len(went_on)]


def test_with_strict_off_only_a_changed_source_starts_again(server, mixture, folder, caplog):
    spec = SPEC | {"mixture": mixture(WEIGHTS), "batch_size": 4, "order": "legacy"}
    batches = list(islice(BatchDataset(server.address, **spec), 40))
    write_jsonl(folder / "code.jsonl", numbered_records(41, first_id=FIRST_IDS["code"]))
    from_the_start = list(islice(BatchDataset(server.address, **spec), 20))
    caplog.clear()

    resumed = BatchDataset(server.address, **spec)
    with caplog.at_level(logging.WARNING, "batchwell"):
        resumed.load_state_dict(batches[19].info.state, strict=False)
    assert caplog.messages == ['The source "code" starts its epoch again: data changed.']
    after = list(islice(resumed, 10))
    assert ids_of("web", after) == ids_of("web", batches[20:30])
    assert ids_of("code", after) == ids_of("code", from_the_start)[: len(ids_of("code", after))]


def test_a_single_source_keeps_its_position_when_it_joins_a_mixture(server, mixture, folder, caplog):
    alone = list(islice(BatchDataset(server.address, data=folder / "web.jsonl", batch_size=4, **SPEC), 40))
    mixed = BatchDataset(server.address, mixture=mixture({"web": 1, "code": 1}), batch_size=8, **SPEC)
    mixed.load_state_dict(alone[29].info.state, strict=False)
    assert ids_of("web", islice(mixed, 10)) == trained_ids(alone[30:])
    assert caplog.messages == []

    other = BatchDataset(server.address, mixture=mixture({"news": 1}), batch_size=8, **SPEC)
    other.load_state_dict(alone[29].info.state, strict=False)
    assert caplog.messages == ['The source "data" is gone, but the state keeps its position.']


def test_a_source_with_no_example_is_named(server, mixture, folder):
    write_jsonl(folder / "math.jsonl", [])
    with pytest.raises(DataError, match=r"empty: .*math\.jsonl"):
        list(islice(BatchDataset(server.address, mixture=mixture(WEIGHTS), batch_size=8, **SPEC), 5))


def test_sources_of_the_same_shape_are_not_shuffled_in_lockstep(server, mixture, folder):
    twins = {name: {"data": folder / "web.jsonl", "weight": 1} for name in "ab"}
    batches = islice(BatchDataset(server.address, mixture=twins, batch_size=100, **SPEC), 6)
    origins = [origin for batch in batches for origin in batch.info.origins]
    a, b = ([origin.record for origin in origins if origin.source == name] for name in "ab")
    assert sorted(a) == sorted(b) and len(set(a)) == 300
    assert sum(one == other for one, other in zip(a, b, strict=True)) < 15


def test_a_renamed_source_goes_on_in_its_order(server, mixture):
    sources = mixture(WEIGHTS)
    batches = list(islice(BatchDataset(server.address, mixture=sources, batch_size=4, **SPEC), 60))
    sources["www"] = sources.pop("web")
    renamed = BatchDataset(server.address, mixture=sources, batch_size=4, **SPEC)
    renamed.load_state_dict(batches[9].info.state, strict=False)
    went_on = ids_of("web", islice(renamed, 40))
    assert went_on == ids_of("web", batches[10:])[: len(went_on)]


def test_256_sources_get_their_shares_and_resume(server, mixture, folder):
    sources = {f"{n:03}": {"data": folder / "code.jsonl", "weight": 1 / (n + 7)} for n in range(256)}
    spec = SPEC | {"mixture": sources, "batch_size": 200}
    batches = list(islice(BatchDataset(server.address, **spec), 6))
    rows = Counter(origin.source for batch in batches for origin in batch.info.origins)
    total = sum(source["weight"] for source in sources.values())
    assert all(abs(rows[name] - 1200 * source["weight"] / total) < 1 for name, source in sources.items())
    [resumed] = ranks(server.address, 1, batches[2].info.state, **spec | {"batch_size": 100})
    assert trained_ids(islice(resumed, 6)) == trained_ids(batches[3:])
