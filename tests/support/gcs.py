"""A small imitation of Google Cloud Storage's JSON API on loopback, written from its documentation."""

import gzip
import json
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote

import fsspec
import pytest
from gcsfs.core import GCSFileSystem

from tests.support.loopback import Handler, Host


class _StorageHandler(Handler):
    def do_GET(self):
        bucket, (path, _, query) = self.server, self.path.partition("?")
        bucket.requests.append(self.path)
        options, name = dict(parse_qsl(query)), unquote(path.partition("/b/corpus/o")[2][1:])
        if bucket.requester_pays and "userProject" not in options:
            message = "Bucket is a requester pays bucket but no user project provided."
            return self._json({"error": {"code": 400, "message": message}}, 400)
        if not name:
            return self._list(options.get("prefix", ""))
        data, entry = bucket.objects.get(name, (b"", {}))
        if not entry or options.get("generation", entry["generation"]) != entry["generation"]:
            return self._json({"error": {"code": 404, "message": "No such object"}}, 404)
        if options.get("alt") != "media":
            return self._json(entry)
        if "contentEncoding" not in entry:
            return self.answer_range(data, {})
        if bucket.always_decompresses or "gzip" not in self.headers.get("Accept-Encoding", ""):
            return self.answer(200, gzip.decompress(data))
        self.answer_range(data, {"Content-Encoding": "gzip"})

    def _list(self, prefix):
        rests = [name[len(prefix) :] for name in self.server.objects if name.startswith(prefix)]
        items = [self.server.objects[prefix + rest][1] for rest in rests if "/" not in rest]
        folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in rests if "/" in rest})
        self._json({"kind": "storage#objects", "items": items, "prefixes": folders})

    def _json(self, value, status=200):
        self.answer(status, json.dumps(value).encode())


class Bucket(Host):
    """The bucket "corpus". It keeps only the latest generation of an object."""

    def __init__(self):
        super().__init__(_StorageHandler)
        self.objects, self.requests, self.generation = {}, [], 0
        self.requester_pays = self.always_decompresses = False

    def put(self, name, data, **metadata):
        self.generation += 1
        entry = {"name": name, "bucket": "corpus", "size": str(len(data)), "generation": str(self.generation)}
        self.objects[name] = data, entry | metadata


@contextmanager
def gcs_bucket():
    """A bucket that `gs://corpus` leads to in this process. gcsfs needs no credentials for it."""
    with Bucket() as bucket, pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": bucket.url})
        # Its subclass would ask Google over gRPC what kind of bucket this is.
        fsspec.register_implementation("gs", GCSFileSystem, clobber=True)
        yield bucket
