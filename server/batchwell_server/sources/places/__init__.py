"""Where files are kept. Each kind of place can list files, and fetch a range of bytes from one."""

import importlib
from collections.abc import Iterator
from functools import cache, partial
from typing import Protocol, cast

from batchwell_server.core.reads import reading
from batchwell_server.sources import urls
from batchwell_server.sources.extents import File
from batchwell_server.sources.places.shared_ranges import fetch_shared
from batchwell_server.sources.roots import DataRoots


class Place(Protocol):
    def find_file(self, url: str, roots: DataRoots) -> File | None:
        """The file of exactly this name, if there is one."""

    def find_files(self, url: str, roots: DataRoots) -> Iterator[File]:
        """The files under a folder, or under what a glob matches. Hidden ones are left out."""

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        """Stored bytes, which are certain to be those of the listed version."""


def place_of(url: str) -> Place:
    if not urls.scheme_of(url):
        return _import("local")
    return _import("web" if urls.is_web(url) else "hub" if urls.is_hub_repository(url) else "stores")


@cache
def _import(module: str) -> Place:
    """Import on demand, so that a server that reads only local files loads no network library."""
    return cast(Place, importlib.import_module(f"{__name__}.{module}"))


def fetch(file: File, start: int, stop: int, *, shared: bool = False) -> bytes:
    """`shared` marks a range that the replica's other workers will need too."""
    stop = min(stop, file.size)
    if start >= stop:
        return b""
    read, remote = partial(place_of(file.url).fetch, file, start, stop), bool(urls.scheme_of(file.url))
    with reading(file.name, remote=remote):
        return fetch_shared(file, start, stop, read, keep=shared) if remote else read()
