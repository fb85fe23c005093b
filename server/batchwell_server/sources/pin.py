"""A pin lists the files that a job started with, in about a dozen bytes each. It is saved in checkpoints."""

import base64
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Self

import msgspec
from msgspec.structs import replace

from batchwell.errors import SpecError
from batchwell_server.core.digests import digest
from batchwell_server.sources.checksums import (
    MAX_CHECKSUM_BYTES,
    MIN_CHECKSUM_BYTES,
    checksum_bytes_for,
    checksums_of,
    time_hash,
)
from batchwell_server.sources.extents import File, Listing

# In total over all sources. A larger job has no pin, since every state and every request would carry it.
_MAX_FILES = 50_000
_MAX_TEXT_BYTES = 800_000

_MAX_UNPACKED_BYTES = 64 << 20
_MAX_LONG_EXTENTS = 1 << 22

_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 43)]
_Positive = Annotated[int, msgspec.Meta(ge=1, lt=1 << 43)]
# A name, and how many earlier files have the same name under other data roots.
FileKey = tuple[str, int]


class Outline(msgspec.Struct, frozen=True, array_like=True):
    """The names, sizes and divisions of a listing's files, which is all that an order depends on."""

    names: tuple[str, ...]
    sizes: tuple[_Size, ...]
    # `File.extent_bytes`, or 0 for the whole file, `File.single_chunk` and `File.expansion`.
    divisions: tuple[tuple[_Size, bool, Annotated[int, msgspec.Meta(ge=1, le=16)]], ...]

    @classmethod
    def of(cls, files: Sequence[File]) -> Self:
        divisions = (
            (file.extent_bytes * (file.extent_bytes != max(file.size, 1)), file.single_chunk, file.expansion)
            for file in files
        )
        return cls(tuple(file.name for file in files), tuple(file.size for file in files), tuple(divisions))

    def listing(self, chunk_bytes: int) -> Listing:
        """A listing without URLs. It is enough for an order, but its files can't be opened."""
        files = (
            File.undivided(name, "", size, "") for name, size in zip(self.names, self.sizes, strict=True)
        )
        return Listing(tuple(self.divide(file, number) for number, file in enumerate(files)), chunk_bytes)

    def divide(self, file: File, number: int) -> File:
        """Divide the file the same way as the file with this number."""
        extent_bytes, single_chunk, expansion = self.divisions[number]
        extent_bytes = extent_bytes or max(file.size, 1)
        return replace(file, extent_bytes=extent_bytes, single_chunk=single_chunk, expansion=expansion)

    def long_extents(self) -> int:
        pairs = zip(self.sizes, self.divisions, strict=True)
        return sum(-(-size // step) if step else 1 for size, (step, is_short, _) in pairs if not is_short)


class EarlierPass(msgspec.Struct, frozen=True, array_like=True):
    """A pass over the source that began before its files changed."""

    # As `WindowId.epoch`.
    number: int
    outline: Outline
    # Under "global": an `ExtentSize` for each long extent.
    known: tuple[tuple[_Positive, _Size, _Size], ...] | None


class Pin(msgspec.Struct, frozen=True, array_like=True):
    outline: Outline
    # See `checksums.py`.
    checksum_bytes: Annotated[int, msgspec.Meta(ge=MIN_CHECKSUM_BYTES, le=MAX_CHECKSUM_BYTES)]
    # For each file: its checksum, and its `time_hash`.
    marks: tuple[int, ...]
    times: tuple[int, ...]
    earlier: EarlierPass | None = None

    @classmethod
    def of(cls, files: Sequence[File], checksum_bytes: int) -> Self:
        checksums = tuple(checksums_of(files, checksum_bytes))
        return cls(
            Outline.of(files),
            checksum_bytes,
            checksums,
            tuple(time_hash(file, checksum_bytes) for file in files),
        )

    @property
    def content_key(self) -> str:
        """A digest of the content. Copying the files or changing their permissions doesn't change it."""
        return digest(self.outline.names, self.outline.sizes, self.marks)

    def dump(self) -> str:
        return base64.b64encode(zlib.compress(msgspec.msgpack.encode(self))).decode()


_decoder = msgspec.msgpack.Decoder(Pin)


def pin_files(listings: Sequence[Listing]) -> list[Pin]:
    """One for each source of a job, or none if they would be too long."""
    if (files := sum(len(listing.files) for listing in listings)) > _MAX_FILES:
        return []
    pins = [Pin.of(listing.files, checksum_bytes_for(files)) for listing in listings]
    return pins if sum(len(pin.dump()) for pin in pins) <= _MAX_TEXT_BYTES else []


def load_pin(text: str) -> Pin:
    try:
        packed = base64.b64decode(text, validate=True)
        unpacker = zlib.decompressobj()
        pin = _decoder.decode(unpacker.decompress(packed, _MAX_UNPACKED_BYTES))
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise _damaged() from error
    earlier = pin.earlier
    is_whole = unpacker.eof and len(pin.marks) == len(pin.times) == len(pin.outline.names)
    if not (is_whole and _is_valid(pin.outline) and (not earlier or _is_valid(earlier.outline))):
        raise _damaged()
    if earlier and earlier.known is not None and len(earlier.known) != earlier.outline.long_extents():
        raise _damaged()
    return pin


def numbers_by_key(names: Iterable[str]) -> dict[FileKey, int]:
    """
    >>> numbers_by_key(["a", "a", "b"])
    {('a', 0): 0, ('a', 1): 1, ('b', 0): 2}
    """
    seen: Counter[str] = Counter()
    numbers = {}
    for number, name in enumerate(names):
        numbers[name, seen[name]] = number
        seen[name] += 1
    return numbers


def _is_valid(outline: Outline) -> bool:
    lengths_match = 0 < len(outline.names) == len(outline.sizes) == len(outline.divisions) <= _MAX_FILES
    return lengths_match and outline.long_extents() <= _MAX_LONG_EXTENTS


def _damaged() -> SpecError:
    return SpecError("The state's list of files is damaged. Load a state exactly as state_dict() gave it.")
