"""Keeps filler rows out of a trainer's losses and metrics."""

from typing import Any

import torch
from accelerate.utils import gather, pad_across_processes, recursively_apply

from batchwell._adapters.loss import holds_pairs, real_rows, step_rows
from batchwell._batch import Batch

# The model finds these by the placeholders in `input_ids`, and not by rows.
_IMAGE_KEYS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


def without_filler_pairs(batch: Batch) -> Batch:
    """Remove the filler pairs, which have no labels but would still count in a mean over pairs.

    A rank that has only filler keeps one pair.
    """
    pairs, kept = len(batch.info.filler), max(real_rows(batch), 1)
    if not holds_pairs(batch) or kept == pairs:
        return batch
    shorter = batch.copy()
    for key in batch.keys() - _IMAGE_KEYS:
        shorter[key] = torch.cat([batch[key][:kept], batch[key][pairs : pairs + kept]])
    if "pixel_values" in batch and batch["attention_mask"][-1].sum() > 1:
        _hide_blank_image(shorter, batch)
    return shorter


def _hide_blank_image(shorter: Batch, batch: Batch) -> None:
    """Move the blank image of the last filler pair into the pairs that are kept.

    That filler pair holds a pad token and then a blank image, which keeps this rank's vision tower running.
    The image's placeholders become left padding of the last pair that is kept. On the right, a reward model
    would mistake them for the row's end.
    """
    columns, count = batch["attention_mask"][-1].nonzero()[:, 0], len(shorter["input_ids"])
    shorter["completion_mask"][:, 0] = 0  # It would be predicted from a pad.
    for key in (key for key in batch.keys() - _IMAGE_KEYS if batch[key].ndim == 2):
        blank = batch[key][-1, columns] * (key != "attention_mask")
        padding = blank[0].repeat(count, len(blank))
        padding[[count // 2 - 1, -1]] = blank
        shorter[key] = torch.cat([padding, shorter[key]], dim=1)


def gather_real_rows(tensors: Any, batch: Batch, full_rows: int = -1, *, is_first_peer: bool = True) -> Any:
    """Like accelerate's `gather`, but drop filler rows from per-row values. Ranks may differ in rows.

    If several processes share a batch, only the first contributes its rows.
    """
    real = real_rows(batch)
    kept = {full_rows: real, len(batch.info.filler): real}  # By a tensor's length.
    if holds_pairs(batch):
        kept |= {max(real, 1): real, 2 * max(real, 1): 2 * real}
    if not is_first_peer:
        kept = dict.fromkeys(kept, 0)

    processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    has_idle_ranks = "completion_mask" in batch and step_rows(batch) < processes

    def gather_one(tensor: torch.Tensor) -> Any:
        if not tensor.ndim:
            # TRL averages these over the ranks, and KTO's loss has such a mean: its KL term.
            values = gather(tensor)
            return (
                values[gather(torch.tensor([real], device=tensor.device)) > 0] if has_idle_ranks else values
            )
        lengths = gather(torch.tensor([kept.get(len(tensor), len(tensor))], device=tensor.device)).tolist()
        parts = gather(pad_across_processes(tensor)).chunk(len(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    return recursively_apply(gather_one, tensors)
