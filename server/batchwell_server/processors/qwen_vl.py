"""Qwen2.5-VL and Qwen3-VL: patches at about the image's own size, with positions on three axes."""

from typing import Any

import numpy as np

from batchwell_server.core.arrays import Array, Ints
from batchwell_server.core.images import ImagePlan
from batchwell_server.processors.family import Family, ImageBatch


class QwenVl(Family):
    image_classes = ("Qwen2VLImageProcessor",)
    options = ("min_pixels", "max_pixels", "size", "resample")
    # Unless rows are packed, the model computes its own positions. Passing text positions would prevent that.
    unwanted_keys = ("position_ids",)
    # The model passes these on to its vision tower, whose flash attention has its own values for them. A
    # batch of one row doesn't need them.
    unwanted_in_flat_rows = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

    def configure(self) -> None:
        images = self.processor.image_settings
        self.marker = self.placeholder = self.processor.settings.get("image_token", "<|image_pad|>")
        self._patch, self._merge = images["patch_size"], images["merge_size"]
        self.frames = images["temporal_patch_size"]
        self.unit_shape = (3 * self.frames * self._patch**2,)
        self.smallest = ImagePlan(self._merge**2, 1, self._merge, self._merge)

    def plan(self, width: int, height: int) -> ImagePlan:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size = self.processor.image_settings["size"]
        sides = smart_resize(
            height, width, self._patch * self._merge, size["shortest_edge"], size["longest_edge"]
        )
        rows, columns = (side // self._patch for side in sides)
        return ImagePlan(rows * columns, rows * columns // self._merge**2, rows, columns)

    def resize(self, image: Any, plan: ImagePlan) -> Array:
        """The patches come in square blocks, one for each placeholder."""
        patch, merge = self._patch, self._merge
        size = plan.columns * patch, plan.rows * patch
        bands = image.resize(size, self.processor.image_settings["resample"]).split()
        blocks = np.stack(bands).reshape(3, plan.rows // merge, merge, patch, -1, merge, patch)
        return blocks.transpose(1, 4, 2, 5, 0, 3, 6)

    def further_keys(self, batch: ImageBatch) -> dict[str, Ints]:
        keys = {"mm_token_type_ids": batch.placeholders.astype(np.int64)}
        if batch.positions is not None:
            keys["position_ids"] = self._four_planes(batch, batch.positions)
        if batch.images:
            keys["image_grid_thw"] = np.array([(1, image.rows, image.columns) for image in batch.images])
        return keys

    def _four_planes(self, batch: ImageBatch, plain: Ints) -> Ints:
        """`[4,B,L]`: the plain positions, which keep examples apart, and then time, row and column."""
        planes = np.repeat(plain[None], 4, axis=0)
        for row, images in enumerate(batch.rows):
            places, before = np.flatnonzero(batch.placeholders[row]), 0
            ends = np.append(np.flatnonzero(plain[row] == 0), plain.shape[1])
            for image in images:
                start, before = places[before], before + image.tokens
                stop, end = start + image.tokens, ends[ends > start][0]
                rows, columns = image.rows // self._merge, image.columns // self._merge
                first = planes[1, row, start]
                planes[1:, row, start:stop] = first + np.indices((1, rows, columns)).reshape(3, -1)
                # The text after an image goes on from the image's largest position.
                planes[1:, row, stop:end] -= image.tokens - max(rows, columns)
        return planes
