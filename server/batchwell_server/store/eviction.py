"""Keep a folder within its size, together with the other processes that write to it.

Each process appends to one counter file as it writes entries. When the counter shows that a sixteenth of the
size has been written, the process that notices empties it, scans the folder in the background, and deletes
the least recently used entries down to fifteen sixteenths. So the scans cost the same for each entry that is
written, however large the folder is and however many processes share it or are restarted.
"""

import logging
import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

log = logging.getLogger(__name__)

_SCANS_PER_SIZE = 16
# The counter file grows by one byte (a mark) per `_bytes_per_mark` written. At this length a scan is due.
_MARKS_PER_SCAN = 1024
_BLOCK_BYTES = 4096


class Evictor:
    def __init__(self, root: str, size_bytes: int, opener: Callable[[str, int], int]) -> None:
        self.size_bytes = size_bytes
        self._root = root
        self._opener = opener
        # A new size has no counter yet, which makes a scan due at once.
        self._counter = os.path.join(root, f"written-{size_bytes}")
        self._bytes_per_mark = size_bytes / _SCANS_PER_SIZE / _MARKS_PER_SCAN
        self._lock = threading.Lock()
        self._started = False
        # Marks are rounded up, so this is at most 0 between calls, and no bytes are left uncounted at exit.
        self._uncounted_bytes = 0.0
        self._scan_due = False
        self._scanner: threading.Thread | None = None
        self._warned = False

    def count(self, entry_bytes: int) -> None:
        """Note that an entry was written, and start a scan if one is due."""
        with self._lock:
            if not self._started:
                self._started, self._scan_due = True, not os.path.exists(self._counter)
            self._uncounted_bytes += _on_disk(entry_bytes)
            if (marks := math.ceil(self._uncounted_bytes / self._bytes_per_mark)) > 0:
                self._uncounted_bytes -= marks * self._bytes_per_mark
                self._scan_due |= self._add_marks(marks)
            if self._scan_due and not self._scanner:
                self._scanner = threading.Thread(target=self._scan_while_due, name="store-scan", daemon=True)
                self._scanner.start()

    def wait(self) -> None:
        if scanner := self._scanner:
            scanner.join()

    def _add_marks(self, marks: int) -> bool:
        """Append to the counter file, and return whether a scan is due."""
        try:
            with open(self._counter, "ab", buffering=0, opener=self._opener) as counter:
                counter.write(b"." * marks)
                if counter.tell() < _MARKS_PER_SCAN:
                    return False
                counter.truncate(0)
        except PermissionError:
            # The counter belongs to another user. Delete it and scan, which makes up for the lost count.
            try:
                os.unlink(self._counter)
            except OSError:
                return False
        except OSError:  # Entries can't be written either.
            return False
        return True

    def _scan_while_due(self) -> None:
        while True:
            with self._lock:
                if not self._scan_due:
                    self._scanner = None
                    return
                self._scan_due = False
            self._evict()

    def _evict(self) -> None:
        """Delete the oldest entries. It takes two passes, so that memory doesn't grow with their number."""
        now = time.time()
        bytes_by_age: Counter[int] = Counter()
        for _, age, size in self._entries(now):
            bytes_by_age[age] += size
        excess = bytes_by_age.total() - self.size_bytes * (_SCANS_PER_SIZE - 1) // _SCANS_PER_SIZE
        if excess <= 0:
            return
        # Delete all entries older than `cutoff`, and `excess` bytes of those with exactly that age.
        for cutoff in sorted(bytes_by_age, reverse=True):
            if bytes_by_age[cutoff] >= excess:
                break
            excess -= bytes_by_age[cutoff]
        for path, age, size in self._entries(now):
            if age > cutoff:
                self._delete(path)
            elif age == cutoff and excess > 0:
                self._delete(path)
                excess -= size

    def _entries(self, now: float) -> Iterator[tuple[str, int, int]]:
        """The path, age and size of each entry. Ages are on a logarithmic scale, in steps of 1%."""
        names = re.compile("[0-9a-f]{32}")
        for number in range(256):
            for path, status in files_in(f"{self._root}/{number:02x}", names):
                age = round(100 * math.log(max(now - status.st_mtime, 0.001)))
                yield path, age, _on_disk(status.st_size)

    def _delete(self, path: str) -> None:
        try:
            os.unlink(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    "The store may outgrow its size, since %s can't be deleted: %s. "
                    "Let all who share the folder write to all of it.",
                    path,
                    error.strerror,
                )


def files_in(folder: str, names: re.Pattern[str]) -> Iterator[tuple[str, os.stat_result]]:
    """The regular files whose names match, except those that vanish during the scan."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if names.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    yield entry.path, entry.stat()


def _on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES
