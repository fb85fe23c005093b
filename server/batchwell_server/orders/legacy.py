"""The first release's order, which also serves `shuffle=False`. Saved states depend on it, so it is frozen.

An epoch shuffles the extents and takes them in groups. A group's first window holds the first chunks of each
of its extents, the next window the next chunks, until none has more. Where every extent is one chunk, as in
plain JSONL, a group is one window.
"""

from collections.abc import Sequence

import numpy as np

from batchwell_server.core.arrays import Ints, indices_of
from batchwell_server.core.randomness import derive, permute
from batchwell_server.orders.order import Order, Pick, Reached, WindowId, least_bytes
from batchwell_server.sources.extents import Extent, Listing

_FIRST_WINDOW_BYTES = 8 << 20
_OPEN_EXTENTS = 128


class LegacyOrder(Order):
    def __init__(self, listing: Listing, key: int, window_bytes: int, shuffle: bool) -> None:
        super().__init__(listing, key, window_bytes)
        self._shuffle = shuffle
        self._extents = int(listing.first_extents[-1])
        guesses = np.array([file.size * file.expansion for file in listing.files], np.int64)
        file_bytes = np.maximum(guesses, least_bytes(listing.chunk_bytes))
        self._fits = int(file_bytes.sum()) <= self.window_bytes
        self._group_starts = self._find_group_starts(file_bytes)
        self._all_short = all(file.single_chunk for file in listing.files)

    @property
    def groups(self) -> int:
        return len(self._group_starts) - 1

    def has(self, at: WindowId) -> bool:
        return at.group < self.groups and not at.offsets

    def after(self, at: WindowId, reached: Sequence[Reached]) -> WindowId:
        if not all(extent.ended for extent in reached):
            return WindowId(at.epoch, at.group, at.window + 1)
        return WindowId(at.epoch, at.group + 1) if at.group + 1 < self.groups else WindowId(at.epoch + 1)

    def predict(self, at: WindowId) -> WindowId | None:
        return self.after(at, ()) if self._all_short else None

    def picks(self, at: WindowId) -> list[Pick]:
        """In file order. Long extents give chunks in proportion to their size, so that they end together."""
        extents = self._group(at)
        long_bytes = sum(_estimated_bytes(extent) for _, extent in extents if not extent.file.single_chunk)
        picks = []
        for file_index, extent in extents:
            if not extent.file.single_chunk:
                picks.append(Pick(file_index, extent, self._chunks(at, _estimated_bytes(extent), long_bytes)))
            elif at.window == 0:
                picks.append(Pick(file_index, extent, range(1)))
        return picks

    def progress(self, at: WindowId) -> float:
        guess = sum(_estimated_bytes(extent) for _, extent in self._group(at))
        within = min(at.window * self.window_bytes / max(guess, 1), 0.99)
        start, stop = self._group_starts[at.group : at.group + 2].tolist()
        return float(start + within * (stop - start)) / self._extents

    def _group(self, at: WindowId) -> list[tuple[int, Extent]]:
        numbers = np.arange(*self._group_starts[at.group : at.group + 2])
        if self._shuffle and self.groups > 1:
            numbers = np.sort(permute(derive(self._key, at.epoch), self._extents, numbers))
        return self.listing.extents(numbers)

    def _chunks(self, at: WindowId, extent_bytes: int, group_bytes: int) -> range:
        def count(window: int) -> int:
            share = self._budget(at.group + window) * extent_bytes // max(group_bytes, 1)
            return max((share + self.listing.chunk_bytes // 2) // self.listing.chunk_bytes + self._fits, 1)

        growing = min(at.window, self._doublings)
        first = sum(map(count, range(growing))) + (at.window - growing) * count(growing)
        return range(first, first + count(at.window))

    @property
    def _doublings(self) -> int:
        return 0 if self._fits else ((self.window_bytes - 1) // _FIRST_WINDOW_BYTES).bit_length()

    def _budget(self, number: int) -> int:
        """The size in bytes of the window with roughly this number in the epoch."""
        return _FIRST_WINDOW_BYTES << number if number < self._doublings else self.window_bytes

    def _find_group_starts(self, file_bytes: Ints) -> Ints:
        """Where each group starts among the shuffled extents, followed by the number of extents."""
        files, firsts = self.listing.files, self.listing.first_extents
        starts = np.array([0])
        if not self._fits:
            most = max(self.listing.chunk_bytes, self.window_bytes // _OPEN_EXTENTS)
            weight = int(np.minimum(file_bytes, most * np.diff(firsts)).sum())
            sizes = [max(self._budget(n) * self._extents // weight, 1) for n in range(self._doublings + 1)]
            starts = np.cumsum([0, *sizes[:-1]])
            starts = np.append(starts, np.arange(starts[-1], self._extents, sizes[-1]))
        if not self._shuffle:
            # File order: a long extent is a group of its own, so that nothing is read beside it.
            long = np.array([not file.single_chunk for file in files])
            alone = indices_of(firsts[:-1][long], np.diff(firsts)[long])
            starts = np.concatenate([starts, alone, alone + 1])
        return np.union1d(starts[starts < self._extents], [self._extents])


def _estimated_bytes(extent: Extent) -> int:
    """The estimated bytes of records in the extent."""
    return extent.size * extent.file.expansion
