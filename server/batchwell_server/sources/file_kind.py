"""How a file was saved (format, compression, encoding and line ends), as detected from its first bytes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchwell_server.sources.content import Compression, Feed, decompress, joined, stored_pieces, transcode
from batchwell_server.sources.extents import File
from batchwell_server.sources.progress_meter import Meter


@dataclass(frozen=True, kw_only=True)
class FileKind:
    format: str
    compression: Compression | None = None
    encoding: str = "utf-8"
    # Whether lines end in a carriage return alone.
    carriage_returns: bool = False
    # The keyword (`format` or `encoding`) that the first release ignored for this file, if there is one.
    corrected: str = field(default="", compare=False)

    @property
    def plain(self) -> bool:
        """Whether the stored bytes need no decompression or conversion."""
        return self == FileKind(format=self.format)

    def open(self, file: File, meter: Meter) -> io.BufferedReader:
        return joined(self.pieces(file, meter))

    def pieces(self, file: File, meter: Meter) -> Iterator[bytes]:
        pieces = stored_pieces(file)
        if self.compression or self.encoding != "utf-8":
            feed = Feed(pieces)
            pieces = (
                decompress(feed, self.compression, file.name) if self.compression else iter(feed.read, b"")
            )
            if self.encoding != "utf-8":
                pieces = transcode(pieces, self.encoding)
            pieces = meter.measure(pieces, feed)
        if self.carriage_returns:
            pieces = (piece.replace(b"\r", b"\n") for piece in pieces)
        return pieces
