"""A source with `epochs`: each epoch of its mixture is several passes, and the last may be a sample."""

import math
from collections.abc import Sequence

from batchwell_server.orders.order import Order, Pick, Reached, WindowId

# `WindowId.epoch` counts passes, and each epoch of the mixture reserves this many pass numbers. So changing
# `epochs` doesn't renumber the pass that is under way.
PASSES_PER_EPOCH = 1024


class Passes(Order):
    def __init__(self, order: Order, epochs: float) -> None:
        super().__init__(order.listing, 0, order.window_bytes)
        self._order = order
        self._epochs = epochs

    def epoch_of(self, at: WindowId) -> int:
        return at.epoch // PASSES_PER_EPOCH

    def sample(self, at: WindowId) -> float:
        return sample_of(at.epoch, self._epochs)

    def time(self, at: WindowId, reached: float) -> float:
        return epoch_time(at.epoch, reached, self._epochs)

    def key(self, at: WindowId) -> int:
        return self._order.key(at)

    def has(self, at: WindowId) -> bool:
        return self._order.has(at)

    def picks(self, at: WindowId) -> list[Pick]:
        return self._order.picks(at)

    def after(self, at: WindowId, reached: Sequence[Reached]) -> WindowId:
        return self._within_epochs(self._order.after(at, reached))

    def predict(self, at: WindowId) -> WindowId | None:
        following = self._order.predict(at)
        return following and self._within_epochs(following)

    def progress(self, at: WindowId) -> float:
        return self._order.progress(at)

    def share_of_rest(self, at: WindowId, following: WindowId) -> float:
        return self._order.share_of_rest(at, following)

    def _within_epochs(self, at: WindowId) -> WindowId:
        return at if self.sample(at) else WindowId((self.epoch_of(at) + 1) * PASSES_PER_EPOCH)


def sample_of(number: int, epochs: float | None) -> float:
    """The share of the records that this pass gives."""
    return 1 if epochs is None else min(max(epochs - number % PASSES_PER_EPOCH, 0), 1)


def epoch_time(number: int, reached: float, epochs: float) -> float:
    """The mixture's epoch, plus the share of the source's data for that epoch that has been delivered.

    >>> epoch_time(PASSES_PER_EPOCH + 2, reached=0.5, epochs=2.5)
    1.9
    """
    epoch, passes = divmod(number, PASSES_PER_EPOCH)
    share = (passes + sample_of(number, epochs) * reached) / epochs
    return min(epoch + share, math.nextafter(epoch + 1, 0))
