"""Gets a window's index, and selected rows of it.

A replica that serves all ranks of a job builds every window, and doesn't share it. If the ranks are spread
over several replicas, the one that takes a window's lease builds it and writes it to Redis. The others fetch
its index, and later only the rows of their own ranks. Anything that is missing from Redis is built again.
"""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from batchwell_server.cache.cache import Cache, pauses
from batchwell_server.cache.lru import Lru
from batchwell_server.cache.memo import Memo
from batchwell_server.core.arrays import Ints
from batchwell_server.core.digests import digest
from batchwell_server.jobs import metrics
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.concurrency import Background, Turns, gather
from batchwell_server.jobs.contents import WindowRecords
from batchwell_server.jobs.exchange import TIME_TO_LIVE, Exchange, index_name
from batchwell_server.jobs.held import HeldWindow, HeldWindows, WindowKey
from batchwell_server.jobs.job import OrderedSource
from batchwell_server.layouts.layout import Rows
from batchwell_server.orders.order import WindowId
from batchwell_server.windows.content import Content
from batchwell_server.windows.index import WindowIndex, dump_index, load_index
from batchwell_server.windows.window import build_window

# How many windows are built at once. They take memory before they are finished, too.
_BUILDING = 6
_BUILDING_PER_JOB = 3
_THREADS = 2
_KEPT_HELPED = 1024
# If a source is a single window with fewer bytes than this, its index is not cached for seeks. Such a source
# may have thousands of passes, and is quick to lay out again.
_WORTH_AN_INDEX = 1 << 20

Result = TypeVar("Result")
# Whether other replicas serve ranks of the job, as far as this one can tell just now.
IsSpread = Callable[[], bool]


