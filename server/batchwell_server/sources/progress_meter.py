"""Map an offset in a file's content to an offset in its stored bytes."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator

from batchwell_server.sources.content import Feed


class Meter:
    """A compressed file doesn't state its content's size, so progress is estimated from its ratio so far."""

    def __init__(self) -> None:
        # After each piece of the content: the bytes that have come out, and the stored bytes that went in.
        self._content = array("q")
        self._stored = array("q")

    def measure(self, pieces: Iterator[bytes], feed: Feed) -> Iterator[bytes]:
        """Pass on `pieces`, which are made from the bytes of `feed`, and record the offsets after each."""
        self._content, self._stored = content, stored = array("q"), array("q")
        total = 0
        for piece in filter(None, pieces):
            content.append(total := total + len(piece))
            stored.append(feed.offset)
            yield piece

    def stored_offset(self, offset: int) -> float:
        """For an offset in the content that has been read. Reading further doesn't change the answer."""
        if not self._content:
            return offset
        piece = min(bisect_left(self._content, offset), len(self._content) - 1)
        stored = offset * self._stored[piece] / self._content[piece]
        # Offsets only grow, so the earlier pieces won't be asked for again.
        del self._content[:piece], self._stored[:piece]
        return stored
