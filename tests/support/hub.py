"""A small imitation of the Hugging Face hub on loopback, which counts requests and bytes.

It has one dataset, `org/name`. As on the hub, a large file is a redirect to a signed link on a second host,
and a small one a redirect to its commit.
"""

import hashlib
import json
import re
from collections import Counter
from functools import partial
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote

from tests.support.loopback import Handler, Host

ROOT = "hf://datasets/org/name"
_PAGE_ENTRIES = 1000
_SMALL_SUFFIXES = (".md", ".csv")

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(api/resolve-cache/)?datasets/([^/]+/[^/]+)/(?:resolve/)?([^/]+)/(.+)")


class Blob(NamedTuple):
    data: bytes
    git_id: str
    # Only of a large file, for which git holds a pointer.
    sha256: str | None


class _HubHandler(Handler):
    def do_GET(self):
        hub, (path, _, query) = self.server, self.path.partition("?")
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        if not (api or file):
            return self.answer(404)
        hub.calls["api" if api else "resolve"] += 1
        if hub.faults:
            return self.answer(hub.faults.pop(0))
        repository, revision = (api[1], api[3] or "main") if api else (file[2], file[3])
        allowed = not hub.token or self.headers.get("Authorization") == f"Bearer {hub.token}"
        if repository != "org/name" or (hub.private and not allowed):
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get(unquote(revision), revision)
        if commit not in hub.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if file and not allowed:
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if file:
            return self._resolve(commit, unquote(file[4]), is_final=bool(file[1]))
        entries = _entries(hub.commits[commit])
        if api[2] == "tree":
            return self._list(entries, unquote(api[4]), int(parse_qs(query).get("cursor", [0])[0]))
        if api[2] == "paths-info":
            return self._json([entries[name] for name in parse_qs(form)["paths"] if name in entries])
        self._json({"id": repository, "sha": commit})

    do_HEAD = do_POST = do_GET

    def _json(self, value, headers=None):
        self.answer(200, json.dumps(value).encode(), headers)

    def _list(self, entries, folder, first):
        inside = [entry for name, entry in entries.items() if name.rpartition("/")[0] == folder]
        if folder and not inside:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        stop = first + _PAGE_ENTRIES
        link = f'<{self.server.url}{self.path.partition("?")[0]}?cursor={stop}>; rel="next"'
        self._json(inside[first:stop], {"Link": link} if stop < len(inside) else {})

    def _resolve(self, commit, name, is_final):
        hub = self.server
        if not (blob := hub.commits[commit].get(name)):
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{blob.git_id}"'}
        if blob.sha256:
            link = f"{hub.downloads.url}/{blob.sha256}?signature={hub.signature}"
            linked = {"X-Linked-ETag": f'"{blob.sha256}"', "X-Linked-Size": len(blob.data), "Location": link}
            self.answer(302, headers=headers | linked)
        elif is_final or not hub.redirects_small_files:
            self.answer_range(blob.data, headers)
        else:
            link = f"/api/resolve-cache/datasets/org/name/{commit}/{quote(name)}"
            self.answer(307, headers=headers | {"Location": link})


class _DownloadHandler(Handler):
    def __init__(self, hub, *arguments):
        self.hub = hub
        super().__init__(*arguments)

    def do_GET(self):
        self.hub.calls["download"] += 1
        sha256, _, signature = self.path[1:].partition("?signature=")
        if signature != str(self.hub.signature) or "Authorization" in self.headers:
            return self.answer(403)
        self.answer_range(self.hub.large[sha256], {})


class Hub(Host):
    """With a `token` the dataset is gated, or else `private`. Each request uses up a status in `faults`.

    Raising `signature` makes the download links so far expire.
    """

    def __init__(self):
        super().__init__(_HubHandler)
        self.downloads = Host(partial(_DownloadHandler, self))
        self.commits, self.branches, self.large = {}, {}, {}
        self.token, self.private, self.faults, self.signature = None, False, [], 0
        self.redirects_small_files = True
        self.calls = Counter()

    def __enter__(self):
        self.downloads.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.downloads.__exit__()
        super().__exit__()

    @property
    def all_sent(self):
        return self.sent + self.downloads.sent

    def reset_counts(self):
        self.calls.clear()
        self.sent = self.downloads.sent = 0

    def commit(self, folder, branch="main"):
        """Publish the folder's files, and give the commit's id."""
        files = {}
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            data = path.read_bytes()
            sha256 = None if path.suffix in _SMALL_SUFFIXES else hashlib.sha256(data).hexdigest()
            git_id = hashlib.sha1(sha256.encode() if sha256 else data).hexdigest()
            files[str(path.relative_to(folder))] = Blob(data, git_id, sha256)
            self.large[sha256] = data
        commit = self.branches[branch] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit


def _entries(files):
    """By path, what the hub tells of each file and folder."""
    entries = {}
    for name, blob in files.items():
        entries[name] = {"type": "file", "path": name, "size": len(blob.data), "oid": blob.git_id}
        if blob.sha256:
            entries[name]["lfs"] = {"oid": blob.sha256, "size": len(blob.data), "pointerSize": 134}
        while name := name.rpartition("/")[0]:
            entries[name] = {"type": "directory", "path": name, "size": 0, "oid": "0" * 40}
    return entries
