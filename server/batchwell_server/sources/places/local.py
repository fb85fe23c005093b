"""Files on this machine. No descriptor is kept between reads, so any number of readers can be open."""

import os
import stat
from collections.abc import Callable, Iterator

import msgspec

from batchwell.errors import DataError
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import changed
from batchwell_server.sources.places.walk import walk
from batchwell_server.sources.roots import DataRoots


class _Node(msgspec.Struct, gc=False):
    path: str
    name: str
    real: str
    # The real paths of the parent folders, to detect a cycle of links.
    above: tuple[str, ...] = ()


def find_file(url: str, roots: DataRoots) -> File | None:
    name = roots.name_of(url)
    return _describe(name, roots.follow(url, name)) if os.path.isfile(url) else None


def find_files(url: str, roots: DataRoots) -> Iterator[File]:
    def children(folder: _Node, wanted: Callable[[str], bool]) -> Iterator[tuple[str, _Node, bool]]:
        try:
            with os.scandir(folder.real) as scan:
                entries = [entry for entry in scan if wanted(entry.name)]
        except OSError as error:
            raise _unreadable(folder.name, error) from None
        above = (*folder.above, folder.real)
        prefix = os.path.join(folder.path, "")
        for entry in entries:
            name = roots.name_of(path := prefix + entry.name)
            real = roots.follow(entry.path, name) if entry.is_symlink() else entry.path
            if real not in above:
                is_folder = os.path.isdir(real) if entry.is_symlink() else entry.is_dir()
                yield entry.name, _Node(path, name, real, above), is_folder

    # A folder that exists is taken by its name, even if that looks like a glob.
    start, pattern = url, list[str]()
    while not os.path.exists(start):
        start, last = os.path.split(start)
        pattern.insert(0, last)
    if os.path.isdir(start):
        top = _Node(start, roots.name_of(start), roots.follow(start, roots.name_of(url)))
        for node in walk(top, pattern, children):
            if file := _describe(node.name, node.real):
                yield file


def fetch(file: File, start: int, stop: int) -> bytes:
    try:
        descriptor = os.open(file.url, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.pread(descriptor, stop - start, start)
            # Check the open file after the read. If a link has replaced it, the inode differs.
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        raise changed(file.name) from None
    except OSError as error:
        raise _unreadable(file.name, error) from None
    is_same = without_change_time(_version(status)) == without_change_time(file.version)
    if not is_same or status.st_ino != file.inode or len(data) != stop - start:
        raise changed(file.name)
    return data


def without_change_time(version: str) -> str:
    """Drop the ctime from a version, since `chmod` changes it.

    Cache keys keep it, because it reveals an edit after which the modification time was restored.
    """
    return version.rpartition("-")[0]


def _describe(name: str, real: str) -> File | None:
    try:
        status = os.stat(real)
    except OSError as error:
        raise _unreadable(name, error) from None
    if not stat.S_ISREG(status.st_mode):
        return None
    return File.undivided(name, real, status.st_size, _version(status), inode=status.st_ino)


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _unreadable(name: str, error: OSError) -> DataError:
    return DataError(
        f"{name} can't be read: {error.strerror}. Check that it is there, and open to the server's user."
    )
