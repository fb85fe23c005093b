"""Ranges of remote files that one worker downloads for all the workers of its replica.

Every worker that reads a part of a Parquet file first needs its footer, and its first records to detect the
shape. That is mostly a whole row group, which would otherwise be downloaded again and again.
"""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchwell_server.core.digests import digest
from batchwell_server.sources.extents import File

_FOLDER_VARIABLE = "_BATCHWELL_SHARED_RANGES"
_MAX_BYTES = 256 << 20
_MAX_RANGES = 2048


def share_ranges_in(folder: Path) -> None:
    """For this process, and the workers that it starts from now on."""
    folder.mkdir()
    os.environ[_FOLDER_VARIABLE] = str(folder)


def fetch_shared(file: File, start: int, stop: int, download: Callable[[], bytes], *, keep: bool) -> bytes:
    """Return the shared copy of this range, or else download it. With `keep`, the download is shared."""
    if not (folder := os.environ.get(_FOLDER_VARIABLE)) or stop - start > _MAX_BYTES // 8:
        return download()
    path, data = Path(folder, digest(file.url, file.version, start, stop)), b""
    # There may be no copy, or no room for one.
    with suppress(OSError), path.open("a+b" if keep else "r+b") as copy:
        fcntl.flock(copy, fcntl.LOCK_EX)  # Workers often start on a file at the same moment.
        copy.seek(0)
        if len(found := copy.read()) == stop - start:
            return found
        data = download()
        copy.seek(0)
        copy.truncate()
        copy.write(data)
        copy.flush()
        _remove_oldest(folder)
    return data or download()


def _remove_oldest(folder: str) -> None:
    copies = sorted((one.stat().st_mtime, one.stat().st_size, one.path) for one in os.scandir(folder))
    size = sum(copy[1] for copy in copies)
    while size > _MAX_BYTES or len(copies) > _MAX_RANGES:
        _, freed, path = copies.pop(0)
        size -= freed
        Path(path).unlink(missing_ok=True)
