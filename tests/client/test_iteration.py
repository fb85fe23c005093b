import logging
import subprocess
import sys
import threading
import time

import psutil
import pytest

from batchwell import BatchDataset
from batchwell._deliver.delivery import Delivery
from batchwell._receive import iteration
from batchwell._receive.prefetch import prefetch
from tests.support.scripted import RESOLUTION, Scripted, counting, numbered_packet, numbers


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stalling(request, context):
    yield RESOLUTION
    yield numbered_packet([0, 1])
    while context.is_active():
        time.sleep(0.01)


def test_constructing_and_making_an_iterator_call_nobody():
    with Scripted(counting(1)) as server:
        dataset = BatchDataset(server.address)
        dataset.set_epoch(3)
        dataset.load_state_dict(dataset.state_dict())
        iter(dataset)
        assert numbers(dataset) == [0]
    assert [request.epoch for request in server.requests] == [3]


@pytest.mark.parametrize("script", [stalling, counting(60_000)])
@pytest.mark.parametrize("ahead", [0, 4])
def test_an_abandoned_iterator_frees_its_thread_and_stream(script, ahead):
    with Scripted(script) as server:
        before = set(threading.enumerate())
        dataset = BatchDataset(server.address, prefetch=ahead)
        assert numbers(dataset, 1) == [0]
        eventually(lambda: not server.contexts[0].is_active())
        eventually(lambda: not any("batchwell" in one.name for one in set(threading.enumerate()) - before))
    assert len(server.requests) == 1


@pytest.mark.parametrize("script", [stalling, counting(1)])
@pytest.mark.parametrize("ahead", [0, 4])
def test_a_stream_that_is_over_leaves_no_connection_open(script, ahead):
    """With gRPC's option SingleThreadedUnaryStream, each would keep its socket for good."""
    with Scripted(script) as server:
        dataset = BatchDataset(server.address, prefetch=ahead)
        for _ in range(5):
            assert numbers(dataset, 2 if script is stalling else None)[0] == 0

        def peers():
            return [one.raddr.port for one in psutil.Process().net_connections() if one.raddr]

        eventually(lambda: server.port not in peers())


def test_a_process_exits_quietly_with_streams_open():
    code = """
import sys
from batchwell import BatchDataset
kept = [iter(BatchDataset(address, prefetch=ahead)) for address in sys.argv[1:] for ahead in (0, 9999)]
print(len([next(batches) for batches in kept]))
"""
    with Scripted(stalling) as idle, Scripted(counting(60_000)) as busy:
        command = [sys.executable, "-c", code, idle.address, busy.address]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "4\n", "")


def test_prefetch_works_ahead_and_no_further():
    made = []
    items = (made.append(number) or number for number in range(100))
    ahead = prefetch(items, limit=6, size=lambda _: 2, cancel=lambda: None)
    assert next(ahead) == 0
    eventually(lambda: len(made) == 4)
    time.sleep(0.05)
    assert len(made) == 4 and list(ahead) == list(range(1, 100))


@pytest.mark.parametrize(("width", "ahead"), [(10, 32), (10_000, 3)])
def test_prefetch_stops_at_its_batches_or_its_bytes(monkeypatch, width, ahead):
    """A wide batch takes 80 kB as a tensor, and 20 kB in its message."""
    monkeypatch.setattr(iteration, "_PREFETCH_BYTES", 290_000)
    prepared, prepare = [], Delivery.prepare
    monkeypatch.setattr(Delivery, "prepare", lambda *arguments: prepared.append(1) or prepare(*arguments))

    def script(request, context):
        yield RESOLUTION
        yield from (numbered_packet([number], width=width, last=number == 49) for number in range(50))

    with Scripted(script) as server:
        batches = iter(BatchDataset(server.address))
        assert numbers(batches, 1) == [0]
        eventually(lambda: len(prepared) >= 1 + ahead)
        time.sleep(0.1)
        assert len(prepared) == 1 + ahead
        assert numbers(batches) == list(range(1, 50))


def windows(*counters):
    """Ten batches of one record and one token for each window, and a last packet with counters alone."""

    def script(request, context):
        yield RESOLUTION
        for index, counted in enumerate(counters[:-1]):
            yield numbered_packet(range(10 * index, 10 * index + 10), counters=counted)
        yield numbered_packet([], counters=counters[-1], last=True)

    return script


def test_stats_follow_the_batches_handed_out_in_the_latest_iteration():
    script = windows({"dropped.overlong": 1}, {"cut.tokens": 7, "noted.split": 2}, {"skipped.unreadable": 3})
    with Scripted(script) as server:
        batches = iter(dataset := BatchDataset(server.address))
        numbers(batches, 10)
        assert [dataset.stats()[key] for key in ("read", "batches", "cut")] == [11, 10, {}]
        numbers(dataset)
    assert dataset.stats() | {"waited_seconds": 0} == {
        "read": 24,
        "delivered": 20,
        "dropped": {"overlong": 1},
        "skipped": {"unreadable": 3},
        "cut": {"tokens": 7},
        "noted": {"split": 2},
        "unused": {},
        "batches": 20,
        "waited_seconds": 0,
        "sources": {},
        "skipped_files": [],
    }


@pytest.mark.parametrize(
    ("counters", "rank", "expected"),
    [
        ({"dropped.overlong": 10}, 0, ["10 (50%) of 20 records were dropped (overlong: 10)."]),
        ({"skipped.unreadable": 10, "skipped.other_split": 999}, 0, ["10 (50%) of 20 records were skipped"]),
        ({"cut.tokens": 30}, 0, ["30 (75%) of 40 tokens were cut"]),
        ({"noted.quoted_special": 2}, 0, ["in 2 records a special token stands in the text"]),
        ({"noted.no_stop_token": 900}, 0, ["in 900 records a trained reply has no stop token"]),
        ({"unused.id": 10, "skipped.zero_weight": 10, "corrected.weights": 1}, 0, []),
        ({"unused.a.b": 1, "suspect.media.a.b": 1}, 0, ['"a.b" is not used in 1 record, and it looks like']),
        ({"skipped.other_split": 999, "noted.split": 9}, 0, []),
        ({"dropped.overlong": 10}, 1, []),
    ],
)
def test_a_large_loss_is_in_the_log_of_rank_zero_once_from_the_first_batch(counters, rank, expected, caplog):
    lost = sum(count for key, count in counters.items() if key.startswith(("dropped", "skipped")))
    script = windows(counters | {"read": 10 + lost, "tokens": 10}, {})
    with Scripted(script) as server, caplog.at_level(logging.WARNING, "batchwell"):
        dataset = BatchDataset(server.address, rank=rank, world_size=2)
        assert numbers(dataset, 1) == numbers(dataset, 1)
    assert all(words in text for text, words in zip(caplog.messages, expected, strict=True))


def test_a_small_loss_is_no_warning_even_before_its_window_is_delivered(caplog):
    with Scripted(windows({"dropped.empty": 1, "read": 31}, {}, {}, {})) as server:
        assert len(numbers(BatchDataset(server.address))) == 30
    assert not caplog.messages
