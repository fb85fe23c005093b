"""Decodes an image file into bytes, from which its `pixel_values` are looked up. This runs in a worker."""

import copy
from typing import Any

import numpy as np

from batchwell_server.core.arrays import Array
from batchwell_server.core.images import ImagePlan, Processor, StoredImage
from batchwell_server.processors import family_of
from batchwell_server.processors.family import Family
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import Fault
from batchwell_server.sources.images.files import BAD_IMAGE, fetch_image, open_image
from batchwell_server.sources.limits import MAX_PROCESSED_IMAGE_BYTES
from batchwell_server.tokenizer.reference import import_transformers

_KEPT_PROCESSORS = 16
# By `Processor.content_digest`.
_image_processors: dict[str, Any] = {}


def plan_image(family: Family, width: int, height: int) -> ImagePlan:
    """Raises a ValueError for a size that can't be used."""
    import_transformers()
    plan = family.plan(width, height)
    if plan.units * family.unit_bytes > MAX_PROCESSED_IMAGE_BYTES:
        raise ValueError(
            f"it would have more than the limit of {MAX_PROCESSED_IMAGE_BYTES:,} bytes of pixels"
        )
    return plan


def decode_image(processor: Processor, image: StoredImage, plan: ImagePlan, file: File | None) -> bytes | str:
    """Return the bytes of the image's units, concatenated, or a string that says why it can't be used."""
    from PIL import ImageOps

    try:
        opened = open_image(fetch_image(file) if file else image.data)
        try:
            opened.load()
            ImageOps.exif_transpose(opened, in_place=True)
        except Exception as error:  # Each format's decoder has errors of its own.
            raise Fault(f"an image is truncated or damaged ({str(error)[:200]})", BAD_IMAGE) from None
        if opened.size != (image.width, image.height):
            return (
                f"an image is {opened.width} x {opened.height}, and was {image.width} x {image.height} when "
                "its record was read (if you replaced it, touch the data file)"
            )
    except Fault as fault:
        return fault.cause
    if (key := processor.content_digest) not in _image_processors:
        if len(_image_processors) >= _KEPT_PROCESSORS:
            _image_processors.clear()
        _image_processors[key] = open_image_processor(processor.image_class, processor.image_settings)
    family = family_of(processor)
    pixels = as_bytes(_image_processors[key], family, opened, plan)
    if len(pixels) != plan.units * family.unit_bytes:
        return f"the processor makes {len(pixels):,} values of an image, which its size did not foretell"
    return pixels


def open_image_processor(image_class: str, settings: Any) -> Any:
    """Create the image processor. It always uses the Pillow backend, which doesn't need torch."""
    import_transformers()
    import transformers

    return getattr(transformers, f"{image_class}Pil")(**copy.deepcopy(dict(settings)))


def as_bytes(image_processor: Any, family: Family, image: Any, plan: ImagePlan) -> bytes:
    from PIL import Image

    if image.mode != "RGB" or "transparency" in image.info:
        image = Image.fromarray(image_processor.convert_to_rgb(image))
    if (units := family.resize(image, plan)) is None:
        units = np.stack(process(image_processor, family, image, do_rescale=False, do_normalize=False))
    return np.ascontiguousarray(units, np.uint8).tobytes()


def process(image_processor: Any, family: Family, image: Any, **options: bool) -> list[Array]:
    """Arrays that hold the image's units in their order."""
    values = image_processor([image], do_convert_rgb=True, **family.call_options, **options)["pixel_values"]
    return [values] if isinstance(values, np.ndarray) else list(values[0] if family.pads_rows else values)
