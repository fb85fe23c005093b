"""What a family of vision-language models is: how an image becomes tokens, and a batch's further keys."""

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
    """Making one is quick. Only `plan` and `resize` may import `transformers`, as they run in a worker."""

    # The image processors that it goes with, and the options that a spec may give them.
    image_classes: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]]
    # What the image processor is called with, to give one image's units and no padding.
    call_options: ClassVar[dict[str, Any]] = {}
    # Whether `pixel_values` has an axis for the rows, which are filled up with units of zeros. Then there is
    # also a `pixel_attention_mask`.
    pads_rows: ClassVar[bool] = False
    # Keys of a text batch that its models must not get.
    unwanted_keys: ClassVar[tuple[str, ...]] = ()
    unwanted_in_flat_rows: ClassVar[tuple[str, ...]] = ()
    # Why its examples can't share a row ("" if they can).
    why_not_packed: ClassVar[str] = ""

    # The token that the chat template prints for an image, and the one that stands for the image's features.
    marker: str
    placeholder: str
    # Of one unit. Its three channels lie one after the other.
    unit_shape: tuple[int, ...]
    # How often each channel stands in a unit. Its bytes are kept and sent once.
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
        """Set the attributes above, or raise a ValueError that says which setting won't do."""

    def plan(self, width: int, height: int) -> ImagePlan:
        """Raises a ValueError for a size that the processor refuses."""
        return self.smallest

    def resize(self, image: Any, plan: ImagePlan) -> Array | None:
        """From Pillow's RGB image to its units as uint8. None leaves it to the image processor.

        That one copies an image between Pillow and numpy at each step, which is slow.
        """
        return None

    def expand(self, image: ImagePlan) -> str:
        """The text that takes the place of the image's marker."""
        return self.placeholder * image.tokens

    def further_keys(self, batch: ImageBatch) -> dict[str, Ints]:
        """The int64 tensors that the model needs beside the text's and the pixels."""
        return {}
