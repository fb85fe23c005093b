"""Entries as objects in S3 or Google Cloud Storage, through fsspec, with the server's own credentials."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from batchwell_server.store.backend import file_name, group_of

Result = TypeVar("Result")

LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}

# A healthy object store fails a request now and then.
_RETRY_PAUSES = (0.05, 0.25)


class ObjectBackend:
    threads = 32
    batch_size = 1

    def __init__(self, scheme: str, path: str) -> None:
        self._scheme = scheme
        self._url = f"{scheme}://{path}"
        self._lock = threading.Lock()
        self._filesystem: Any = None

    def __str__(self) -> str:
        return self._url

    def read(self, key: str) -> bytes | None:
        try:
            return self._call(lambda filesystem: bytes(filesystem.cat_file(self._url_of(key))))
        except FileNotFoundError:
            return None

    def write(self, key: str, data: bytes) -> None:
        self._call(lambda filesystem: filesystem.pipe_file(self._url_of(key), data))

    def touch(self, key: str) -> bool:
        """Only checks that it exists, since an object has no time of last use."""
        return self._exists(self._url_of(key))

    def may_have_group(self, group: str) -> bool:
        return self._exists(self._url_of_group(group))

    def explain(self, error: Exception) -> str:
        # A library's error message may quote a signed request, so only its type is shown.
        return (
            f"{type(error).__name__}. Check that the bucket exists and can be reached, "
            "and that the server's credentials may list, read and write it."
        )

    def finish(self) -> None:
        pass

    def _url_of_group(self, group: str) -> str:
        return f"{self._url}/batchwell-store/{file_name(group)}"

    def _url_of(self, key: str) -> str:
        return f"{self._url_of_group(group_of(key))}/{file_name(key)}"

    def _exists(self, url: str) -> bool:
        try:
            self._call(lambda filesystem: filesystem.info(url))
        except FileNotFoundError:
            return False
        return True

    def _call(self, action: Callable[[Any], Result]) -> Result:
        for pause in _RETRY_PAUSES:
            try:
                return action(self._connect())
            except (FileNotFoundError, PermissionError):
                raise
            except Exception:  # Each library has its own exception classes.
                time.sleep(pause)
        return action(self._connect())

    def _connect(self) -> Any:
        """Connect on first use, since the import is slow and the search for credentials may hang."""
        with self._lock:
            if self._filesystem is None:
                options = {"use_listings_cache": False, "skip_instance_cache": True}
                is_s3 = self._scheme == "s3"
                self._filesystem = self._s3(options) if is_s3 else fsspec.filesystem(self._scheme, **options)
            return self._filesystem

    def _s3(self, options: dict[str, bool]) -> Any:
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # botocore and s3fs would each multiply the number of tries.
        settings = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 2 * self.threads}
        # With a higher `max_concurrency`, s3fs asks for an object's size before each read.
        filesystem = fsspec.filesystem(
            "s3", config_kwargs=settings | configured, max_concurrency=1, **options
        )
        filesystem.retries = 1
        filesystem.connect()
        return filesystem
