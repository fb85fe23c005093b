"""A source's files, and their division into extents that open independently."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from batchwell_server.core.arrays import Ints, indices_of
from batchwell_server.core.counts import split_origin
from batchwell_server.core.spec import SOLE_SOURCE

CHUNK_BYTES = 256 << 10


@dataclass(frozen=True)
class ChunkSizes:
    """How many bytes of records the chunks of an extent hold. Each runs on to the end of its last record.

    The first `usual` bytes can be divided into smaller chunks, so that reading a little of many files is
    quick.

    >>> sizes = ChunkSizes(128, first_parts=4)
    >>> [sizes.of(index) for index in range(6)]
    [32, 32, 32, 32, 128, 128]
    """

    usual: int
    first_parts: int = 1

    def of(self, index: int) -> int:
        return self.usual // self.first_parts if index < self.first_parts else self.usual


class File(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, gc=False, array_like=True):
    """A Struct, since a source may have a million files, and a dataclass is much slower to make and hash."""

    # Relative to its data root. The order and the fingerprint depend only on this and `size`.
    name: str
    # The path or URL to open. It may differ between replicas, and never reaches a client.
    url: str
    size: int
    # Changes whenever the content may have: its times, or an ETag. It is the same on every machine.
    version: str
    # The stored bytes per extent. For a file that can't be divided, it is at least `size`.
    extent_bytes: int
    # Whether each of its extents is certain to be exactly one chunk.
    single_chunk: bool
    # The bytes of records per stored byte, as guessed from the file's name and size.
    expansion: int = 1
    # The URLs under which an HTTP redirect must stay. None allows any.
    redirects: tuple[str, ...] | None = ()
    # For a local file, to detect that a link has replaced it. It differs between mounts, so no key holds it.
    inode: int = 0
    # For Megatron's `.bin`: the `.idx` that has the offsets of its records.
    index: "File | None" = None

    @classmethod
    def undivided(
        cls,
        name: str,
        url: str,
        size: int,
        version: str,
        redirects: tuple[str, ...] | None = (),
        inode: int = 0,
    ) -> "File":
        """A newly found file, as a single extent. The listing divides it later."""
        return cls(
            name=name.encode(errors="backslashreplace").decode(),
            url=url,
            size=size,
            version=version,
            extent_bytes=max(size, 1),
            single_chunk=False,
            redirects=redirects,
            inode=inode,
        )

    def __repr__(self) -> str:
        """Without the URLs, which may hold secrets."""
        return f"File({self.name!r}, {self.size} bytes)"

    @property
    def extents(self) -> int:
        return max(-(-self.size // self.extent_bytes), 1)


@dataclass(frozen=True)
class Extent:
    """The records of a file that start in the stored bytes from `start` up to `stop`."""

    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Listing:
    """The files of a source, sorted by name. Extents are numbered across all files, and built on demand."""

    files: tuple[File, ...]
    # A chunk holds about this many bytes of records.
    chunk_bytes: int
    # The names of the files that `exclude` took out.
    excluded: tuple[str, ...] = ()

    @cached_property
    def first_extents(self) -> Ints:
        """The number of each file's first extent, and at the end the number of extents."""
        return np.cumsum([0, *(file.extents for file in self.files)])

    @cached_property
    def long_extents(self) -> list[tuple[int, Extent]]:
        """The extents that may hold several chunks, each with the index of its file."""
        is_long = np.array([not file.single_chunk for file in self.files], bool)
        return self.extents(
            indices_of(self.first_extents[:-1][is_long], np.diff(self.first_extents)[is_long])
        )

    def extents(self, numbers: Ints) -> list[tuple[int, Extent]]:
        """These extents, each with the index of its file."""
        indices = np.searchsorted(self.first_extents, numbers, side="right") - 1
        in_file = numbers - self.first_extents[indices]
        found = []
        for index, number in zip(indices.tolist(), in_file.tolist(), strict=True):
            file = self.files[index]
            start = number * file.extent_bytes
            found.append((index, Extent(file, start, min(start + file.extent_bytes, file.size))))
        return found

    def name_record(self, source: str, origin: int) -> str:
        """A record as `batchwell preview` names it, from its `origin_number`."""
        file, record = split_origin(origin)
        return f"{'' if source == SOLE_SOURCE else f'{source}: '}{self.files[file].name} @{record}"
