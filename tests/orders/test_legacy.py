"""The legacy order of sources far larger than a test could write, from their sizes alone."""

import hashlib

import numpy as np
import pytest

from batchwell import BatchDataset
from batchwell_server.core.spec import Spec
from batchwell_server.orders import open_order
from batchwell_server.orders.order import WindowId
from batchwell_server.sources.extents import CHUNK_BYTES, File, Listing
from tests.support.data import GPT2, reference

MIB = 1 << 20


def order_of(sizes, *, divides, **spec):
    files = [
        File(
            name=f"{index:05}",
            url="",
            size=size,
            version="",
            extent_bytes=CHUNK_BYTES if divides else size,
            single_chunk=divides,
        )
        for index, size in enumerate(sizes)
    ]
    spec = Spec(sources=(), tokenizer="", task="", max_length=8, batch_size=1, **spec)
    return open_order(spec, Listing(tuple(files), CHUNK_BYTES), 0, 0, None)


def mib_of(picks):
    return sum(len(pick.chunks) for pick in picks) * CHUNK_BYTES / MIB


def test_a_terabyte_starts_with_a_small_window_from_all_over_it():
    order = order_of([1 << 30] * 1000, divides=True)
    assert [mib_of(order.picks(WindowId(0, group))) for group in range(4)] == [8, 16, 32, 32]
    assert {pick.file_index // 250 for pick in order.picks(WindowId(0))} == {0, 1, 2, 3}


def test_a_source_that_fits_is_one_window():
    order = order_of([30 * MIB, 1000], divides=True)
    assert (order.groups, len(order.picks(WindowId(0)))) == (1, 121)


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_groups_hold_every_extent_once(shuffle):
    sizes = np.random.default_rng(0).integers(1, 3 * MIB, 200).tolist()
    order = order_of(sizes, divides=True, shuffle=shuffle)
    picks = [pick for group in range(order.groups) for pick in order.picks(WindowId(3, group))]
    found = [(pick.file_index, pick.extent.start) for pick in picks]
    expected = [(index, start) for index, size in enumerate(sizes) for start in range(0, size, CHUNK_BYTES)]
    assert sorted(found) == expected
    assert (found == expected) is not shuffle


def test_files_that_do_not_divide_give_consecutive_chunks_in_proportion_to_their_size():
    order = order_of([3000 * MIB, 1000 * MIB], divides=False)
    windows = [order.picks(WindowId(0, 0, window)) for window in range(5)]
    assert [mib_of(picks) for picks in windows] == [8, 16, 32, 32, 32]
    assert [chunk for picks in windows for chunk in picks[0].chunks] == list(range(360))
    assert [chunk for picks in windows for chunk in picks[1].chunks] == list(range(120))


def test_the_first_thousand_examples_of_a_sorted_400_mb_file_come_from_all_over_it(server, folder):
    path, records = folder / "sorted.jsonl", 400_000
    with path.open("w") as file:
        file.writelines(f'{{"text": "{index:06}", "note": "{"x" * 969}"}}\n' for index in range(records))
    assert path.stat().st_size == 400_000_000
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 8, "batch_size": 1000}
    batch = next(iter(BatchDataset(server.address, data=path, **spec)))
    path.unlink()
    numbers = [
        int(text) for text in reference(GPT2).batch_decode(batch["input_ids"], skip_special_tokens=True)
    ]
    assert {number * 8 // records for number in numbers} == set(range(8))
    assert abs(np.corrcoef(numbers, np.arange(1000))[0, 1]) < 0.1


@pytest.mark.parametrize(("divides", "released"), [(True, "d30a4be1d1dafbe7"), (False, "3e88e053ae91a9df")])
def test_the_order_of_a_large_source_is_the_one_that_was_released(divides, released):
    """Saved positions depend on it, as on what `tests/stored` pins for small sources."""
    order = order_of([(index * 7919 % 900 + 1) * MIB for index in range(500)], divides=divides, seed=3)
    windows = [WindowId(2, group, window) for group in (0, 1, 2, order.groups - 1) for window in (0, 1, 5)]
    picks = [[(p.file_index, p.extent.start, p.chunks) for p in order.picks(at)] for at in windows]
    assert hashlib.sha256(repr(picks).encode()).hexdigest()[:16] == released
