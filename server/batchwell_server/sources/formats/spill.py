"""Record batches that wait in a temporary file, so that their reader need not stay open."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any
from weakref import WeakKeyDictionary

from batchwell_server.sources.limits import MAX_SPILL_BYTES, MAX_SPILLED_BYTES

# For all else that needs the temporary folder, which may have no other place to go.
_LEFT_FREE_BYTES = 1 << 30

# The size of each file that this worker has open.
_sizes: WeakKeyDictionary[IO[bytes], int] = WeakKeyDictionary()


def spill_room() -> int:
    """The most bytes that the next file may have."""
    try:
        free = shutil.disk_usage(tempfile.gettempdir()).free - _LEFT_FREE_BYTES
    except OSError:
        return 0
    return min(MAX_SPILL_BYTES, MAX_SPILLED_BYTES - sum(_sizes.values()), free)


def spill(batches: Iterable[Any], schema: Any) -> Iterator[Any] | None:
    """The same batches, from a file that goes when they do. None if they don't fit: read them anew then."""
    import pyarrow as pa

    room = spill_room()
    # pyarrow raises `OSError` for some damage too, which the caller then meets in its turn.
    with suppress(OSError), ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                # Values that repeat are stored once, so a footer's sizes are no bound.
                if file.tell() + batch.nbytes > room:
                    return None
                writer.write_batch(batch)
        _sizes[file] = file.tell()
        file.seek(0)
        stack.pop_all()
        return _read(file)
    return None


def _read(file: IO[bytes]) -> Iterator[Any]:
    import pyarrow as pa

    try:
        yield from pa.ipc.open_stream(file)
    finally:
        _sizes.pop(file, None)
        file.close()
