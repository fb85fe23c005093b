"""What part of an update's loss is one batch's.

The loss of an update is a mean over all its labels (or preference pairs), on all ranks. A mean of the
batches' own means is something else wherever their counts differ, so each is weighed by its count.
"""

from collections.abc import Iterable

import torch

from batchwell._batch import Batch

NO_LABEL = -100


def holds_pairs(batch: Batch) -> bool:
    return "completion_mask" in batch and "label" not in batch


def real_rows(batch: Batch) -> int:
    """A pair counts as one row."""
    return int((~batch.info.filler).sum())


def own_count(batch: Batch) -> torch.Tensor:
    """What the batch's own mean loss is taken over: its labels or rows, or the sum of their loss weights."""
    if (weights := batch.info._loss_weights()) is not None:
        return weights.sum()
    return own_items(batch)


def own_items(batch: Batch) -> torch.Tensor:
    """The labels or rows that enter the batch's loss."""
    if "loss_mask" in batch:  # Megatron's keys.
        mask: torch.Tensor = batch["loss_mask"]
        return (mask != 0).sum()
    if "labels" in batch and not batch["labels"].is_floating_point():
        labels: torch.Tensor = batch["labels"]
        # Where the model shifts them, the first of a row enters no loss.
        return (labels[..., int(batch.info._contents.model_shifts) :] != NO_LABEL).sum()
    return torch.tensor(real_rows(batch))


def total_count(update: Iterable[Batch]) -> float:
    """The sum of `own_count` over these batches and all ranks, or 1 for none. The server knows it."""
    counts = (batch.info.loss_weight_sum if "labels" in batch else step_rows(batch) for batch in update)
    return sum(counts) or 1


def step_rows(batch: Batch) -> int:
    """The real rows or pairs of its step, on all ranks."""
    step = batch.info._contents.step(batch.info._index)
    return step.real_rows or step.records


def weigh(mean: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The mean over no label is NaN, and counts as nothing. Any other NaN stays.

    >>> weigh(torch.tensor([3.0, torch.nan, torch.nan]), torch.tensor([0.5, 0, 0.5]))
    tensor([1.5000, 0.0000,    nan])
    """
    weight = weight.to(mean.device)
    return torch.where(weight > 0, mean.float() * weight, 0)
