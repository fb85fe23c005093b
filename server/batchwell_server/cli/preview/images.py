"""Show each image of a batch as one piece in place of its tokens, with a thumbnail of what the model gets."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from batchwell.v1.run_pb2 import ImagePlace
from batchwell_server.cli.preview.pieces import Piece
from batchwell_server.cli.terminal import count
from batchwell_server.core.arrays import Array

_THUMBNAIL_SIDE = 192


@dataclass(frozen=True)
class ShownImage:
    row: int
    columns: range
    words: str
    thumbnail: str


def read_images(places: Sequence[ImagePlace], tensors: Mapping[str, Any]) -> list[ShownImage]:
    shown, first = [], 0
    for number, place in enumerate(places):
        pixels, columns = tensors["pixel_values"], range(place.start, place.end)
        units, first = pixels.data[first : first + place.units], first + place.units
        if "image_grid_thw" in tensors:
            channels = _from_patches(units, tensors["image_grid_thw"][number], len(columns))
        else:  # The image is tiled, and its last tile is the whole image.
            channels = units[-1].reshape(pixels.shape[-3:])
        words = f"[image {place.width}x{place.height}, {count(len(columns), 'token')}]"
        shown.append(ShownImage(place.row, columns, words, _thumbnail(channels)))
    return shown


def with_images(pieces: Sequence[Piece], images: Sequence[ShownImage]) -> Sequence[Piece]:
    for image in images:
        if inside := [at for at, piece in enumerate(pieces) if piece.column in image.columns]:
            ids = tuple(index for at in inside for index in pieces[at].ids)
            whole = replace(
                pieces[inside[0]], ids=ids, spelling=image.words.encode(), thumbnail=image.thumbnail
            )
            pieces = [*pieces[: inside[0]], whole, *pieces[inside[-1] + 1 :]]
    return pieces


def _from_patches(patches: Array, grid: Array, tokens: int) -> Array:
    """Reassemble an image from its patches, which come in square blocks, one block per token."""
    _, rows, columns = grid.tolist()
    block, side = math.isqrt(len(patches) // tokens), math.isqrt(patches.shape[-1])
    blocks = patches.reshape(rows // block, columns // block, block, block, 3, side, side)
    return blocks.transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, columns * side)


def _thumbnail(channels: Array) -> str:
    from PIL import Image

    image = Image.fromarray(channels.transpose(1, 2, 0))
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
