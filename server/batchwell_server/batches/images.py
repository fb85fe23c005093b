"""Adds the image tensors to a batch. If the spec has a processor, each packet has only one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from batchwell._expand.encodings import expand_packet
from batchwell.v1.run_pb2 import Floats, ImagePlace, Pixels, Run, Step, Tensor
from batchwell_server.core.arrays import Ints, weave
from batchwell_server.core.images import IMAGES, ImagePlan, load_images
from batchwell_server.core.tokens import Tokens, concatenate
from batchwell_server.layouts.layout import Rows
from batchwell_server.processors.family import Family, ImageBatch
from batchwell_server.tasks.images import ImageExamples
from batchwell_server.tensors.encodings import integers, ramps, tensor

# The value of every byte in a blank image. Black could become all zeros, which some models take for padding.
_GREY = b"\x80"


@dataclass(frozen=True)
class Decoded:
    """The images of a rank's rows."""

    # The pixels by `StoredImage.identity`. An image that can't be decoded is left out.
    pixels: Mapping[tuple[str, int, int], bytes | memoryview] = field(default_factory=dict)
    # A readable name for each record that has an image that can't be decoded.
    failed: Sequence[str] = ()


class BatchImages:
    """Adds the images to one batch. Call `mend` first, and then `add_tensors`."""

    def __init__(self, examples: ImageExamples, decoded: Decoded) -> None:
        self._family: Family = examples.family
        self._placeholder_id = examples.placeholder_id
        self._decoded = decoded
        # For each row of the batch: its images, each with its width and height and its pixels.
        self._rows: list[list[tuple[ImagePlan, tuple[int, int], bytes | memoryview]]] = []

    def mend(self, rows: Rows, step: Step) -> Rows:
        """Remove the labels of each example with an undecodable image, and use a blank image in its place.

        If the step has images but this rank's batch has none, also add a blank image to the last filler row.
        """
        examples, pixels = rows.examples, self._decoded.pixels
        self._rows = [[] for _ in rows.sizes]
        sound = np.ones(len(examples), bool)
        for at, row in enumerate(np.repeat(np.arange(len(rows.sizes)), rows.sizes).tolist()):
            for image, plan in load_images(examples.values[IMAGES][at]):
                found = pixels.get(image.identity)
                sound[at] &= found is not None
                self._rows[row].append((plan, (image.width, image.height), found or self._blank(plan)))
        parts = examples.parts
        if failed := self._decoded.failed:
            step.counters["noted.undecodable_image"] = len(failed)
            step.firsts["noted.undecodable_image"] = failed[0]
            parts = tuple(
                part.with_columns(trained=part.flat("trained") & sound.repeat(part.lengths)) for part in parts
            )
        if step.image_tokens and not any(self._rows):
            assert step.filler_rows
            self._rows[-1].append((self._family.smallest, (0, 0), self._blank(self._family.smallest)))
            parts = tuple(map(self._with_blank_last, parts))
        self._rows *= len(parts)  # The rejected rows of a batch of pairs follow the chosen ones.
        return Rows(replace(examples, parts=parts), rows.sizes)

    def add_tensors(self, tensors: dict[str, Tensor], packet: Run, *, packed: bool, flat: bool) -> None:
        family = self._family
        if flat:
            self._rows = [[image for row in self._rows for image in row]]
        batch = ImageBatch(
            placeholders=_dense(tensors["input_ids"]) == self._placeholder_id,
            positions=_dense(tensors["position_ids"]) if packed else None,
            rows=[[plan for plan, _, _ in row] for row in self._rows],
        )
        counted = [sum(plan.tokens for plan in row) for row in batch.rows]
        assert batch.placeholders.sum(axis=1).tolist() == counted
        for key in (*family.unwanted_keys, *family.unwanted_in_flat_rows * flat):
            tensors.pop(key, None)
        for key, values in family.further_keys(batch).items():
            tensors[key] = _tensor("int64", values.shape, integers=integers(values.ravel()))
        if batch.images:
            self._add_pixels(tensors, batch)
            self._add_places(packet, batch)

    @property
    def pixels(self) -> list[bytes | memoryview]:
        """The pixels of each image in the batch."""
        return [pixels for row in self._rows for _, _, pixels in row]

    def _add_pixels(self, tensors: dict[str, Tensor], batch: ImageBatch) -> None:
        family = self._family
        units = np.array([sum(plan.units for plan in row) for row in batch.rows])
        leading, stretches = [int(units.sum())], np.array([units.sum(), 0])
        if family.pads_rows:
            leading, stretches = [len(units), int(units.max())], weave(units, units.max() - units)
            real = np.arange(len(stretches)) % 2 == 0
            mask = ramps(stretches * (family.unit_bytes // 3), real * 1, np.zeros_like(stretches))
            tensors["pixel_attention_mask"] = _tensor("int64", [*leading, *family.unit_shape[1:]], ramps=mask)
        pixels = Pixels(
            table=Floats(data=family.processor.table),
            unit_size=family.unit_bytes,
            units=integers(stretches),
            frames=family.frames,
        )
        tensors["pixel_values"] = _tensor("float32", [*leading, *family.unit_shape], pixels=pixels)

    def _add_places(self, packet: Run, batch: ImageBatch) -> None:
        for row, images in enumerate(self._rows):
            places, before = np.flatnonzero(batch.placeholders[row]).tolist(), 0
            for plan, (width, height), _ in images:
                start, end = places[before], places[before + plan.tokens - 1] + 1
                packet.images.append(
                    ImagePlace(row=row, start=start, end=end, width=width, height=height, units=plan.units)
                )
                before += plan.tokens

    def _blank(self, plan: ImagePlan) -> bytes:
        return _GREY * (plan.units * self._family.unit_bytes)

    def _with_blank_last(self, tokens: Tokens) -> Tokens:
        """Append the placeholders of a blank image to the last example, which is one filler token."""
        last = tokens.take(np.array([-1] * (1 + self._family.smallest.tokens))).compact()
        ids = np.where(np.arange(len(last)) > 0, self._placeholder_id, last.flat("ids"))
        blank = Tokens.of(np.array([len(ids)]), **{**last.columns, "ids": ids.astype(np.uint32)})
        return concatenate([tokens.take(np.arange(len(tokens) - 1)), blank])


def _dense(one: Tensor) -> Ints:
    packet = Run(steps=[Step()], tensors=[one])
    values: Ints = next(expand_packet(packet)[one.name])
    return values


def _tensor(dtype: str, shape: Sequence[int], **encoding: object) -> Tensor:
    return tensor(dtype, *(np.array([size]) for size in shape), **encoding)
