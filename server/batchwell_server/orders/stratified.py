"""The orders "streaming" and "global". Every window has each part of the source at about its true share.

If it is known how many chunks an extent has, they are *drawn* at random from the whole source. That is the
case for plain lines, whose extents are one chunk each, and under "global", which counts the chunks first.

Any other extent, such as a compressed shard, can only be read from its start. An epoch deals these *long*
extents into groups, and reads those of a group side by side. The group's first window holds no record: it
reads a little of each extent to estimate its length. The estimates are corrected as the group goes on.

Saved positions depend on every number here, so none can change without a new name for the order.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np

from batchwell_server.core.arrays import Ints, indices_of, starts_of
from batchwell_server.core.randomness import derive
from batchwell_server.orders.order import ExtentSize, Order, Pick, Reached, WindowId, least_bytes
from batchwell_server.orders.pacing import GroupOffsets, estimate_left, next_stops, parts_before
from batchwell_server.orders.strata import stratified_groups, stratified_shuffle
from batchwell_server.sources.extents import ChunkSizes, Listing

# A large source starts with a window this small, for a quick first batch, and doubles from there.
FIRST_WINDOW_BYTES = 8 << 20
# A group has from this many long extents to twice as many. Each keeps a reader open.
_OPEN_EXTENTS = 128
# A source that fits one window is one group, unless it has more long extents than this.
_MAX_EXTENTS_PER_WINDOW = 4096
_FIRST_CHUNK_BYTES = 32 << 10


def long_chunk_sizes(chunk_bytes: int) -> ChunkSizes:
    """Small enough for each window, the first included, to hold about two chunks of every open extent."""
    usual = max(chunk_bytes // 2, min(chunk_bytes, _FIRST_CHUNK_BYTES))
    return ChunkSizes(usual, max(usual // _FIRST_CHUNK_BYTES, 1))


class StratifiedOrder(Order):
    def __init__(
        self,
        listing: Listing,
        key: int,
        window_bytes: int,
        first_bytes: int,
        known: Sequence[ExtentSize] | None,
    ) -> None:
        super().__init__(listing, key, window_bytes)
        sizes = long_chunk_sizes(listing.chunk_bytes)
        self._first_parts, self._part_bytes = sizes.first_parts, sizes.of(0)
        self._drawable = _Drawable(listing, known)
        self._long = listing.long_extents if known is None else []
        least = least_bytes(listing.chunk_bytes)
        self._guesses = np.array(
            [max(one.size * one.file.expansion, least) for _, one in self._long], np.int64
        )
        total, count = int(self._guesses.sum()) + self._drawable.bytes, len(self._long)
        self._fits = total <= window_bytes and count <= _MAX_EXTENTS_PER_WINDOW
        self._first_bytes = window_bytes if self._fits else first_bytes
        wanted = min(max(window_bytes // (2 * sizes.usual), 2), _OPEN_EXTENTS)
        fewest = 1 if self._fits else max(-(-count // (2 * wanted)), 1)
        self._groups = max(min(count // wanted, total // window_bytes), fewest)
        self._groups_in = lru_cache(maxsize=2)(self._assign_groups)

    def has(self, at: WindowId) -> bool:
        if at.group >= self._groups or not at.offsets:
            return at.group < self._groups and at.window == 0
        try:
            offsets = GroupOffsets.load(at.offsets)
        except msgspec.DecodeError:
            return False
        fit = len(offsets.read) == len(offsets.left) == len(self._members(at))
        return fit and offsets.drawn <= len(self._places(at))

    def picks(self, at: WindowId) -> list[Pick]:
        extents = [self._long[member] for member in self._members(at).tolist()]
        if self._only_measures(at):
            return [Pick(file, extent, range(1), only_measured=True) for file, extent in extents]
        start, stop = self._start_and_stop(at)
        ranges = map(range, start.read.tolist(), stop.read.tolist())
        places = self._places(at)[start.drawn : stop.drawn]
        strata = max(self.window_bytes // self._drawable.chunk_bytes, 1)
        return [
            *(Pick(file, extent, some) for (file, extent), some in zip(extents, ranges, strict=True) if some),
            *self._drawable.picks(derive(self._key, at.epoch, "chunks"), strata, places),
        ]

    def after(self, at: WindowId, reached: Sequence[Reached]) -> WindowId:
        if predicted := self.predict(at):
            return predicted
        if self._only_measures(at):
            left = np.array([1 + estimate_left(1, one, self._first_parts) for one in reached], np.int64)
            return self._next(
                at, GroupOffsets(0, np.zeros_like(left), left, self._stretch(reached, len(left)))
            )
        start, stop = self._start_and_stop(at)
        picked = np.flatnonzero(stop.read > start.read).tolist()
        reached = reached[: len(picked)]  # The picks of long extents come first.
        if picked:
            stop = replace(
                stop, stretch=self._stretch(reached, int(self._parts_between(start.read, stop.read).sum()))
            )
        for extent, one in zip(picked, reached, strict=True):
            stop.left[extent] = estimate_left(stop.read[extent], one, self._first_parts)
        stop.read[stop.left == 0] = 0  # A finished extent's count is not needed, and 0 is shorter to store.
        return self._next(at, stop)

    def predict(self, at: WindowId) -> WindowId | None:
        if self._long:
            # Estimates are corrected whenever the windows so far have doubled, or those left have halved.
            numbers = (at.window, self._windows_left(at, self._start(at))) if at.offsets else (0,)
            if any(number <= 4 or number.bit_count() == 1 for number in numbers):
                return None
        return self._next(at, self._start_and_stop(at)[1])

    def progress(self, at: WindowId) -> float:
        start = self._start(at)
        read = self._bytes_read(start)
        return (at.group + min(read / max(read + self._bytes_left(at, start), 1), 0.99)) / self._groups

    def _guess_share(self, at: WindowId, following: WindowId) -> float:
        if self._only_measures(at):
            return 0
        start, stop = self._start_and_stop(at)
        left = self._bytes_left(at, start)
        # The later groups are taken to be as large as this one.
        later = (self._groups - at.group - 1) * (self._bytes_read(start) + left)
        own = left if following.group > at.group else left - self._bytes_left(at, stop)
        return own / max(left + later, 1)

    def _bytes_read(self, start: GroupOffsets) -> int:
        read = int(parts_before(start.read, self._first_parts).sum()) * self._part_bytes * start.stretch
        return read + start.drawn * self._drawable.chunk_bytes

    def _stretch(self, reached: Sequence[Reached], parts: int) -> int:
        return max(sum(one.size for one in reached) // (parts * self._part_bytes), 1)

    def _parts_between(self, start: Ints, stop: Ints) -> Ints:
        return parts_before(stop, self._first_parts) - parts_before(start, self._first_parts)

    def _assign_groups(self, epoch: int) -> Ints:
        if self._groups == 1:
            return np.zeros_like(self._guesses)
        return stratified_groups(derive(self._key, epoch, "extents"), self._guesses, self._groups)

    def _members(self, at: WindowId) -> Ints:
        """The group's long extents, in the order of their names."""
        return np.flatnonzero(self._groups_in(at.epoch) == at.group)

    def _places(self, at: WindowId) -> range:
        """The group's range of places in the shuffle of the drawn chunks."""
        count = self._drawable.count
        return range(count * at.group // self._groups, count * (at.group + 1) // self._groups)

    def _only_measures(self, at: WindowId) -> bool:
        return bool(self._long) and not at.offsets and not self._fits

    def _start(self, at: WindowId) -> GroupOffsets:
        if at.offsets:
            return GroupOffsets.load(at.offsets)
        left = -(-self._guesses[self._members(at)] // self._part_bytes)
        return GroupOffsets(0, np.zeros_like(left), left)

    def _start_and_stop(self, at: WindowId) -> tuple[GroupOffsets, GroupOffsets]:
        """Where the window begins, and where it ends if the estimates hold."""
        start = self._start(at)
        windows = self._windows_left(at, start)
        reach, rounding = start, derive(self.key(at), "rounding")
        if windows == 1:
            # The last window reads past the estimates. Otherwise a small window with few extents could
            # follow.
            room = start.left * (self._budget(at) // max(self._bytes_left(at, start), 1))
            generous = np.maximum(room, 2 * start.left) + 2 * self._first_parts
            reach, rounding = replace(start, left=generous * (start.left > 0)), 0
        read = next_stops(reach, windows, self._first_parts, rounding)
        left = np.maximum(start.left - self._parts_between(start.read, read), start.left > 0)
        drawn = start.drawn + -(-(len(self._places(at)) - start.drawn) // windows)
        return start, GroupOffsets(drawn, read, left, start.stretch)

    def _windows_left(self, at: WindowId, start: GroupOffsets) -> int:
        """The group's windows left, this one included. They share the rest evenly, so none is small."""
        if self._fits and not at.offsets:
            return 1
        # However long the records are, a window has room for a chunk.
        budget = max(self._budget(at), self._first_parts * self._part_bytes * start.stretch)
        return max((self._bytes_left(at, start) + budget // 2) // budget, 1)

    def _bytes_left(self, at: WindowId, start: GroupOffsets) -> int:
        undrawn = len(self._places(at)) - start.drawn
        return int(start.left.sum()) * self._part_bytes * start.stretch + undrawn * self._drawable.chunk_bytes

    def _budget(self, at: WindowId) -> int:
        earlier = max(at.window - bool(self._long), 0)  # Not counting the window that only measures.
        return (
            self.window_bytes if at.group else min(self._first_bytes << min(earlier, 32), self.window_bytes)
        )

    def _next(self, at: WindowId, stop: GroupOffsets) -> WindowId:
        if self._bytes_left(at, stop):
            return WindowId(at.epoch, at.group, at.window + 1, stop.dump())
        return WindowId(at.epoch, at.group + 1) if at.group + 1 < self._groups else WindowId(at.epoch + 1)


class _Drawable:
    """The chunks that are known to exist, numbered consecutively in the order of the files."""

    def __init__(self, listing: Listing, known: Sequence[ExtentSize] | None) -> None:
        self._listing = listing
        is_short = np.array([file.single_chunk for file in listing.files])
        extents = np.diff(listing.first_extents)
        # A file of short extents is one entry, and each long extent is one.
        entries = np.where(is_short, 1, extents)
        self._first_extents = indices_of(listing.first_extents[:-1], entries)
        self._is_short = is_short.repeat(entries)
        counts = extents.repeat(entries)
        counts[~self._is_short] = 0 if known is None else [extent.chunks for extent in known]
        self._first_chunks = starts_of(counts)
        self.count = int(counts.sum())
        least = least_bytes(listing.chunk_bytes)
        self.bytes = sum(max(file.size, least) for file in listing.files if file.single_chunk)
        self.bytes += sum(max(extent.size, least) for extent in known or ())
        # The mean size of a chunk.
        self.chunk_bytes = max(self.bytes // max(self.count, 1), 1)

    def picks(self, key: int, strata: int, places: range) -> list[Pick]:
        """The chunks at these places of a shuffle, in the order of the files."""
        if not places:
            return []
        numbers = np.sort(stratified_shuffle(key, self.count, strata, np.arange(places.start, places.stop)))
        entries = np.searchsorted(self._first_chunks, numbers, side="right") - 1
        within, is_short = numbers - self._first_chunks[entries], self._is_short[entries]
        extents = self._listing.extents(self._first_extents[entries] + within * is_short)
        chunks = (within * ~is_short).tolist()
        return [Pick(*extent, range(chunk, chunk + 1)) for extent, chunk in zip(extents, chunks, strict=True)]
