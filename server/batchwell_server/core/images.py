"""What the stages know of images before any is decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

# The names in `Examples.values` for the examples of a spec with a processor.
# Their images, as `dump_images` gives them.
IMAGES = "images"
IMAGE_COUNT = "image_count"
# How many placeholders they have, and how many tokens they must keep for their last image to be whole.
IMAGE_TOKENS = "image_tokens"
IMAGES_END = "images_end"


class StoredImage(msgspec.Struct, frozen=True, array_like=True):
    """An image as its record brings it: the bytes of its file, or else where that file is."""

    # After its EXIF rotation.
    width: int
    height: int
    # A hash of `data`, or the path or URL as the record spells it.
    name: str
    data: bytes = b""
    # What `DataRoots.resolve` takes. It holds no secret of a root.
    location: str = ""

    @property
    def identity(self) -> tuple[str, int, int]:
        """The size is part of it, as a file may have been replaced between the reading of two records."""
        return self.location or self.name, self.width, self.height


class ImagePlan(msgspec.Struct, frozen=True, array_like=True):
    """What a processor will make of an image, which follows from its size."""

    # Its entries along the first axis of the processor's output: tiles, patches, or 1.
    units: int
    # Its placeholders.
    tokens: int
    # Of tiles or patches. Both are 0 for an image that is not divided.
    rows: int = 0
    columns: int = 0


PlannedImage = tuple[StoredImage, ImagePlan]
_decoder = msgspec.msgpack.Decoder(list[PlannedImage])


def dump_images(images: Sequence[PlannedImage]) -> bytes:
    return msgspec.msgpack.encode(images) if images else b""


def load_images(stored: bytes) -> list[PlannedImage]:
    return _decoder.decode(stored) if stored else []


class TextWithImages(str):
    """A message's content. As a string it is only the texts, so whatever reads words need not know of it."""

    parts: tuple[str | StoredImage, ...]

    @classmethod
    def of(cls, parts: Sequence[str | StoredImage]) -> Self:
        content = cls("\n".join(part for part in parts if isinstance(part, str)))
        content.parts = tuple(parts)
        return content


def images_in(messages: Sequence[Mapping[str, Any]]) -> list[StoredImage]:
    contents = (one["content"] for one in messages if isinstance(one["content"], TextWithImages))
    return [part for content in contents for part in content.parts if isinstance(part, StoredImage)]


@dataclass(frozen=True, kw_only=True)
class Processor:
    """A model's `transformers` processor, as plain values."""

    # Its class there, which is a key of `processors.FAMILIES`.
    name: str
    # The class of its image processor, and that one's settings with the spec's options.
    image_class: str
    image_settings: Mapping[str, Any] = field(repr=False)
    # The processor's own settings, and the tokenizer's special tokens.
    settings: Mapping[str, Any] = field(repr=False)
    # float32 `[3, 256]`: what each byte of each channel becomes in `pixel_values`.
    table: bytes = field(default=b"", repr=False)
    # Of all that can change a pixel, the libraries included. For cache keys.
    content_digest: str = ""
    # Of what it does, and not of the libraries. For fingerprints.
    behaviour_digest: str = ""
