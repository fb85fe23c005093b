"""One pass of `Trainer.evaluate` or `predict`."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin

from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell._loss import real_rows, weigh
from batchwell._progress import refuse_endless
from batchwell._trainer.filler import gather_real_rows
from batchwell._trainer.input import TrainerInput


class Evaluation(DataLoaderStateMixin):
    """The loader. It also sums the loss, since Trainer would take the mean of the batches' means."""

    def __init__(self, dataset: BatchDataset, trainer: Any) -> None:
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
        self._sums = torch.zeros(2, device=accelerator.device)  # Of the loss, and of what it is a mean over.

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        try:
            for batch, following in pairwise(chain(self.dataset, [Batch()])):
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
            self._sums += torch.stack([weigh(mean, count), count.to(mean.device)])

    def correct(self, output: Any, prefix: str) -> Any:
        """Trainer's output, with the loss and the number of rows of all ranks."""
        own = torch.cat([self._sums, self._sums.new_tensor([self._rows])])
        loss, count, rows = self._accelerator.reduce(own, "sum").tolist()
        if count:
            output.metrics[f"{prefix}_loss"] = loss / count
        return output._replace(num_samples=round(rows))
