"""Loads a state. It is checked against the present files, and its position is adapted if they changed."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from batchwell.errors import SpecError
from batchwell.v1 import spec_pb2
from batchwell.v1.service_pb2 import Resume
from batchwell_server.cache.memo import Memo
from batchwell_server.jobs.carrying import Carried, FileNews, carry_over, read_cutting
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.concurrency import gather
from batchwell_server.jobs.contents import WindowRecords
from batchwell_server.jobs.fingerprint import pins_in, source_names
from batchwell_server.jobs.indexing import Indexer
from batchwell_server.jobs.job import Job, JobSource
from batchwell_server.jobs.resolver import Resolver
from batchwell_server.orders import needs_indexing
from batchwell_server.orders.order import ExtentSize, WindowId
from batchwell_server.sources.differences import Differences, compare, some_of
from batchwell_server.sources.pin import EarlierPass, Pin, load_pin
from batchwell_server.steps.position import Position, SourceCursor, load_position
from batchwell_server.windows.content import Content
from batchwell_server.windows.leftover import Given, dump_given, load_given
from batchwell_server.windows.rest import rest_in
from batchwell_server.windows.window import build_window, without_given


@dataclass(frozen=True)
class Resumed:
    job: Job
    # None for the start of an epoch.
    position: Position | None
    warnings: list[str] = field(default_factory=list)


class Resumer:
    """Every rank loads the same state, so concurrent requests share the work."""

    def __init__(self, resolver: Resolver, indexer: Indexer, chunks: Chunks, contents: WindowRecords) -> None:
        self._resolver = resolver
        self._indexer = indexer
        self._chunks = chunks
        self._contents = contents
        self._resuming: Memo[Resumed] = Memo(0)

    async def resume(self, spec: spec_pb2.Spec, resume: Resume) -> Resumed:
        key = tuple(one.SerializeToString(deterministic=True) for one in (spec, resume))
        return await self._resuming.get(key, lambda: self._resume(spec, resume))

    async def _resume(self, spec: spec_pb2.Spec, resume: Resume) -> Resumed:
        job, names = await self._resolver.resolve(spec), source_names(resume.fingerprint)
        cursors = load_position(resume.position, len(names)).cursors if resume.position else ()
        places = dict(zip(names, cursors, strict=False))
        pins = {name: load_pin(text) for name, text in pins_in(resume.fingerprint).items()}
        sources = dict(zip(job.resolution.sources, job.sources, strict=True))
        news = {
            name: await self._find_news(job, sources.get(name), pin, places.get(name, SourceCursor()))
            for name, pin in pins.items()
        }
        carried = carry_over(resume, job.spec, job.resolution.fingerprint, news)
        warnings = [
            f"{some_of(doubtful)} {'has' if len(doubtful) == 1 else 'have'} been written since the state was "
            "saved. They are taken to be copies, as their sizes are the same. If they were edited, the run "
            "goes on with the new records."
            for one in news.values()
            if (doubtful := one.differences.doubtful)
        ]
        if carried.position is None:
            return Resumed(job, None, warnings)
        resumed = Resumed(job, carried.position, warnings + carried.warnings)
        return await self._go_on(spec, resumed, carried, pins, news)

    async def _find_news(
        self, job: Job, source: JobSource | None, pin: Pin, cursor: SourceCursor
    ) -> FileNews:
        earlier = pin.earlier if pin.earlier and pin.earlier.number == cursor.epoch else None
        found = await asyncio.to_thread(compare, pin, source.listing.files) if source else Differences()
        if not found:
            return FileNews(found, earlier)
        if source is None or source.pin is None or len(found.removed) == len(pin.marks):
            return FileNews(found, None, can_go_on=False)
        if earlier or (cursor.at == WindowId(cursor.epoch) and not cursor.row):
            return FileNews(found, earlier)
        known: tuple[ExtentSize, ...] | None = None
        if needs_indexing(job.spec):
            known = () if not pin.outline.long_extents() else None
            for digest in _digests(cursor) if known is None else ():
                known = known or await self._contents.find_sizes(pin.content_key, digest)
            if known is None:
                return FileNews(found, None, can_go_on=False)
        return FileNews(found, EarlierPass(cursor.epoch, pin.outline, known))

    async def _go_on(
        self,
        spec: spec_pb2.Spec,
        resumed: Resumed,
        carried: Carried,
        pins: Mapping[str, Pin],
        news: Mapping[str, FileNews],
    ) -> Resumed:
        job, position, warnings = resumed.job, resumed.position, resumed.warnings
        assert position
        continued = {name: was for name, was in carried.continued.items() if was in news}
        if earlier := {name: begun for name, was in continued.items() if (begun := news[was].earlier)}:
            texts = {
                name: replace(source.pin, earlier=earlier.get(name)).dump()
                for name, source in zip(job.resolution.sources, job.sources, strict=True)
                if source.pin
            }
            job = await self._resolver.resolve(spec, texts)

        async def settle(name: str, source: JobSource, cursor: SourceCursor) -> SourceCursor:
            if not (carried.trusts_data and name in continued and news[continued[name]].may_differ):
                return cursor
            if (found := news[continued[name]].differences) and name in earlier:
                warnings.append(_describe(name, found))
            if (settled := await self._settle(job, source, cursor, pins[continued[name]])) is not None:
                return settled
            warnings.append(
                f'The source "{name}" starts its window again, so up to {job.spec.shuffle_window:,} bytes of '
                "records come twice. The server no longer has the tokens of the files as they were, which "
                "tell what the window has given. A store keeps them."
            )
            return replace(cursor.at_start_of(cursor.at), given=b"", reached=cursor.entered)

        triples = zip(job.resolution.sources, job.sources, position.cursors, strict=True)
        cursors = await gather(settle(*triple) for triple in triples)
        return Resumed(job, replace(position, cursors=tuple(cursors)), sorted(warnings))

    async def _settle(
        self, job: Job, source: JobSource, cursor: SourceCursor, old: Pin
    ) -> SourceCursor | None:
        """Return the cursor adapted to the window's present content.

        Returns None if there is no way to tell which examples the window has already delivered.
        """
        at, start = cursor.at, cursor.at_start_of(cursor.at)
        if not (cursor.row or cursor.given):
            return start
        order = (await self._indexer.open(job, source, cursor)).order
        content = await self._chunks.load(job, source, await asyncio.to_thread(order.picks, at))

        def is_as_it_was() -> bool:
            try:
                window = build_window(content, job.task, job.layout, order, at)
            except SpecError:  # A layout in `given` doesn't match the present content.
                return False
            if cursor.digest or cursor.row:
                return cursor.digest == window.index.facts.digest
            return bool(_digests(cursor))  # Building the window has checked these digests.

        if await asyncio.to_thread(is_as_it_was):
            return cursor if cursor.row else start
        given = load_given(cursor.given)
        if cursor.row:
            cutting = read_cutting(job.resolution.fingerprint)
            given.append(
                Given(cutting, order.sample(at), cursor.row, cursor.digest, cursor.lead, cursor.step_rows)
            )

        def move_on(was: Content) -> SourceCursor | None:
            following = order.after(at, content.reached)
            try:
                left = without_given(was, given, job.task, order, at, following)
            except SpecError:
                return None
            rest = rest_in(content, was, left)
            return replace(start, given=dump_given([rest]), entered=cursor.reached) if rest else None

        for digest in _digests(cursor):
            if was := await self._contents.find(old.content_key, digest):
                return await asyncio.to_thread(move_on, was)
        return None


def _digests(cursor: SourceCursor) -> list[int]:
    """Return the digests that the cursor has recorded for its current window."""
    return list(filter(None, [cursor.digest, *(one.digest for one in load_given(cursor.given))]))


def _describe(source: str, found: Differences) -> str:
    fates = (
        (found.removed, "goes on without {}"),
        (found.changed, "reads the new content of {} from where it was"),
        (found.added, "adds {} in its next pass"),
    )
    told = ", and ".join(fate.format(some_of(names)) for names, fate in fates if names)
    return f'The source "{source}" {told}.'
