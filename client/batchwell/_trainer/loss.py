"""The one place where a batch's loss is weighed."""

from typing import Any

from batchwell._batch import Batch
from batchwell._loss import NO_LABEL, own_count, weigh


class WeighedLoss:
    """Takes the place of the trainer's `compute_loss` for one batch, even where a subclass has its own.

    Some models divide by `num_items_in_batch`, and some (T5, BERT) accept and ignore it. Given the batch's
    own count, all of them take its mean. In training, that is multiplied by the count and by `scale`.
    """

    def __init__(self, trainer: Any, batch: Batch, scale: float | None, *, is_cut: bool) -> None:
        self._compute_mean = trainer.compute_loss
        self._device = trainer.args.device
        self._scale = scale
        self._is_cut = is_cut
        # What the mean is taken over.
        self.count = own_count(batch)

    def __call__(self, model: Any, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        if self._is_cut:  # By now, context parallelism has left only this process's pieces.
            self.count = (inputs["shift_labels"] != NO_LABEL).sum()
        keywords["num_items_in_batch"] = self.count.clamp(min=1).to(self._device)
        result = self._compute_mean(model, inputs, *positional, **keywords)
        weight = self.count.sign() if self._scale is None else self.count * self._scale
        if isinstance(result, tuple):
            return weigh(result[0], weight), result[1]
        return weigh(result, weight)
