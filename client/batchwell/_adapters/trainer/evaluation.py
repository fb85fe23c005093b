"""One pass of `Trainer.evaluate` or `predict`."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin

from batchwell._adapters.loss import real_rows, weigh
from batchwell._adapters.progress import refuse_endless
from batchwell._adapters.trainer.filler import gather_real_rows
from batchwell._adapters.trainer.input import TrainerInput
from batchwell._batch import Batch
from batchwell._dataset import BatchDataset


class Evaluation(DataLoaderStateMixin):
    """The loader for an evaluation. It also sums the loss, since Trainer would average the batch means."""

    def __init__(self, dataset: BatchDataset, trainer: Any, *, by_source: bool = False) -> None:
        """With `by_source`, a mixture's sources come one after the other, and each gets a loss of its own."""
        refuse_endless(dataset)
        self.dataset = dataset
        self.input = TrainerInput(trainer, dataset, trains=False)
        self.input.check_model()
        self._is_first_peer = self.input.parallelism.is_first_peer
        accelerator = trainer.accelerator
        self.gradient_state = accelerator.gradient_state
        self._accelerator = accelerator
        self._batch = Batch()
        self._rows = 0
        self._parts = (by_source and dataset._by_source()) or {"": dataset}
        self._part = 0
        # For each part: the sum of the loss, and the count to divide it by.
        self._sums = torch.zeros(len(self._parts), 2, device=accelerator.device)

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        batches = ((part, batch) for part, dataset in enumerate(self._parts.values()) for batch in dataset)
        try:
            for (self._part, batch), (_, following) in pairwise(chain(batches, [(0, Batch())])):
                self._batch, self.end_of_dataloader = batch, not following  # For `batch_eval_metrics`.
                self._rows += real_rows(batch) if self._is_first_peer else 0
                yield batch
        finally:
            self.end()

    def gather(self, tensors: Any) -> Any:
        # Trainer repeats a batch's loss `batch_size` times, even where it has fewer rows.
        rows = self.dataset._spec.batch_size
        return gather_real_rows(tensors, self._batch, rows, is_first_peer=self._is_first_peer)

    def add_loss(self, mean: torch.Tensor | None, count: torch.Tensor) -> None:
        if mean is not None:
            self._sums[self._part] += torch.stack([weigh(mean, count), count.to(mean.device)])

    def correct(self, output: Any, prefix: str) -> Any:
        """Return Trainer's output, with the loss and the number of rows computed over all ranks."""
        own = torch.cat([self._sums.flatten(), self._sums.new_tensor([self._rows])])
        *sums, rows = self._accelerator.reduce(own, "sum").tolist()
        losses, counts = sums[::2], sums[1::2]
        for name, loss, count in (
            *zip(self._parts, losses, counts, strict=True),
            ("", sum(losses), sum(counts)),
        ):
            if count:
                output.metrics["_".join(filter(None, (prefix, name, "loss")))] = loss / count
        return output._replace(num_samples=round(rows))
