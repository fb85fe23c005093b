"""The one place where a batch's loss is weighed."""

from typing import Any

from batchwell._adapters.loss import NO_LABEL, own_count, own_items, weigh
from batchwell._adapters.weighted_loss import LossWeigher
from batchwell._batch import Batch
from batchwell.errors import SpecError


class WeighedLoss:
    """Replaces the trainer's `compute_loss` for one batch, even if a subclass defines its own.

    Some models divide by `num_items_in_batch`, and some (T5, BERT) accept and ignore it. Passing the batch's
    own count makes all of them return the batch's mean. In training, that mean is multiplied by the count and
    by `scale`. With loss weights, the mean is weighted and the count is the sum of the weights.
    """

    def __init__(
        self, trainer: Any, batch: Batch, scale: float | None, weigher: LossWeigher, *, is_cut: bool
    ) -> None:
        if batch.info._loss_weights() is not None:
            _refuse_lost_weights(trainer, is_cut)
        self._batch, self._weigher = batch, weigher
        self._compute_mean = trainer.compute_loss
        self._device = trainer.args.device
        self._scale = scale
        self._is_cut = is_cut
        # The denominator of the mean, and the number of labels or rows. They differ only with loss weights.
        self.count, self._items = own_count(batch), own_items(batch)

    def __call__(self, model: Any, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        if self._is_cut:  # By now, context parallelism has left only this process's pieces.
            self.count = self._items = (inputs["shift_labels"] != NO_LABEL).sum()
        keywords["num_items_in_batch"] = self._items.clamp(min=1).to(self._device)
        self._weigher.start(model, self._batch)
        try:
            result = self._compute_mean(model, inputs, *positional, **keywords)
            self._weigher.check(result[0] if isinstance(result, tuple) else result)
        finally:
            self._weigher.stop()
        weight = self.count.sign() if self._scale is None else self.count * self._scale
        if isinstance(result, tuple):
            return weigh(result[0], weight), result[1]
        return weigh(result, weight)


def _refuse_lost_weights(trainer: Any, is_cut: bool) -> None:
    obstacles = {
        "context parallelism": is_cut,
        "label_smoothing_factor": trainer.args.label_smoothing_factor,
        "compute_loss_func": trainer.compute_loss_func,
        'loss_type="dft"': getattr(trainer.args, "loss_type", None) == "dft",
    }
    for name in filter(obstacles.get, obstacles):
        raise SpecError(
            f"The batch has loss weights, which can't be applied together with {name}. Leave out one of "
            'the two: the weights come from loss_weight, or from messages (ignore=["messages.weight"]).'
        )
