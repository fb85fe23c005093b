"""Where files are kept. Each kind of place finds files, and fetches a range of one's bytes."""

import importlib
from collections.abc import Iterator
from functools import cache
from typing import Protocol, cast

from batchwell_server.core.reads import reading
from batchwell_server.sources import urls
from batchwell_server.sources.extents import File
from batchwell_server.sources.roots import DataRoots


class Place(Protocol):
    def find_file(self, url: str, roots: DataRoots) -> File | None:
        """The file of exactly this name, if there is one."""

    def find_files(self, url: str, roots: DataRoots) -> Iterator[File]:
        """The files under a folder, or under what a glob matches. Hidden ones are left out."""

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        """Stored bytes, which are certain to be those of the listed version."""


def place_of(url: str) -> Place:
    return _import("local" if not urls.scheme_of(url) else "web" if urls.is_web(url) else "stores")


@cache
def _import(module: str) -> Place:
    """On demand: a server that reads local files needs no network library."""
    return cast(Place, importlib.import_module(f"{__name__}.{module}"))


def fetch(file: File, start: int, stop: int) -> bytes:
    stop = min(stop, file.size)
    if start >= stop:
        return b""
    place = place_of(file.url)
    with reading(file.name, remote=bool(urls.scheme_of(file.url))):
        return place.fetch(file, start, stop)
