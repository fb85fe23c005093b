"""Late batches, hosts of data that fail, proxies, and streams that move."""

import re
import socket
import threading
import time

import grpc
import pytest

from batchwell import BatchDataset, BatchwellError, UnavailableError
from batchwell._connect import failover, moves
from batchwell._connect.status import to_trailers
from batchwell._deliver import waiting
from batchwell.errors import _SourceUnavailableError
from batchwell.v1.service_pb2 import StreamBatchesResponse
from tests.support.ports import free_port
from tests.support.scripted import RESOLUTION, Scripted, counting, numbered_packet, numbers
from tests.support.waiting import wait_until


@pytest.mark.parametrize("prefetch", [0, 32])
def test_a_late_batch_is_a_warning_with_its_cause_and_counts_while_it_is_awaited(
    monkeypatch, caplog, prefetch
):
    monkeypatch.setattr(waiting, "LATE_SECONDS", 0.2)
    seen = threading.Event()

    def script(request, context):
        while not seen.wait(0.02):
            yield StreamBatchesResponse(waiting_for="a read of slow.jsonl")
        yield from counting(1)(request, context)

    with Scripted(script) as server:
        dataset, got = BatchDataset(server.address, rank=1, world_size=2, prefetch=prefetch), []
        (trainer := threading.Thread(target=lambda: got.extend(numbers(dataset)))).start()
        try:
            wait_until(lambda: caplog.records and dataset.stats()["waited_seconds"] > 0.5)
        finally:
            seen.set()
        trainer.join()
    assert got == [0] and len(caplog.records) <= 6
    late = rf"Rank 1 has had no batch for \d+ s. It is waiting for a read of slow.jsonl, on {server.address}."
    assert re.fullmatch(late, caplog.messages[0])


def test_a_trainer_with_batches_at_hand_is_not_warned(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "LATE_SECONDS", 0)
    taken, reported = threading.Event(), threading.Event()

    def script(request, context):
        yield from (RESOLUTION, numbered_packet([0]))
        taken.wait()
        for _ in range(10):
            yield StreamBatchesResponse(waiting_for="the workers")
            time.sleep(0.02)
        reported.set()
        yield numbered_packet([1], last=True)

    with Scripted(script) as server:
        next(batches := iter(BatchDataset(server.address)))
        taken.set()
        reported.wait()
        assert not caplog.records
        batches.close()


def test_the_time_that_a_server_spends_on_a_failing_host_counts_towards_the_timeout():
    def script(request, context):
        yield RESOLUTION
        time.sleep(0.3)
        (error := _SourceUnavailableError()).seconds = 0.3
        context.set_trailing_metadata(to_trailers(error))
        context.abort(grpc.StatusCode.UNAVAILABLE, "a.jsonl could not be read (HTTP 500).")

    with Scripted(script) as first, Scripted(script) as second, Scripted(script) as third:
        dataset = BatchDataset([first.address, second.address, third.address], timeout=0.5)
        with pytest.raises(
            UnavailableError, match=r"^The server is up, but could not read.*a\.jsonl.*HTTP 500"
        ):
            list(dataset)
    assert len(first.requests + second.requests + third.requests) <= 2


def test_a_trainer_that_finds_no_server_says_so_before_it_gives_up(monkeypatch, caplog):
    monkeypatch.setattr(failover, "_LONGEST_PAUSE", 0.1)
    with pytest.raises(UnavailableError):
        list(BatchDataset(address := f"127.0.0.1:{free_port()}", timeout=1))
    assert caplog.messages == [f"No server answers at {address}. Trying for up to 1 s."]


def test_a_stream_that_a_proxy_resets_goes_on_and_a_fault_of_the_server_does_not():
    def ending_with(details):
        def script(request, context):
            yield from (
                RESOLUTION,
                numbered_packet([int(request.position or 0)], last=bool(request.position)),
            )
            context.abort(grpc.StatusCode.INTERNAL, details)

        return script

    with Scripted(ending_with("Received RST_STREAM with error code 2")) as proxy:
        assert numbers(BatchDataset(proxy.address, timeout=0)) == [0, 1]
    with Scripted(ending_with("This is a bug")) as server, pytest.raises(BatchwellError, match="a bug"):
        list(BatchDataset(server.address))


def test_an_open_stream_moves_to_a_new_replica_once_that_answers(monkeypatch):
    hosts = ["127.0.0.1"]
    found = lambda *_, **__: [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, 0)) for host in hosts]  # noqa: E731
    monkeypatch.setattr(socket, "getaddrinfo", found)
    monkeypatch.setattr(moves, "LOOK_SECONDS", 0.02)

    def slowly(request, context):
        for response in counting(60_000)(request, context):
            time.sleep(0.005)
            yield response

    with Scripted(slowly) as old:
        ranks = [
            iter(BatchDataset(f"batches.test:{old.port}", rank=r, world_size=2, prefetch=0)) for r in (0, 1)
        ]
        got = [numbers(batches, 5) for batches in ranks]

        def step():
            for mine, batches in zip(got, ranks, strict=True):
                mine += numbers(batches, 1)

        hosts.append("127.0.0.2")
        for _ in range(40):
            step()
        assert len(old.requests) == 2  # Nothing listens there yet.
        with Scripted(slowly, listen=f"127.0.0.2:{old.port}") as new:
            wait_until(lambda: step() or new.requests)
            for _ in range(20):
                step()
            assert [request.rank for request in new.requests] == [1] and len(old.requests) == 2
            assert [context.is_active() for context in old.contexts] == [True, False]
            for batches in ranks:
                batches.close()
    assert got == [[*range(len(got[0]))]] * 2
