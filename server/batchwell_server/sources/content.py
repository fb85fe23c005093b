"""From a file's stored bytes to its content: decompressed and, if it is text, in UTF-8."""

import bz2
import codecs
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from batchwell.errors import DataError
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import damaged
from batchwell_server.sources.gunzip import Gunzip
from batchwell_server.sources.limits import MAX_LOOKBACK_BYTES, MAX_READ_BYTES
from batchwell_server.sources.places import fetch
from batchwell_server.sources.urls import scheme_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 64 << 10
_MAX_FETCH_BYTES = 512 << 10
# A decompressor gets its input in steps of `_FEED_BYTES`, and each step's output is taken whole, up to
# `_MAX_OUTPUT_BYTES`. How much input has been used then depends only on the file, and not on a library's
# buffering. The order of the data depends on that amount.
_FEED_BYTES = 4 << 10
_MAX_OUTPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class Compression:
    name: str
    suffixes: tuple[str, ...]
    magic: bytes
    open: Callable[[Any], Any]
    # Roughly the most memory that an open decompressor keeps of earlier output.
    lookback_bytes: int


_ZSTD_FRAME = b"\x28\xb5\x2f\xfd"
_XZ_DICTIONARY = re.compile(rb"\xfd7zXZ\0.{8,30}?\x21\x01([\0-\x28])", re.DOTALL)

COMPRESSIONS = (
    Compression("gzip", (".gz", ".gzip"), rb"\x1f\x8b", Gunzip, 0),
    Compression("bzip2", (".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open, 4 << 20),
    Compression("xz", (".xz",), rb"\xfd7zXZ\x00", lzma.open, 64 << 20),
    Compression(
        "zstd",
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        partial(
            zstd.open,
            options={zstd.DecompressionParameter.window_log_max: MAX_LOOKBACK_BYTES.bit_length() - 1},
        ),
        8 << 20,
    ),
)

# Undecodable bytes become a sequence that is never valid UTF-8, so that only their record fails.
codecs.register_error("batchwell.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class Stored(io.RawIOBase):
    """Random access to a file's stored bytes. `shared` marks ranges that every worker will need."""

    def __init__(self, file: File, *, shared: bool = False) -> None:
        self._file, self._offset, self._shared = file, 0, shared
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = max(offset + (0, self._offset, self._file.size)[whence], 0)
        return self._offset

    def read(self, size: int = -1) -> bytes:
        left = self._file.size - self._offset
        size = left if size < 0 else min(size, left)
        if size > MAX_READ_BYTES:
            raise DataError(
                f"{self._file.name} has a part of {size:,} bytes that must be read at once, and the limit is "
                f"{MAX_READ_BYTES:,}. Write it in smaller record batches."
            )
        data = fetch(self._file, self._offset, self._offset + size, shared=self._shared)
        self._offset += len(data)
        self.bytes_read += len(data)
        return data


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


class Feed(io.RawIOBase):
    """Gives a decompressor or decoder the stored bytes in fixed steps, and counts them in `offset`."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._stream = joined(pieces)
        self.offset = 0

    def read(self, size: int = -1) -> bytes:
        """The next step, whatever `size` is. Decompressors accept a short read."""
        data = self._stream.read(_FEED_BYTES)
        self.offset += len(data)
        return data


def joined(pieces: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Joined(pieces), _PIECE_BYTES)


@lru_cache(maxsize=1)
def first_piece(file: File) -> bytes:
    """Cached, since a file's start is read for its kind, then for its shape, then for its first chunk."""
    return fetch(file, 0, _PIECE_BYTES)


def check_unchanged(file: File) -> None:
    """Drop the cached bytes, and raise if a local file has changed. A remote one is checked at each fetch."""
    first_piece.cache_clear()
    if not scheme_of(file.url):
        fetch(file, 0, 1)


def stored_pieces(file: File, start: int = 0) -> Iterator[bytes]:
    """The stored bytes from `start` on. The pieces grow, so that both short and long reads are cheap."""
    size = _PIECE_BYTES
    while start < file.size:
        yield fetch(file, start, start + size) if start else first_piece(file)
        start, size = start + size, min(2 * size, _MAX_FETCH_BYTES)


def compression_of(head: bytes) -> Compression | None:
    found = next((one for one in COMPRESSIONS if re.match(one.magic, head)), None)
    # The header states the memory that the archive needs: usually 2 MiB for zstd and 8 MiB for xz. That is
    # far below the defaults above, so many more readers can stay open.
    if found and head.startswith(_ZSTD_FRAME) and len(head) > 5 and not head[4] & 0x20:
        return replace(found, lookback_bytes=1 << 10 + (head[5] >> 3))
    if found and (lzma2 := _XZ_DICTIONARY.match(head)):
        return replace(found, lookback_bytes=(2 | lzma2[1][0] & 1) << lzma2[1][0] // 2 + 11)
    return found


def decompress(feed: Feed, compression: Compression, name: str) -> Iterator[bytes]:
    try:
        with compression.open(feed) as stream:
            while piece := stream.read1(_MAX_OUTPUT_BYTES):
                yield piece
    except EOFError:
        raise damaged(name, f"the {compression.name} archive is truncated") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if "too much memory" in str(error):
            raise DataError(
                f"{name}: the archive needs a window above the limit of {MAX_LOOKBACK_BYTES >> 20} MiB. "
                "Compress it again without --long."
            ) from None
        raise damaged(name, f"the {compression.name} archive is damaged ({error})") from None


def encoding_of(head: bytes, given: str) -> tuple[str, bool]:
    """The file's encoding, and whether `given` overruled what looks like a byte order mark.

    `given` applies to all files of a source, so a file that is clearly Unicode keeps its own encoding.

    >>> encoding_of("ÿþ is text".encode("cp1252"), "cp1252"), encoding_of("Text".encode("utf-16"), "cp1252")
    (('cp1252', True), ('utf-16', False))
    """
    marked = ""
    # The import takes 0.07 s, which most files can do without. `json.detect_encoding` needs none, but takes
    # a damaged UTF-8 file that starts with zeros for UTF-32.
    if b"\0" in head[:4] or not head[:4].isascii():
        from requests.utils import guess_json_utf

        marked = "" if (found := guess_json_utf(head)) in (None, "utf-8") else found.removesuffix("-sig")
        if marked.startswith("utf-32-") and not head[4:8].decode(marked, "ignore"):
            marked = ""  # Without a second character, three zeros are damage.
    given = codecs.lookup(given).name.removesuffix("-sig") if given else ""
    if marked and (not given or given.startswith("utf") or _is_really(marked, head)):
        return marked, False
    # With no mark, Python's own choice of byte order would depend on the machine.
    return given + "-le" if given in ("utf-16", "utf-32") else given or "utf-8", bool(marked)


def _is_really(encoding: str, head: bytes) -> bool:
    """Whether the file really is in the Unicode encoding that its first bytes suggest.

    UTF-16 and UTF-32 have a NUL byte in every line break, and text in a legacy encoding has none. One valid
    character beyond ASCII confirms UTF-8 even if other bytes are damaged. charset-normalizer can't decide
    this: it always believes a mark, and rules out an encoding for one damaged byte.
    """
    if encoding != "utf-8":
        return b"\0" in head
    text = codecs.getincrementaldecoder("utf-8-sig")("replace").decode(head)
    return "\ufffd" not in text or not text.replace("\ufffd", "").isascii()


def transcode(pieces: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    texts = codecs.iterdecode(pieces, encoding, "batchwell.mark")
    return (text.encode(errors="surrogatepass") for text in texts)
