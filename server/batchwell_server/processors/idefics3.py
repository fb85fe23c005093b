"""Idefics3 and SmolVLM: an image becomes square tiles, row by row, and one more tile of the whole image."""

import math
from typing import Any, ClassVar

import numpy as np

from batchwell_server.core.arrays import Array
from batchwell_server.core.images import ImagePlan
from batchwell_server.processors.family import Family


class Idefics3(Family):
    image_classes = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")
    options = ("size", "max_image_size", "do_resize", "do_image_splitting", "resample")
    call_options: ClassVar[dict[str, Any]] = {"do_pad": False}
    pads_rows = True

    def configure(self) -> None:
        settings, images = self.processor.settings, self.processor.image_settings
        self.marker = self.placeholder = settings.get("image_token", "<image>")
        self._border = settings.get("fake_image_token", "<fake_token_around_image>")
        self._whole = settings.get("global_image_token", "<global-img>")
        self._side = images["max_image_size"]["longest_edge"]
        self.unit_shape = (3, self._side, self._side)
        self.smallest = ImagePlan(units=1, tokens=settings.get("image_seq_len", 169))

    def plan(self, width: int, height: int) -> ImagePlan:
        # The processor's own `get_number_of_image_patches` rounds differently from its resizing.
        if not self.processor.image_settings["do_image_splitting"]:
            return self.smallest
        width, height = self._first_size(width, height)
        along = math.ceil(max(width, height) / self._side)
        longer, aspect = along * self._side, width / height
        across = math.ceil(int(longer / aspect if width >= height else longer * aspect) / self._side)
        if not across:
            raise ValueError("it is too narrow")
        if along == 1:
            return self.smallest
        rows, columns = (across, along) if width >= height else (along, across)
        return ImagePlan(rows * columns + 1, (rows * columns + 1) * self.smallest.tokens, rows, columns)

    def resize(self, image: Any, plan: ImagePlan) -> Array:
        side, resample = self._side, self.processor.image_settings["resample"]
        rows, columns = plan.rows, plan.columns
        for size in (self._first_size(*image.size), (max(columns, 1) * side, max(rows, 1) * side)):
            image = image if image.size == size else image.resize(size, resample)
        units = np.empty((plan.units, *self.unit_shape), np.uint8)
        units[-1] = np.asarray(image.resize((side, side), resample)).transpose(2, 0, 1)
        for channel, band in enumerate(image.split() if rows else ()):
            tiles = np.asarray(band).reshape(rows, side, columns, side).swapaxes(1, 2)
            units[:-1].reshape(rows, columns, *self.unit_shape)[:, :, channel] = tiles
        return units

    def _first_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size after the first resize, before the sides are rounded up to whole tiles."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        settings = self.processor.image_settings
        if settings["do_resize"]:
            no_pixels = np.empty((0, height, width))
            height, width = get_resize_output_image_size(no_pixels, settings["size"]["longest_edge"])
        return width, height

    def expand(self, image: ImagePlan) -> str:
        tile = self.placeholder * self.smallest.tokens
        lines = [
            "".join(f"{self._border}<row_{row}_col_{column}>{tile}" for column in range(1, image.columns + 1))
            for row in range(1, image.rows + 1)
        ]
        whole = f"{self._border}{self._whole}{tile}{self._border}"
        return "\n".join([*lines, "", whole]) if lines else whole
