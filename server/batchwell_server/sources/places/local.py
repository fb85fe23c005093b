"""Files on this machine. No descriptor is kept between reads, so any number of readers can be open."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from batchwell.errors import DataError
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import changed
from batchwell_server.sources.places.walk import listed, walk
from batchwell_server.sources.roots import DataRoots


class _Node(NamedTuple):
    path: str
    real: str
    # The real folders on the way here, to notice a link that leads in a circle.
    above: tuple[str, ...] = ()


def find_file(url: str, roots: DataRoots) -> File | None:
    name = roots.name_of(url)
    return _describe(name, roots.follow(url, name)) if os.path.isfile(url) else None


def find_files(url: str, roots: DataRoots) -> Iterator[File]:
    def children(folder: _Node, wanted: Callable[[str], bool]) -> Iterator[tuple[str, _Node, bool]]:
        with _readable(roots.name_of(folder.path)), os.scandir(folder.real) as scan:
            entries = [entry for entry in scan if wanted(entry.name)]
        above = (*folder.above, folder.real)
        for entry in entries:
            path = os.path.join(folder.path, entry.name)
            real = roots.follow(entry.path, roots.name_of(path)) if entry.is_symlink() else entry.path
            if real not in above:
                is_folder = os.path.isdir(real) if entry.is_symlink() else entry.is_dir()
                yield entry.name, _Node(path, real, above), is_folder

    # A folder that exists is taken by its name, even if that looks like a glob.
    start, pattern = url, list[str]()
    while not os.path.exists(start):
        start, last = os.path.split(start)
        pattern.insert(0, last)
    if os.path.isdir(start):
        for node in walk(_Node(start, roots.follow(start, roots.name_of(url))), pattern, children):
            if file := _describe(roots.name_of(node.path), node.real):
                yield file


def fetch(file: File, start: int, stop: int) -> bytes:
    with _readable(file.name):
        try:
            descriptor = os.open(file.url, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise changed(file.name) from None
        try:
            data = os.pread(descriptor, stop - start, start)
            # Checked after the read, and on what was opened: a link put in its place has another inode.
            if _version(os.fstat(descriptor)) != file.version or len(data) != stop - start:
                raise changed(file.name)
        finally:
            os.close(descriptor)
    return data


def _describe(name: str, real: str) -> File | None:
    with _readable(name):
        status = os.stat(real)
    return listed(name, real, status.st_size, _version(status)) if stat.S_ISREG(status.st_mode) else None


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{name} can't be read: {error.strerror}. Check that it is there, and open to the server's user."
        ) from None
