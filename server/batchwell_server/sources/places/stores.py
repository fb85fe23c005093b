"""Object stores, through fsspec, with the server's own credentials."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
from fsspec.asyn import sync

from batchwell.errors import AccessError, BatchwellError, DataError, SpecError
from batchwell_server.sources import urls
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import changed
from batchwell_server.sources.places.retries import Result, Transient, refusal, with_retries
from batchwell_server.sources.places.walk import split_glob, walk
from batchwell_server.sources.roots import DataRoots

Info = dict[str, Any]

# The keys under which S3, Google Cloud Storage and the hub report a file's version.
_VERSION_KEYS = ("ETag", "generation", "blob_id", "xet_hash")
_REFUSED = re.compile("Credential|Forbidden|Unauthorized|Gated")


def find_file(url: str, roots: DataRoots) -> File | None:
    info = call(url, roots.name_of(url), lambda: _uncached_store(url).info(url))
    return describe(url, info, roots) if info and info["type"] == "file" else None


def find_files(url: str, roots: DataRoots) -> Iterator[File]:
    def children(
        folder: tuple[str, Info], wanted: Callable[[str], bool]
    ) -> Iterator[tuple[str, tuple[str, Info], bool]]:
        parent = folder[0]
        entries = call(parent, roots.name_of(parent), lambda: _uncached_store(parent).ls(parent, detail=True))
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
    return (describe(path, info, roots) for path, info in walk((start, Info()), pattern, children))


def fetch(file: File, start: int, stop: int) -> bytes:
    return fetch_with(_READERS.get(urls.scheme_of(file.url), _read_then_check), file, start, stop)


def fetch_with(read: Callable[[File, int, int], bytes], file: File, start: int, stop: int) -> bytes:
    """Call `read` with retries, until it gives the whole range."""

    def attempt() -> bytes:
        if len(data := read(file, start, stop)) != stop - start:
            raise Transient("the answer is not the range that was asked for")
        return data

    if (data := call(file.url, file.name, attempt)) is None:
        raise changed(file.name)
    return data


def _read_s3(file: File, start: int, stop: int) -> bytes:
    """Ask for the listed version in the GET itself. s3fs would need a HEAD request first."""
    store = _store("s3")
    bucket, key, _ = store.split_path(file.url)
    request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **store.req_kw}
    if tag := _tag_of(file):
        request["IfMatch"] = f'"{tag}"'
    try:
        body = store.call_s3("get_object", **request)["Body"]
    except OSError as error:
        answer = getattr(error.__cause__, "response", None) or {}
        if answer.get("Error", {}).get("Code") in ("PreconditionFailed", "InvalidRange"):
            raise changed(file.name) from None
        raise
    try:
        return bytes(sync(store.loop, body.read))
    finally:
        store.loop.call_soon_threadsafe(body.close)


def _read_gcs(file: File, start: int, stop: int) -> bytes:
    """Fetch an object with a Content-Encoding as it is stored, since its size counts the stored bytes."""
    session = fsspec.config.conf.get("gs", {}).get("session_kwargs", {}) | {"auto_decompress": False}
    store = fsspec.filesystem("gs", version_aware=True, session_kwargs=session)
    data: bytes = store.cat_file(f"{file.url}#{_tag_of(file)}", start=start, end=stop)
    if len(data) > stop - start:
        raise DataError(
            f"{file.name} was sent whole, and not in a range, as happens to an object with Content-Encoding: "
            "gzip. Run `gcloud storage objects update --clear-content-encoding` on it. The server "
            "decompresses it by itself."
        )
    return data


def _read_then_check(file: File, start: int, stop: int) -> bytes:
    """For a store that can't be asked for a certain version, such as a bucket on the hub."""
    try:
        store = _store(urls.scheme_of(file.url))
        return bytes(store.cat_file(file.url, start=start, end=stop, cache_type="none"))
    finally:
        if _version(_uncached_store(file.url).info(file.url)) != file.version:
            raise changed(file.name)


_READERS = {"s3": _read_s3, "gs": _read_gcs}


def call(url: str, name: str, action: Callable[[], Result]) -> Result | None:
    """Run `action` with retries, and return None if there is no such file.

    A library's error message is not passed on, as it may quote a signed request.
    """

    def attempt() -> Result | None:
        try:
            return action()
        except (BatchwellError, Transient):
            raise
        except ImportError:
            raise SpecError(
                f"The server lacks the library for {urls.scheme_of(url)}://. Install it with the extra [all]."
            ) from None
        except FileNotFoundError:
            return None
        except Exception as error:  # Each library has its own exception classes.
            kind = type(error).__name__
            if isinstance(error, ValueError) and "requester pays" in str(error).lower():
                raise AccessError(
                    f"The bucket of {name} makes its readers pay. If that is meant, set "
                    "FSSPEC_GS_REQUESTER_PAYS to the project to bill, where the server runs."
                ) from None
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


def _uncached_store(url: str) -> Any:
    store = _store(urls.scheme_of(url))
    store.invalidate_cache(url)
    return store


def describe(url: str, info: Info, roots: DataRoots) -> File:
    return File.undivided(roots.name_of(url), url, int(info["size"]), _version(info))


def _version(info: Info) -> str:
    # The hub serves a large file under the hash of its content, and not under that of its pointer in git.
    tags = (info["lfs"]["sha256"] if info.get("lfs") else None, *map(info.get, _VERSION_KEYS))
    return f"{info['size']}-" + str(next(filter(None, tags), "")).strip('"')


def _tag_of(file: File) -> str:
    return file.version.partition("-")[2]
