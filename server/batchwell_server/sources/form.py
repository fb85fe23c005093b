"""The form in which a file was saved, as its first bytes tell it."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from batchwell_server.sources.content import Compression, decompress, joined, stored_pieces, transcode
from batchwell_server.sources.extents import File


@dataclass(frozen=True, kw_only=True)
class Form:
    format: str
    compression: Compression | None = None
    encoding: str = "utf-8"
    # Whether lines end in a carriage return alone.
    carriage_returns: bool = False

    @property
    def plain(self) -> bool:
        """Whether the stored bytes are the content."""
        return self == Form(format=self.format)

    def pieces(self, file: File) -> Iterator[bytes]:
        pieces = stored_pieces(file)
        if self.compression:
            pieces = decompress(pieces, self.compression, file.name)
        if self.encoding != "utf-8":
            pieces = transcode(pieces, self.encoding)
        if self.carriage_returns:
            pieces = (piece.replace(b"\r", b"\n") for piece in pieces)
        return pieces

    def open(self, file: File) -> io.BufferedReader:
        return joined(self.pieces(file))
