"""Finds the notes on individual records, for a user who inspects the first batches. Batches carry none."""

import asyncio
from collections.abc import Sequence

from batchwell.v1.service_pb2 import Notes, Record
from batchwell_server.core.counts import origin_number, origins_of
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.indexing import Indexer
from batchwell_server.jobs.job import Job, OrderedSource
from batchwell_server.orders.order import WindowId
from batchwell_server.steps.position import Position
from batchwell_server.windows.window import build_window


async def find_notes(
    job: Job, start: Position, records: Sequence[Record], chunks: Chunks, indexer: Indexer
) -> list[Notes]:
    """Return the notes of each record.

    This rebuilds a source's windows from `start` on, until all of its requested records have been found.
    """
    found = [Notes() for _ in records]
    for named, source, cursor in zip(job.spec.sources, job.sources, start.cursors, strict=True):
        own = [
            (record, notes)
            for record, notes in zip(records, found, strict=True)
            if record.source == named.name
        ]
        files = {file.name: index for index, file in enumerate(source.listing.files)} if own else {}
        wanted = [
            (origin_number(files[one.file], one.record), notes) for one, notes in own if one.file in files
        ]
        if wanted:
            ordered = await indexer.open(job, source, cursor)
            by_origin = await _search(ordered, cursor.at, {origin for origin, _ in wanted}, chunks)
            for origin, notes in wanted:
                notes.names.extend(by_origin[origin])
    return found


async def _search(
    source: OrderedSource, at: WindowId, wanted: set[int], chunks: Chunks
) -> dict[int, list[str]]:
    job, order, passes = source.job, source.order, {at.epoch}
    notes: dict[int, list[str]] = {origin: [] for origin in wanted}
    while wanted and len(passes) <= 2:  # The rest of this pass and the next hold every record.
        content = await chunks.load(job, source.source, await asyncio.to_thread(order.picks, at))
        window = await asyncio.to_thread(build_window, content, job.task, job.layout, order, at)
        for key, origins in sorted(window.counted.items()):
            for origin in wanted.intersection(origins.tolist()) if key.startswith("noted.") else ():
                notes[origin].append(key.removeprefix("noted."))
        wanted = wanted.difference(origins_of(content.examples).tolist())
        passes.add((at := window.index.facts.following).epoch)
    return notes
