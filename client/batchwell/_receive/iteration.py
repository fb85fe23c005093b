"""One pass of a trainer over a dataset."""

import atexit
import logging
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchwell._batch import Batch
from batchwell._connect.connection import Cancellation, Connection
from batchwell._connect.releases import with_order
from batchwell._deliver.delivery import Arrival, Delivery, Portion
from batchwell._deliver.passes import PassLog
from batchwell._deliver.stats import Tally
from batchwell._deliver.waiting import Waiting
from batchwell._expand.pieces import PixelPieces
from batchwell._receive.cursor import Cursor
from batchwell._receive.indexing import IndexingBar
from batchwell._receive.prefetch import prefetch
from batchwell._state import State
from batchwell.v1.service_pb2 import StreamBatchesRequest

# Fetching ahead pauses at this many bytes, even with fewer batches than `prefetch`.
_PREFETCH_BYTES = 256 << 20

_log = logging.getLogger("batchwell")


@dataclass(frozen=True)
class Stream:
    """All that is needed to open one rank's stream, except the position to start from."""

    connection: Connection
    request: StreamBatchesRequest
    arrival: Arrival
    # Gets the start and the fingerprint, before the first batch is handed out.
    check_start: Callable[[State, Mapping[str, str]], None]

    def portions(self, start: State, delivery: Delivery, waiting: Waiting) -> Generator[Portion, None, None]:
        cancellation = Cancellation()
        portions = self._receive(start, delivery, cancellation, waiting)
        if not self.arrival.prefetch:
            return portions

        def size(portion: Portion) -> int:
            """In batches. Large ones count for several, so that the limit holds in bytes too."""
            return max(len(portion.steps), -(-portion.nbytes * self.arrival.prefetch // _PREFETCH_BYTES))

        return prefetch(portions, limit=self.arrival.prefetch, size=size, cancel=cancellation.cancel)

    def request_from(self, start: State) -> StreamBatchesRequest:
        request = StreamBatchesRequest(
            epoch=start.epoch, position=start.position, fingerprint=start.fingerprint
        )
        request.MergeFrom(self.request)
        request.spec.CopyFrom(with_order(self.request.spec, legacy_state=start.is_legacy))
        return request

    def _receive(
        self, start: State, delivery: Delivery, cancellation: Cancellation, waiting: Waiting
    ) -> Generator[Portion, None, None]:
        request, bar, pieces = self.request_from(start), IndexingBar(), PixelPieces()
        on_wait = partial(waiting.note_cause, request.rank)
        with closing(self.connection.stream_batches(request, cancellation, on_wait)) as responses:
            for response, size in responses:
                if response.HasField("resolution"):
                    start = start.resolved(response.resolution)
                elif response.HasField("run"):
                    yield from delivery.prepare(response.run, start, pieces.take(), size)
                elif response.HasField("pixel_piece"):
                    pieces.add(response.pixel_piece)
                elif request.rank == 0 and response.HasField("indexing"):
                    bar.show(response.indexing.progress)
                elif request.rank == 0 and response.warning:
                    _log.warning("%s", response.warning)


class Iteration(Iterator[Batch]):
    """It connects when the first batch is asked for. Nothing refers back to it, so dropping it ends it."""

    def __init__(self, stream: Stream, cursor: Cursor, tally: Tally, on_load: Callable[[], None]) -> None:
        self._stream, self._cursor, self._tally, self._on_load = stream, cursor, tally, on_load
        self._batches = _batches(stream, cursor.begin(), cursor, tally)
        _open.add(self)

    def __next__(self) -> Batch:
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()

    def state_dict(self) -> dict[str, Any]:
        """For StatefulDataLoader, so that it calls `load_state_dict`. The state itself is the dataset's."""
        return {"in_dataset": True}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._on_load()
        self._batches = _batches(self._stream, self._cursor.settle_late_load(), self._cursor, self._tally)


_open: weakref.WeakSet[Iteration] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Close the streams at exit, before Python stops its threads and tears down its modules."""
    for iteration in list(_open):
        with suppress(ValueError):  # Another thread is inside it.
            iteration.close()


def _batches(stream: Stream, start: State, cursor: Cursor, tally: Tally) -> Generator[Batch, None, None]:
    delivery, passes = Delivery(stream.arrival), PassLog(stream.request, start.ledger)
    with closing(stream.portions(start, delivery, tally.waiting)) as portions:
        for portion in tally.waiting.timed(portions):
            # When the first batch was handed out. Making it is no part of the trainer's step.
            began = 0.0
            if not tally.batches:
                stream.check_start(start, portion.start.fingerprint)
                cursor.leave(start, portion.start.fingerprint)
            for (records, counters), batch in zip(portion.steps, delivery.hand_out(portion), strict=True):
                if counters:
                    tally.add_counters(*counters)
                    passes.note(batch.info._place().ledger)
                tally.batches += 1
                tally.delivered += records
                cursor.place = batch.info
                began = began or time.perf_counter()
                yield batch
            if portion.counters:
                tally.add_counters(portion.counters)
            if portion.steps:
                stream.arrival.note_pace(len(portion.steps), time.perf_counter() - began)
    cursor.finish()
