"""Finite mixtures: so many `epochs` of each source."""

from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

from batchwell import BatchDataset, DataError
from tests.support.data import write_jsonl
from tests.support.jobs import LAYOUTS, content, ranks, steps, trained_ids
from tests.support.mixtures import FINITE, ids_in, origins, records_in, source_of

EPOCHS = {"long": 2, "short": 0.1, "tiny": 2.5}


@pytest.mark.parametrize("order", ["streaming", "global"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_source_gives_its_epochs(server, mixture, files, layout, order):
    spec = FINITE | {"mixture": mixture("epochs", EPOCHS), "layout": layout, "order": order, "batch_size": 7}
    datasets = ranks(server.address, 2, **spec)
    job = list(zip(*datasets, strict=True))
    given = Counter(trained_ids(chain(*job)))
    times = {name: Counter(given[record[0]] for record in records_in(files[name])) for name in EPOCHS}
    assert times["long"] == {2: 400} and times["tiny"] == {2: 10, 3: 10}
    assert times["short"].keys() == {0, 1} and abs(times["short"][1] - 200) <= 10
    # A cut can leave a record's last token alone in a row, with no label.
    lost = datasets[0].stats()["cut"].get("tokens", 0)
    assert sum(given[token] for token in ids_in(files["long"])) >= 2 * len(ids_in(files["long"])) - lost
    assert datasets[0].count() == len(job)
    stats = datasets[0].stats()
    assert stats["skipped"] == {"not_sampled": times["short"][0] + 10}
    assert {name: one["passes"] for name, one in stats["sources"].items()} == pytest.approx(EPOCHS)


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_source_is_spread_over_the_whole_length(server, mixture, shuffle):
    spec = FINITE | {"mixture": mixture("epochs", {"long": 1, "short": 1.5, "tiny": 5}), "shuffle": shuffle}
    sources = np.array([one.source for one in origins(BatchDataset(server.address, batch_size=50, **spec))])
    for name in EPOCHS:
        done = np.cumsum(sources == name) / (sources == name).sum()
        assert np.abs(done - np.linspace(0, 1, len(done))).max() < 0.1, name


def test_a_fraction_is_chosen_by_the_seed_and_is_the_same_in_every_epoch(server, mixture):
    def chosen(share, epoch=0, seed=0):
        spec = FINITE | {"mixture": mixture("epochs", {"short": share}), "seed": seed, "batch_size": 100}
        dataset = BatchDataset(server.address, **spec)
        dataset.set_epoch(epoch)
        batches = list(dataset)
        assert {batch.info.epoch for batch in batches} == {epoch}
        return origins(batches)

    tenth = chosen(0.1)
    assert chosen(0.1, epoch=3) != tenth and set(chosen(0.1, epoch=3)) == set(tenth) < set(chosen(0.3))
    assert len(set(chosen(0.1, seed=1)) & set(tenth)) < 45


@pytest.mark.parametrize("layout", ["pad", "bucket", "pack"])
def test_a_finite_mixture_resumes_from_every_step(server, mixture, layout):
    spec = FINITE | {
        "mixture": mixture("epochs", {"long": 0.2, "short": 0.05, "tiny": 2.5}),
        "layout": layout,
    }
    dataset = BatchDataset(server.address, batch_size=12, **spec)
    dataset.set_epoch(1)
    batches = list(dataset)
    for step, batch in enumerate(batches, 1):
        [resumed] = ranks(server.address, 1, batch.info.state, batch_size=12, **spec)
        assert list(map(content, islice(resumed, 2))) == list(map(content, batches[step : step + 2]))
    rest = chain(*steps(server.address, 3, batches[2].info.state, batch_size=5, **spec))
    assert sorted(trained_ids(rest)) == sorted(trained_ids(batches[3:]))


def test_buckets_stay_with_one_source_until_the_last_steps(server, mixture):
    spec = FINITE | {"mixture": mixture("epochs", EPOCHS), "layout": "bucket", "batch_size": 16}
    batches = list(BatchDataset(server.address, **spec))
    assert all(len({one.source for one in batch.info.origins}) == 1 for batch in batches[:-3])


def test_with_repeat_the_mixture_starts_again_when_all_of_it_is_given(server, mixture):
    spec = FINITE | {
        "mixture": mixture("epochs", {"long": 0.1, "tiny": 2}),
        "batch_size": 1,
        "shuffle_window": 1 << 20,
    }
    once = sorted(trained_ids(BatchDataset(server.address, **spec)))
    batches = list(islice(BatchDataset(server.address, repeat=True, **spec), 160))
    assert sorted(trained_ids(batches[:80])) == once == sorted(trained_ids(batches[80:]))


def test_a_source_that_joins_is_spread_over_what_is_left(server, mixture, files):
    spec = FINITE | {"batch_size": 20}
    before = list(islice(BatchDataset(server.address, mixture=mixture("epochs", {"long": 2}), **spec), 25))
    joined = BatchDataset(server.address, mixture=mixture("epochs", {"long": 2, "tiny": 15}), **spec)
    joined.load_state_dict(before[-1].info.state, allow=["sources"])
    after = list(joined)
    assert all(5 <= len(origins([batch], "tiny")) <= 15 for batch in after)
    long = [token for token in trained_ids(before + after) if source_of(token) == "long"]
    assert sorted(long) == sorted(2 * ids_in(files["long"]))


def test_raised_epochs_repeat_nothing_of_the_pass_under_way(server, mixture, files):
    spec = FINITE | {"batch_size": 20, "shuffle_window": 1 << 20}
    before = list(islice(BatchDataset(server.address, mixture=mixture("epochs", {"long": 0.5}), **spec), 4))
    raised = BatchDataset(server.address, mixture=mixture("epochs", {"long": 1}), **spec)
    raised.load_state_dict(before[-1].info.state, allow=["epochs"])
    assert sorted(trained_ids(before + list(raised))) == ids_in(files["long"])


def test_a_pass_that_lowered_epochs_cut_short_stays_in_the_accounts(server, mixture):
    def open_with(epochs):
        return BatchDataset(
            server.address, mixture=mixture("epochs", {"tiny": epochs}), batch_size=5, **FINITE
        )

    *_, last = islice(open_with(2), 6)
    (dataset := open_with(1)).load_state_dict(last.info.state, allow=["epochs"])
    assert not list(dataset) and dataset.stats()["sources"]["tiny"]["passes"] == 1.5


def test_a_source_with_no_example_is_named(server, mixture, folder):
    sources = mixture("epochs", {"long": 1}) | {
        "none": {"data": write_jsonl(folder / "none.jsonl", []), "epochs": 1}
    }
    with pytest.raises(DataError, match=r"empty: .*none\.jsonl"):
        next(iter(BatchDataset(server.address, mixture=sources, batch_size=8, **FINITE)))
