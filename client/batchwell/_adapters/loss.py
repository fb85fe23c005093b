"""Compute each batch's share of the loss of an update, which is one optimizer step.

The loss of an update is a mean over all its labels (or preference pairs), on all ranks. The mean of the
batches' own means differs from that if their counts differ, so each batch is weighted by its count.
"""

from collections.abc import Iterable

import torch

from batchwell._batch import Batch

NO_LABEL = -100


def holds_pairs(batch: Batch) -> bool:
    return "completion_mask" in batch and "label" not in batch


def real_rows(batch: Batch) -> int:
    """Count the rows that are not filler. A preference pair counts as one row."""
    return int((~batch.info.filler).sum())


def own_count(batch: Batch) -> torch.Tensor:
    """The denominator of the batch's mean loss: its labels or rows, or the sum of their loss weights."""
    if (weights := batch.info._loss_weights()) is not None:
        return weights.sum()
    return own_items(batch)


def own_items(batch: Batch) -> torch.Tensor:
    """Count the labels or rows that enter the batch's loss."""
    if "loss_mask" in batch:  # Megatron's keys.
        mask: torch.Tensor = batch["loss_mask"]
        return (mask != 0).sum()
    if "labels" in batch and not batch["labels"].is_floating_point():
        labels: torch.Tensor = batch["labels"]
        # If the model shifts the labels, the first label of each row is not part of the loss.
        return (labels[..., int(batch.info._contents.model_shifts) :] != NO_LABEL).sum()
    return torch.tensor(real_rows(batch))


def total_count(update: Iterable[Batch]) -> float:
    """Sum `own_count` over these batches and all ranks, from the server's counts. A sum of 0 becomes 1."""
    counts = (batch.info.loss_weight_sum if "labels" in batch else step_rows(batch) for batch in update)
    return sum(counts) or 1


def step_rows(batch: Batch) -> int:
    """Count the rows or pairs in the batch's step that are not filler, over all ranks."""
    step = batch.info._contents.step(batch.info._index)
    return step.real_rows or step.records


def weigh(mean: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Multiply a mean loss by its weight. A mean over no labels is NaN and becomes 0. Other NaNs stay.

    >>> weigh(torch.tensor([3.0, torch.nan, torch.nan]), torch.tensor([0.5, 0, 0.5]))
    tensor([1.5000, 0.0000,    nan])
    """
    weight = weight.to(mean.device)
    return torch.where(weight > 0, mean.float() * weight, 0)
