"""Files on a web server. A folder is the page of links that the server shows for it."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from itertools import islice
from typing import IO
from urllib.parse import unquote, urljoin

import xxhash
from cachetools import LRUCache, cached
from requests import Response

from batchwell.errors import DataError
from batchwell_server.sources import urls
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import changed
from batchwell_server.sources.limits import MAX_COPY_BYTES, MAX_FILES, MAX_NESTING, MAX_RECORD_BYTES
from batchwell_server.sources.places.http import get
from batchwell_server.sources.places.retries import Transient
from batchwell_server.sources.places.walk import split_glob, walk
from batchwell_server.sources.roots import DataRoots

_LISTING_THREADS = 16
_MAX_COPIES = 256
_PIECE_BYTES = 256 << 10
# Starts the version of a file whose server sends no ETag or date. A hash of its content stands in.
_HASHED = "hash-"

_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")

# Whole files from servers that ignore ranges. Each counts for a minimum size, which limits the open files.
_copies: LRUCache[File, IO[bytes]] = LRUCache(
    MAX_COPY_BYTES, getsizeof=lambda copy: max(copy.tell(), MAX_COPY_BYTES // _MAX_COPIES)
)


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page.replace("<![", "<!"))  # The parser raises on a "<![" that it doesn't know.

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def find_file(url: str, roots: DataRoots) -> File | None:
    name = roots.name_of(url)

    def identify_file(response: Response) -> tuple[int, str] | None:
        is_folder = _is_page(response) and urls.public(response.url).endswith("/")
        return None if is_folder else _identify(response)

    found = (
        None if "*" in unquote(urls.public(url)) else get(url, name, roots.redirects, identify_file, (0, 1))
    )
    if found and not found[1]:
        found = get(url, name, roots.redirects, lambda response: _download(response, name, lambda _: None))
    return found and File.undivided(name, url, *found, roots.redirects)


def find_files(url: str, roots: DataRoots) -> Iterator[File]:
    def children(folder: str, wanted: Callable[[str], bool]) -> Iterator[tuple[str, str, bool]]:
        page = get(roots.resolve(f"{folder}/"), roots.name_of(folder), roots.redirects, _read_page) or ""
        links = {urls.public(urljoin(f"{folder}/", link)) for link in _Links(page).targets}
        if folder.count("/") > MAX_NESTING:
            raise DataError(
                f"{roots.name_of(url)} has folders nested over {MAX_NESTING} deep. Check its links."
            )
        for link in sorted(links):
            name = urls.is_web(link) and urls.below(link, folder)
            if name and "/" not in name and wanted(name):
                yield name, link.rstrip("/"), link.endswith("/")

    start, pattern = split_glob(urls.public(url))
    links = islice(walk(start, list(map(unquote, pattern)), children), MAX_FILES + 1)

    def describe(link: str) -> File:
        if file := find_file(roots.resolve(link), roots):
            return file
        raise DataError(f"{roots.name_of(link)} is in its folder's listing, but is no file. Check the link.")

    with ThreadPoolExecutor(_LISTING_THREADS) as threads:
        return iter(list(threads.map(describe, links)))


def fetch(file: File, start: int, stop: int) -> bytes:
    def read(response: Response) -> bytes:
        if _identify(response)[1] != file.version:
            raise changed(file.name)
        sent = _RANGE.match(response.headers.get("Content-Range", ""))
        if int(sent[1] or -1 if sent else 0) != start:
            return b""
        data: bytes = response.raw.read(stop - start)
        if len(data) == stop - start:
            return data
        if sent and response.headers.get("Content-Length") == str(len(data)):
            return data  # The server limits the length of a range.
        raise Transient("the connection was dropped")

    data = b""
    if file not in _copies and not file.version.startswith(_HASHED):
        if (part := get(file.url, file.name, file.redirects, read, (start, stop))) is None:
            raise changed(file.name)
        data = part
    if not data:
        copy = _local_copy(file)
        return os.pread(copy.fileno(), stop - start, start)
    return data + fetch(file, start + len(data), stop) if len(data) < stop - start else data


def _identify(response: Response) -> tuple[int, str]:
    """The file's size and version. The version is empty unless the server sends both a size and a tag."""
    headers = response.headers
    if response.status_code == 416:
        return 0, "empty"
    if response.status_code == 206:
        size = sent[2] if (sent := _RANGE.match(headers.get("Content-Range", ""))) else None
    else:
        size = headers.get("Content-Length")
    tag = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified")
    return (int(size), f"{size}-{tag}") if size and tag else (0, "")


def _is_page(response: Response) -> bool:
    return "html" in response.headers.get("Content-Type", "")


def _read_page(response: Response) -> str:
    page: bytes = response.raw.read(MAX_RECORD_BYTES + 1, decode_content=True) if _is_page(response) else b""
    if len(page) > MAX_RECORD_BYTES:
        raise DataError(f"A folder's page is larger than {MAX_RECORD_BYTES >> 20} MiB. Split the folder.")
    return page.decode(errors="replace")


def _download(response: Response, name: str, write: Callable[[bytes], object]) -> tuple[int, str]:
    size, digest = 0, xxhash.xxh3_128()
    # The body is not decoded, since sizes and ranges count the stored bytes.
    for piece in response.raw.stream(_PIECE_BYTES, decode_content=False):
        size += len(piece)
        if size > MAX_COPY_BYTES:
            raise DataError(
                f"{name} is larger than {MAX_COPY_BYTES >> 30} GiB, which is the limit for a host that "
                "serves no ranges or no ETag. Serve it with both, or copy it."
            )
        digest.update(piece)
        write(piece)
    return size, _HASHED + digest.hexdigest()


@cached(_copies, key=lambda file: file, condition=threading.Condition())
def _local_copy(file: File) -> IO[bytes]:
    """Download the file once, whichever threads need it. An evicted copy closes when no thread holds it."""

    def download(response: Response) -> IO[bytes] | None:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        size, hashed = _download(response, file.name, copy.write)
        copy.flush()
        return copy if size == file.size and file.version in (hashed, _identify(response)[1]) else None

    if not (copy := get(file.url, file.name, file.redirects, download)):
        raise changed(file.name)
    return copy
