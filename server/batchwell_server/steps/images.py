"""Images in a step: equal work for the ranks' vision towers, and none that stays idle while others run."""

import numpy as np

from batchwell_server.core.arrays import Array, Ints

# A placeholder costs a pass through the vision tower. It counts as so many tokens that attend to a full row.
_TOKENS_PER_PLACEHOLDER = 4


def work_with_images(totals: Array, max_length: int) -> Ints:
    """Any row with an image is dearer than any without, so each rank gets one before any gets two."""
    images = totals["image_tokens"]
    work: Ints = totals["attention"] + (images > 0) * 2 * max_length**2
    work += images * _TOKENS_PER_PLACEHOLDER * max_length
    return work


def needs_further_row(totals: Array, dealt: Ints) -> bool:
    """Whether in this one step a rank has no image while another has, and no filler row for a blank one.

    Under FSDP, the other ranks would wait for ever for its vision tower. Filler is negative in `dealt`.
    """
    has_image = ((dealt >= 0) & (totals["image_tokens"][dealt] > 0)).any(axis=1)
    return bool(has_image.any() and np.any(~has_image & (dealt[:, -1] >= 0)))
