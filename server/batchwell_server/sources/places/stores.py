"""Object stores and the Hugging Face hub, through fsspec, with the server's own credentials."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import fsspec

from batchwell.errors import SpecError
from batchwell_server.sources import urls
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import changed
from batchwell_server.sources.places.retries import Transient, refusal, with_retries
from batchwell_server.sources.places.walk import split_glob, walk
from batchwell_server.sources.roots import DataRoots

Result = TypeVar("Result")
Info = dict[str, Any]

# Where S3, Google Cloud Storage and the hub tell a file's version.
_VERSION_KEYS = ("ETag", "generation", "blob_id", "xet_hash")
_PINNED_TO_COMMIT = re.compile(r"hf://[^@]+@[0-9a-f]{40}/")
_REFUSED = re.compile("Credential|Forbidden|Unauthorized|Gated")


def find_file(url: str, roots: DataRoots) -> File | None:
    info = _call(url, roots.name_of(url), lambda store: _fresh(store, url).info(url))
    return _describe(url, info, roots) if info and info["type"] == "file" else None


def find_files(url: str, roots: DataRoots) -> Iterator[File]:
    def children(
        folder: tuple[str, Info], wanted: Callable[[str], bool]
    ) -> Iterator[tuple[str, tuple[str, Info], bool]]:
        parent = folder[0]
        entries = _call(
            parent, roots.name_of(parent), lambda store: _fresh(store, parent).ls(parent, detail=True)
        )
        for info in entries or ():
            # A folder may list an empty object of its own name.
            name = info["name"].rpartition("/")[2]
            itself = info["name"].rstrip("/") == parent.partition("://")[2]
            if name not in ("", ".", "..") and not itself and wanted(name):
                yield name, (f"{parent}/{name}", info), info["type"] == "directory"

    start, pattern = split_glob(url)
    # A root's own name may look like a glob.
    if not roots.unrestricted and not urls.under_roots(start, roots.roots):
        start, pattern = url.rstrip("/"), []
    return (_describe(path, info, roots) for path, info in walk((start, Info()), pattern, children))


def fetch(file: File, start: int, stop: int) -> bytes:
    def read(store: Any) -> bytes:
        try:
            data: bytes = store.cat_file(file.url, start=start, end=stop)
        finally:
            # After the read, which may also have failed because the file is now shorter.
            if not _PINNED_TO_COMMIT.match(file.url):
                _check_version(store, file)
        if len(data) != stop - start:
            raise ConnectionError
        return data

    if (data := _call(file.url, file.name, read)) is None:
        raise changed(file.name)
    return data


def _check_version(store: Any, file: File) -> None:
    if _version(_fresh(store, file.url).info(file.url)) != file.version:
        raise FileNotFoundError


def _call(url: str, name: str, action: Callable[[Any], Result]) -> Result | None:
    """None if there is no such file. A library's own words stay here, as they may quote a signed request."""

    def attempt() -> Result | None:
        try:
            return action(_store(urls.scheme_of(url)))
        except ImportError:
            raise SpecError(
                f"The server lacks the library for {urls.scheme_of(url)}://. Install it with the extra [all]."
            ) from None
        except FileNotFoundError:
            return None
        except Exception as error:  # Each library has a family of its own.
            kind = type(error).__name__
            if _is_refusal(error):
                raise refusal(name, kind) from None
            if isinstance(error, ValueError) or kind == "ParamValidationError":
                return None  # No file can have this name.
            raise Transient(kind) from None

    return with_retries(name, attempt)


def _is_refusal(error: Exception) -> bool:
    status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", None)
    words = f"{type(error).__name__} {error!s:.12}"
    return isinstance(error, PermissionError) or status in (401, 403) or bool(_REFUSED.search(words))


def _store(scheme: str) -> Any:
    if scheme != "s3":
        return fsspec.filesystem(scheme)
    # botocore and s3fs would each multiply the number of tries.
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    settings = {"retries": {"total_max_attempts": 1}} | configured
    store = fsspec.filesystem(scheme, config_kwargs=settings, use_listings_cache=False)
    store.retries = 1
    return store


def _fresh(store: Any, url: str) -> Any:
    store.invalidate_cache(url)
    return store


def _describe(url: str, info: Info, roots: DataRoots) -> File:
    return File.undivided(roots.name_of(url), url, int(info["size"]), _version(info))


def _version(info: Info) -> str:
    tag = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return f"{info['size']}-" + tag.strip('"')
