"""Gemma3: every image at one size, whose placeholders attend to each other in both directions."""

import numpy as np

from batchwell_server.core.arrays import Ints
from batchwell_server.core.images import ImagePlan
from batchwell_server.processors.family import Family, ImageBatch


class Gemma3(Family):
    image_classes = ("Gemma3ImageProcessor",)
    options = ("resample",)
    why_not_packed = (
        "in a packed row, Gemma3's sliding-window layers look for a later example's images in the first "
        "example, so its text would see ahead"
    )

    def configure(self) -> None:
        settings, images = self.processor.settings, self.processor.image_settings
        if images.get("do_pan_and_scan"):
            raise ValueError("do_pan_and_scan is not supported")
        self.marker, self.placeholder = settings["boi_token"], settings["image_token"]
        self._end = settings["eoi_token"]
        self.unit_shape = (3, images["size"]["height"], images["size"]["width"])
        self.smallest = ImagePlan(units=1, tokens=settings.get("image_seq_length", 256))

    def expand(self, image: ImagePlan) -> str:
        return f"\n\n{self.marker}{self.placeholder * image.tokens}{self._end}\n\n"

    def further_keys(self, batch: ImageBatch) -> dict[str, Ints]:
        return {"token_type_ids": batch.placeholders.astype(np.int64)}
