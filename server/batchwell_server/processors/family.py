"""The interface of a family of vision-language models: how an image becomes tokens, and a batch's extra keys.

A unit is one entry along the first axis of an image's pixel values: a tile, a patch or the whole image.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from batchwell_server.core.arrays import Array, Bools, Ints
from batchwell_server.core.images import ImagePlan, Processor


@dataclass(frozen=True, kw_only=True)
class ImageBatch:
    # `[B,L]`: where `input_ids` has a placeholder.
    placeholders: Bools
    # `[B,L]` for packed rows, else None.
    positions: Ints | None
    # The images of each row, from left to right.
    rows: Sequence[Sequence[ImagePlan]]

    @property
    def images(self) -> list[ImagePlan]:
        return [image for row in self.rows for image in row]


class Family(ABC):
    """Constructing one is quick. Only `plan` and `resize` may import `transformers`, as workers run them."""

    # The image processor classes that this family supports, and the options that a spec may pass to them.
    image_classes: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]]
    # The keywords that make the image processor return one image's units without padding.
    call_options: ClassVar[dict[str, Any]] = {}
    # Whether `pixel_values` has an axis for the batch's rows, each padded with units of zeros. If so, the
    # batch also has a `pixel_attention_mask`.
    pads_rows: ClassVar[bool] = False
    # The keys of a text batch that must not be passed to these models.
    unwanted_keys: ClassVar[tuple[str, ...]] = ()
    unwanted_in_flat_rows: ClassVar[tuple[str, ...]] = ()
    # Why its examples can't share a row ("" if they can).
    why_not_packed: ClassVar[str] = ""

    # The token that the chat template prints for an image, and the one that stands for the image's features.
    marker: str
    placeholder: str
    # The shape of one unit. Its three colour channels are stored one after the other.
    unit_shape: tuple[int, ...]
    # How many times each channel is repeated in a unit. Its bytes are cached and sent only once.
    frames = 1
    # The smallest image that the model takes.
    smallest: ImagePlan

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.configure()

    @property
    def unit_bytes(self) -> int:
        return math.prod(self.unit_shape) // self.frames

    @abstractmethod
    def configure(self) -> None:
        """Set the attributes above, or raise a ValueError that names the unsupported setting."""

    def plan(self, width: int, height: int) -> ImagePlan:
        """Raises a ValueError for a size that the processor refuses."""
        return self.smallest

    def resize(self, image: Any, plan: ImagePlan) -> Array | None:
        """Convert a Pillow RGB image to its units as uint8, or return None to leave that to the processor.

        The image processor is slow, because it copies the image between Pillow and numpy at each step.
        """
        return None

    def expand(self, image: ImagePlan) -> str:
        """The text that takes the place of the image's marker."""
        return self.placeholder * image.tokens

    def further_keys(self, batch: ImageBatch) -> dict[str, Ints]:
        """Return the int64 tensors that the model needs in addition to the text tensors and the pixels."""
        return {}
