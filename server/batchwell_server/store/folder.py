"""Entries as files in a local or shared folder, which many processes may use at once.

All that batchwell writes lies in one subfolder of the folder that the user named:

    .../batchwell-store/5f/5f2c...     an entry; its modification time is when it was last used
    .../batchwell-store/tmp/91ab...    an entry that is being written
    .../batchwell-store/written-SIZE   see `eviction.py`

Nothing is locked or synced. A file that a crash leaves incomplete fails its checksum.
"""

import errno
import logging
import os
import re
import secrets
import threading
import time
from contextlib import suppress

from batchwell_server.store.backend import file_name
from batchwell_server.store.eviction import Evictor, files_in

log = logging.getLogger(__name__)

_SUBFOLDER = "batchwell-store"
_TEMPORARY_NAME = re.compile("[0-9a-f]{32}")
# A temporary file of this age has no writer any more, even if clocks differ between machines.
_ABANDONED_SECONDS = 3600
# These errors affect only one entry, and count as a miss. ESTALE: another NFS client has just deleted it.
_MISSES = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ESTALE)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FolderBackend:
    threads = 4
    batch_size = 32

    def __init__(self, path: str, size_bytes: int | None, private: bool) -> None:
        self._path = path
        self._root = os.path.join(path, _SUBFOLDER)
        self._temporary = os.path.join(self._root, "tmp")
        self._private = private
        self._folder_mode, self._file_mode = (0o700, 0o600) if private else (0o777, 0o666)
        self._evictor = Evictor(self._root, size_bytes, self._open) if size_bytes else None
        self._lock = threading.Lock()
        self._existed = False
        self._next_cleanup = 0.0

    def __str__(self) -> str:
        return self._path

    def read(self, key: str) -> bytes | None:
        try:
            with open(self._path_of(key), "rb", buffering=0) as file:
                with suppress(OSError):  # It may be read-only.
                    os.utime(file.fileno())
                return file.readall()
        except OSError as error:
            if error.errno in _MISSES:
                return None
            # A bad block. Empty bytes fail the checksum, so the entry is replaced.
            if error.errno == errno.EIO:
                return b""
            raise

    def write(self, key: str, data: bytes) -> None:
        # An entry of more than a quarter of the store would evict too many others.
        if self._evictor and len(data) > self._evictor.size_bytes // 4:
            return
        if time.monotonic() >= self._next_cleanup:
            self._prepare()
        try:
            self._write(self._path_of(key), data)
        except FileNotFoundError:
            self._prepare()
            self._write(self._path_of(key), data)
        finally:
            # Count a failed write too, since a smaller --store-size must be able to clear a full disk.
            if self._evictor:
                self._evictor.count(len(data))

    def touch(self, key: str) -> bool:
        path = self._path_of(key)
        try:
            os.utime(path)
        except OSError:
            return os.path.exists(path)
        return True

    def may_have_group(self, group: str) -> bool:
        return True

    def explain(self, error: Exception) -> str:
        remedy = "Check that it is a mounted folder that this user may write to, or name another."
        if getattr(error, "errno", None) in _FULL:
            remedy = "Make room, or bound it with --store-size (BATCHWELL_STORE_SIZE)."
        return f"{getattr(error, 'strerror', None) or error}. {remedy}"

    def finish(self) -> None:
        if self._evictor:
            self._evictor.wait()

    def _path_of(self, key: str) -> str:
        name = file_name(key)
        return f"{self._root}/{name[:2]}/{name}"

    def _write(self, path: str, data: bytes) -> None:
        temporary = f"{self._temporary}/{secrets.token_hex(16)}"
        try:
            with open(temporary, "xb", opener=self._open) as file:
                file.write(data)
            try:
                os.replace(temporary, path)
            except FileNotFoundError:
                with suppress(FileExistsError):
                    self._make_folder(os.path.dirname(path))
                os.replace(temporary, path)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def _prepare(self) -> None:
        """Make the folders, and delete the temporary files that killed processes have left."""
        with self._lock:
            deleted = self._existed and not os.path.isdir(self._root)
            self._make_folders(self._temporary)
            if deleted:
                log.warning("The store at %s was deleted. It has been made again, and fills anew.", self)
            if self._private:
                os.chmod(self._root, 0o700)
                # Don't restrict a folder that has other uses, such as /tmp.
                with suppress(PermissionError):
                    if os.listdir(self._path) == [_SUBFOLDER]:
                        os.chmod(self._path, 0o700)
            self._existed = True
            self._next_cleanup = time.monotonic() + _ABANDONED_SECONDS
        for path, status in files_in(self._temporary, _TEMPORARY_NAME):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                with suppress(OSError):
                    os.unlink(path)

    def _make_folders(self, path: str) -> None:
        """Create the folder and its parents. `os.makedirs` would set the mode of the last one only."""
        if not os.path.isdir(path):
            self._make_folders(os.path.dirname(path))
            with suppress(FileExistsError):
                self._make_folder(path)

    def _make_folder(self, path: str) -> None:
        os.mkdir(path, self._folder_mode)
        if self._private:  # The umask may have removed the owner's own permissions.
            os.chmod(path, self._folder_mode)

    def _open(self, path: str, flags: int) -> int:
        descriptor = os.open(path, flags, self._file_mode)
        if self._private:
            with suppress(OSError):  # If this fails, the file's mode is only stricter.
                os.fchmod(descriptor, self._file_mode)
        return descriptor
