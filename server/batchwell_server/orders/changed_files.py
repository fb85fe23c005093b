"""The order of a source whose files changed in the middle of a pass.

That pass keeps its original windows, so unchanged files give exactly what they would have given. A removed
file's picks give nothing, and a changed file is read in the picks of its old version. Later passes use the
present files.
"""

from collections.abc import Sequence
from itertools import islice

from batchwell_server.orders.order import Order, Pick, Reached, WindowId
from batchwell_server.sources.extents import Extent, File
from batchwell_server.sources.pin import EarlierPass, numbers_by_key

# A file that has grown gives several extents or chunks per old pick. This limits a window's memory.
_MAX_PER_PICK = 32


class ChangedFiles(Order):
    def __init__(self, present: Order, earlier: Order, begun: EarlierPass) -> None:
        super().__init__(present.listing, 0, present.window_bytes)
        self._present, self._earlier, self._number = present, earlier, begun.number
        files, outline = present.listing.files, begun.outline
        now = numbers_by_key(file.name for file in files)
        # By a file's earlier index: its present index, and the file to read.
        self._files: dict[int, tuple[int, File]] = {}
        for key, number in numbers_by_key(outline.names).items():
            if key in now:
                file = files[now[key]]
                is_as_long = file.size == outline.sizes[number]
                self._files[number] = now[key], outline.divide(file, number) if is_as_long else file
        self._room = sum(outline.sizes) + self.window_bytes
        long = earlier.listing.long_extents if begun.known else []
        self._last_chunks = {
            (index, extent.start): chunks - 1
            for (index, extent), (chunks, _, _) in zip(long, begun.known or (), strict=True)
        }

    def key(self, at: WindowId) -> int:
        return self._of(at).key(at)

    def has(self, at: WindowId) -> bool:
        return self._of(at).has(at)

    def picks(self, at: WindowId) -> list[Pick]:
        picks = self._of(at).picks(at)
        return (
            [one for pick in picks for one in self._present_picks(pick)]
            if at.epoch == self._number
            else picks
        )

    def after(self, at: WindowId, reached: Sequence[Reached]) -> WindowId:
        if at.epoch == self._number:
            each = iter(reached)
            reached = [
                _join(list(islice(each, len(self._present_picks(pick))))) for pick in self._earlier.picks(at)
            ]
        return self._of(at).after(at, reached)

    def predict(self, at: WindowId) -> WindowId | None:
        return self._of(at).predict(at)

    def progress(self, at: WindowId) -> float:
        return self._of(at).progress(at)

    def share_of_rest(self, at: WindowId, following: WindowId) -> float:
        return self._of(at).share_of_rest(at, following)

    def _of(self, at: WindowId) -> Order:
        return self._earlier if at.epoch == self._number else self._present

    def _present_picks(self, old_pick: Pick) -> list[Pick]:
        """The picks that replace one of the earlier order. No present chunk is read for two of those."""
        if old_pick.file_index not in self._files:
            return []
        (index, file), old, chunks = self._files[old_pick.file_index], old_pick.extent.file, old_pick.chunks
        if file.single_chunk:
            chunks = range(chunks.start == 0)
        elif (
            old.single_chunk or self._last_chunks.get((old_pick.file_index, old_pick.extent.start)) in chunks
        ):
            chunks = range(chunks.start, chunks.stop + _MAX_PER_PICK)
        starts = range(0, max(file.size, 1), file.extent_bytes)
        most = min(1 + self._room // max(old.size, 1), _MAX_PER_PICK) if chunks else 0
        return [
            Pick(
                index,
                Extent(file, start, min(start + file.extent_bytes, file.size)),
                chunks,
                old_pick.only_measured,
            )
            for start in starts[old_pick.extent.start // old.extent_bytes :: old.extents][:most]
        ]


def _join(reached: Sequence[Reached]) -> Reached:
    progress = min((one.progress for one in reached if not one.ended), default=1)
    return Reached(progress, all(one.ended for one in reached), sum(one.size for one in reached))
