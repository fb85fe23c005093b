"""Read gzip so that the amount of input consumed is the same under every version of Python.

The order of the data depends on that amount. `gzip.open` reads ahead after a member's end and after a full
buffer, by amounts that changed in 3.12.
"""

import io
import zlib
from typing import BinaryIO

_GZIP_ONLY = 16 + zlib.MAX_WBITS


class Gunzip(io.BufferedIOBase):
    def __init__(self, stored: BinaryIO) -> None:
        self._stored = stored
        self._member = zlib.decompressobj(_GZIP_ONLY)
        self._unused = b""

    def read1(self, size: int = -1) -> bytes:
        """Up to `size` more bytes. Input is read only when all earlier input has been decompressed."""
        while True:
            # Zeros may follow a member, and then another member.
            if self._member.eof and (rest := self._unused.lstrip(b"\0")):
                self._member, self._unused = zlib.decompressobj(_GZIP_ONLY), rest
            if not self._member.eof:
                content = self._member.decompress(self._unused, max(size, 0))
                self._unused = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
                if content:
                    return content
                if self._member.eof:
                    continue
            if not (unused := self._stored.read()):
                if self._member.eof:
                    return b""
                raise EOFError
            self._unused = unused
