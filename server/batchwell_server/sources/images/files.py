"""From what a record says of an image to its file and its size. Nothing here decodes pixels."""

import binascii
import io
import os
import posixpath
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import xxhash

from batchwell.errors import AccessError, DataError, SpecError
from batchwell_server.core.images import StoredImage
from batchwell_server.sources import urls
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import Fault, kind_of
from batchwell_server.sources.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from batchwell_server.sources.places import fetch, place_of
from batchwell_server.sources.roots import DataRoots

BAD_IMAGE = "bad_image"
# Pillow reads many more, some of them by starting another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# So many first bytes are tried in turn for a file's size and EXIF. A camera's EXIF needs the second.
_HEAD_BYTES = (8 << 10, 128 << 10)
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


class _NotFound(Fault):
    pass


@dataclass(frozen=True)
class ImageRoots:
    """The server's data roots, in a form that can be part of a cache key."""

    roots: tuple[str, ...]
    unrestricted: bool


@lru_cache(maxsize=4)
def _open_roots(roots: ImageRoots) -> DataRoots:
    return DataRoots(roots.roots, roots.unrestricted)


class ImageFinder:
    """For the records of one data file."""

    def __init__(self, file: File, roots: ImageRoots) -> None:
        self._file, self._roots = file, roots

    def read(self, given: Any) -> StoredImage:
        """Raises a Fault for one that can't be used."""
        if isinstance(given, dict):  # The Image struct of `datasets`, or OpenAI's `image_url`.
            given = given.get("bytes") or given.get("path") or given.get("url")
        if isinstance(given, str) and given.startswith("data:"):
            try:
                given = binascii.a2b_base64(given.partition(",")[2])
            except ValueError:
                raise Fault("an image's data URL is not valid base64", BAD_IMAGE) from None
        if isinstance(given, bytes):
            _check_bytes(len(given), "an image")
            return StoredImage(*_measure(given, "an image"), xxhash.xxh3_128_hexdigest(given), data=given)
        if not (isinstance(given, str) and given):
            what = "empty" if given in ("", None) else kind_of(given)
            raise Fault(f"an image is {what}, not a path, a URL or bytes", BAD_IMAGE)
        location, file = self._find(given)
        words = _words_for(given)
        for length in (one for one in _HEAD_BYTES if one < file.size):
            head = fetch_image(file, length)
            with suppress(Fault):
                return StoredImage(*_measure(head, words, is_whole=False), given, location=location)
        return StoredImage(*_measure(fetch_image(file), words), given, location=location)

    def _find(self, name: str) -> tuple[str, File]:
        if urls.scheme_of(name) or os.path.isabs(name):
            return name, find_image(name, self._roots)
        in_url = quote(name) if urls.is_web(self._file.url) else name
        beside = posixpath.join(self._folder(), in_url)
        if urls.scheme_of(beside):
            scheme, _, rest = beside.partition("://")
            beside = f"{scheme}://{posixpath.normpath(rest)}"
        try:
            return beside, find_image(beside, self._roots, name)
        except _NotFound:
            return name, find_image(name, self._roots)

    def _folder(self) -> str:
        """Where the data file is a link, as in the hub's cache, it is the link's folder."""
        file = self._file
        if urls.scheme_of(file.url):
            return posixpath.dirname(urls.public(file.url))
        named = (os.path.join(root, file.name) for root in self._roots.roots if not urls.scheme_of(root))
        return os.path.dirname(next((path for path in named if os.path.realpath(path) == file.url), file.url))


def find_image(location: str, roots: ImageRoots, name: str = "") -> File:
    """The file as it is now. It must lie under the roots."""
    opened, words = _open_roots(roots), _words_for(name or location)
    try:
        url = opened.resolve(location)
        file = place_of(url).find_file(url, opened)
    except (AccessError, DataError, SpecError) as error:
        raise Fault(f"{words} can't be read: {str(error).rstrip('.')}", BAD_IMAGE) from None
    if file is None:
        is_relative = not (urls.scheme_of(location) or os.path.isabs(location))
        where = " beside the data file or at the data root" * is_relative
        raise _NotFound(f"{words} is not found{where}", BAD_IMAGE)
    _check_bytes(file.size, words)
    return file


def fetch_image(file: File, most_bytes: int = MAX_IMAGE_BYTES) -> bytes:
    try:
        return fetch(file, 0, most_bytes)
    except DataError as error:
        raise Fault(f"an image can't be read: {str(error).rstrip('.')}", BAD_IMAGE) from None


def open_image(data: bytes, words: str = "an image") -> Any:
    """Pillow's image, of which only the header has been read."""
    from PIL import Image

    too_large = f"more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise Fault(f"{words} has {too_large}", BAD_IMAGE) from None
    except Exception:  # Each format's parser has errors of its own.
        raise Fault(f"{words} is damaged, or none of {', '.join(_FORMATS)}", BAD_IMAGE) from None
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise Fault(f"{words} is {image.width:,} x {image.height:,}, {too_large}", BAD_IMAGE)
    return image


def _measure(data: bytes, words: str, *, is_whole: bool = True) -> tuple[int, int]:
    from PIL import Image

    image = open_image(data, words)
    if image.format == "TIFF":
        if not is_whole:
            raise Fault(f"{words} may have further tags", BAD_IMAGE)
        return image.width, image.height  # Pillow gives its size as it is after the rotation.
    try:
        # The method of a PNG image would decode it, in case that EXIF follows the pixels.
        is_turned = Image.Image.getexif(image).get(_ORIENTATION) in _QUARTER_TURNS
    except Exception:
        raise Fault(f"{words} has damaged EXIF data", BAD_IMAGE) from None
    return (image.height, image.width) if is_turned else (image.width, image.height)


def _check_bytes(size: int, words: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise Fault(f"{words} has {size:,} bytes, and the limit is {MAX_IMAGE_BYTES >> 20} MiB", BAD_IMAGE)


def _words_for(name: str) -> str:
    return f'the image "{name.partition("?")[0][:200]}"'