class Windows:
    def __init__(self, cache: Cache, chunks: Chunks, memory_bytes: int) -> None:
        self._cache = cache
        self._chunks = chunks
        self.held = HeldWindows(memory_bytes, self._withdraw)
        self._attempts: Memo[HeldWindow | None] = Memo(0)
        self._builds: Memo[HeldWindow] = Memo(0)
        self._helped: Lru[None] = Lru(_KEPT_HELPED)
        self._contents: WeakValueDictionary[Hashable, Content] = WeakValueDictionary()
        self._records = WindowRecords(cache)
        # The digests under which each content has been recorded. A small source has many passes.
        self._recorded: WeakKeyDictionary[Content, set[int]] = WeakKeyDictionary()
        self._turns = Turns(shared=_BUILDING, per_job=_BUILDING_PER_JOB)
        self._background = Background()
        self._threads = ThreadPoolExecutor(_THREADS, "window")
        self._exchange = Exchange(cache.shared) if cache.shared else None

    @property
    def can_share(self) -> bool:
        return bool(self._exchange and self._exchange.has_room())

    def find(self, source: OrderedSource, at: WindowId) -> WindowIndex | None:
        """Return the window's index if it is in memory."""
        held = self.held.find(WindowKey(source.key, at))
        return held.index if held else None

    async def index(self, source: OrderedSource, at: WindowId, is_spread: IsSpread) -> WindowIndex:
        waits = pauses()
        while (index := await self.try_index(source, at, is_spread)) is None:
            await asyncio.sleep(next(waits))
        return index

    async def index_alone(self, source: OrderedSource, at: WindowId) -> WindowIndex:
        """Return the window's index for a seek, which needs none of the rows."""
        if (index := self.find(source, at)) is not None:
            return index
        key = WindowKey(source.key, at)
        if (stored := (await self._cache.get_each([_lasting_name(key)]))[0]) is not None:
            return load_index(stored, source.job.layout)
        index = (await self._build(source, at)).index
        self.held.release(key)
        return index

    async def try_index(self, source: OrderedSource, at: WindowId, is_spread: IsSpread) -> WindowIndex | None:
        """Return the window's index, or None while another replica is building the window."""
        key = WindowKey(source.key, at)
        held = self.held.find(key) or await self._attempts.get(
            key, lambda: self._attempt(source, at, is_spread)
        )
        return held.index if held else None

    async def rows(
        self, wanted: Sequence[tuple[OrderedSource, WindowIndex, Ints]]
    ) -> list[Callable[[], Rows]]:
        """For each window, return a function that returns the wanted rows. Call those in a thread."""
        if wanted and self._exchange:
            self._exchange.note_use(wanted[0][0].job.key)
        held = [self._held_rows(source, index) for source, index, _ in wanted]
        elsewhere = [number for number, rows in enumerate(held) if rows is None]
        fetched = dict(zip(elsewhere, await gather(self._fetch(*wanted[n]) for n in elsewhere), strict=True))
        makers = [partial(rows.take, wanted[n][2]) if rows else fetched[n] for n, rows in enumerate(held)]
        if all(makers):
            return list(filter(None, makers))
        # Memory may be short, so copy the rows. Otherwise these few rows would keep whole windows in memory.
        found = [make().compact() if make else None for make in makers]
        del held, makers
        for number, (source, index, rows) in enumerate(wanted):
            if found[number] is None:
                self.held.note_lost()
                built = await self._build(source, index.facts.at)
                assert built.rows and built.index.facts.digest == index.facts.digest
                found[number] = built.rows.take(rows).compact()
        return [rows.compact for rows in found if rows]

    def close(self) -> None:
        self._background.cancel()
        if self._exchange:
            self._exchange.close()
        self._threads.shutdown(cancel_futures=True)

    def _held_rows(self, source: OrderedSource, index: WindowIndex) -> Rows | None:
        held = self.held.find(WindowKey(source.key, index.facts.at))
        return held.rows if held else None

    async def _fetch(
        self, source: OrderedSource, index: WindowIndex, rows: Ints
    ) -> Callable[[], Rows] | None:
        key = WindowKey(source.key, index.facts.at)
        return await self._exchange.fetch(key, index.facts.schema, rows) if self._exchange else None

    async def _attempt(self, source: OrderedSource, at: WindowId, is_spread: IsSpread) -> HeldWindow | None:
        # As tokens, text takes about half of its bytes.
        exchange, size = self._exchange, source.order.window_bytes // 2
        if not (exchange and is_spread() and exchange.has_room(size)):
            return await self._build(source, at)
        key, built = WindowKey(source.key, at), None

        async def build_and_publish() -> list[bytes]:
            nonlocal built
            built = await self._build(source, at)
            assert built.rows
            # The ranks of a new job connect one by one, and by now all may be on this replica.
            if not is_spread():
                return []
            self.held.add(replace(built, published=True))
            stored = await exchange.publish(
                source.job.key, key, built.rows, partial(self.held.is_in_use, key)
            )
            return [dump_index(built.index)] if stored else []

        values = await self._cache.get_or_compute([index_name(key)], build_and_publish, False, TIME_TO_LIVE)
        if built:
            return built
        if not values:
            await self._help(source, key)
            return None
        metrics.CACHE_REQUESTS.labels("windows", "hit").inc()
        # Its rows may have been built here meanwhile.
        held = self.held.find(key) or HeldWindow(key=key, index=load_index(values[0], source.job.layout))
        self.held.add(held)
        return held

    async def _help(self, source: OrderedSource, key: WindowKey) -> None:
        """Help tokenize a window that another replica is building, if the next one is not yet known."""
        if key not in self._helped:
            self._helped.put(key, None, weight=1)
            if source.order.predict(key.at) is None:
                picks = await self._in_thread(source.order.picks, key.at)
                await self._chunks.help_with(source.job, source.source, picks)

    async def _build(self, source: OrderedSource, at: WindowId) -> HeldWindow:
        key = WindowKey(source.key, at)
        if (held := self.held.find(key)) and held.rows:
            return held
        return await self._builds.get(key, lambda: self._build_now(source, key))

    async def _build_now(self, source: OrderedSource, key: WindowKey) -> HeldWindow:
        job, order, at = source.job, source.order, key.at
        async with self._turns.take(job.key):
            picks = await self._in_thread(order.picks, at)
            is_first, content_key = at == WindowId(at.epoch), (source.key, *picks)
            content = self._contents.get(content_key) if is_first else None
            content = content or await self._chunks.load(job, source.source, picks)
            window = await self._in_thread(build_window, content, job.task, job.layout, order, at)
        metrics.CACHE_REQUESTS.labels("windows", "miss").inc()
        if is_whole_source := is_first and window.index.facts.following.epoch > at.epoch:
            self._contents[content_key] = content
        held = HeldWindow(
            key=key, index=window.index, rows=window.rows, content=content if is_whole_source else None
        )
        self.held.add(held)
        if not is_whole_source or window.index.facts.payload_bytes >= _WORTH_AN_INDEX:
            self._background.start(self._cache.put(_lasting_name(key), dump_index(window.index)))
        self._record(source, window.index.facts.digest, content)
        return held

    def _record(self, source: OrderedSource, window_digest: int, content: Content) -> None:
        recorded = self._recorded.setdefault(content, set())
        if (files_key := source.source.files_key) and window_digest not in recorded:
            recorded.add(window_digest)
            self._background.start(self._records.keep(files_key, window_digest, content, source.sizes_key))

    async def _in_thread(self, function: Callable[..., Result], *args: object) -> Result:
        timed = metrics.timed("window", function)
        return await asyncio.get_running_loop().run_in_executor(self._threads, timed, *args)

    def _withdraw(self, window: HeldWindow) -> None:
        if window.published and self._exchange:
            self._exchange.withdraw(window.key)


def _lasting_name(key: WindowKey) -> str:
    """Return the key of an index kept for seeks. Unlike `index_name`, it doesn't imply cached rows."""
    return f"seek:{digest(key)}"
