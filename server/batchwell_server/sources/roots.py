"""The data roots: the folders and URLs under which a client may name files."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from batchwell.errors import AccessError, SpecError
from batchwell_server.sources import urls

_SCHEMES = ("s3", "gs", "hf", "http", "https")


class DataRoots:
    """Relative names start at the first root. `unrestricted` allows whatever the process can read."""

    def __init__(self, roots: Sequence[str], unrestricted: bool = False) -> None:
        self.roots = tuple(map(_read_root, roots or ["."]))
        self.unrestricted = unrestricted
        self._folders = [root for root in self.roots if not urls.scheme_of(root)]
        self._real_prefixes = [os.path.realpath(folder).rstrip("/") + "/" for folder in self._folders]
        self._prefixes = [folder.rstrip("/") + "/" for folder in self._folders] + self._real_prefixes

    def __repr__(self) -> str:
        return ", ".join(map(urls.public, self.roots))

    @property
    def redirects(self) -> tuple[str, ...] | None:
        """The URLs under which an HTTP redirect must stay. None allows any."""
        return None if self.unrestricted else tuple(filter(urls.is_web, self.roots))

    def resolve(self, name: str) -> str:
        """The absolute path or URL that a client's name, or glob, stands for."""
        if "\0" in name:
            raise SpecError("A file's name holds a NUL character. Remove it.")
        if "://" in name and "::" in name.replace("[::", "["):
            raise AccessError(
                "Chained URLs (with ::) are not read. Name the file itself: compression is detected."
            )
        if urls.scheme_of(name) == "file":
            name = _path_of(name)
        first = self.roots[0]
        if urls.scheme_of(name):
            if urls.has_login(name):
                raise AccessError(
                    "A URL in the spec holds a login. Credentials are the server's: put them in its "
                    "environment or its --data-root."
                )
            return self._resolve_url(name)
        if urls.scheme_of(first) and not os.path.isabs(name):
            path = "/".join(part for part in name.split("/") if part != ".")
            path = quote(path, safe="/*[]") if urls.is_web(first) else path
            return self._resolve_url(f"{urls.public(first).rstrip('/')}/{path}")
        return self._resolve_path(first, name)

    def follow(self, path: str, name: str) -> str:
        """Where a local path really leads, which must be inside the roots."""
        real = os.path.realpath(path)
        if not self.unrestricted and _below(real, self._real_prefixes) is None:
            raise self._refusal(name)
        return real

    def name_of(self, url: str) -> str:
        """A resolved path or URL, relative to its root."""
        if not urls.scheme_of(url):
            return _below(url, self._prefixes) or url
        _, name = urls.under_roots(url, self.roots) or ("", "")
        return name or urls.public(url)

    def is_top(self, url: str) -> bool:
        """Whether a resolved path or URL is a root, host, bucket or repository, and so has no siblings."""
        if not urls.scheme_of(url):
            return _below(url, self._prefixes) == ""
        return urls.under_roots(url, self.roots) == (url, "") or not urls.has_path(url)

    def local_folder(self, name: str) -> Path | None:
        """The folder that a tokenizer's name stands for, or None for a name on the hub."""
        if urls.scheme_of(name) == "file":
            name = _path_of(name)
        if "://" in name or "\0" in name:
            raise (SpecError if self.unrestricted else AccessError)(
                "A tokenizer can't be read from a URL. Pass its name on the hub, or a local folder "
                f"under the server's data roots ({self})."
            )
        is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or ".." in name.split("/")
        is_path &= "@" not in name or name.startswith(("/", "."))  # A revision may hold slashes.
        if not self._folders and not is_path:
            return None
        path = self._resolve_path(self._folders[0] if self._folders else os.getcwd(), name)
        if os.path.isdir(path):
            self._check_links(path, set())
            return Path(os.path.realpath(path))
        if is_path or os.path.isfile(path):
            raise SpecError(
                f'The tokenizer "{name}" is not a folder. Pass the folder that holds its files, under the '
                f"server's data roots ({self}), or its name on the hub."
            )
        return None

    def _check_links(self, folder: str, seen: set[str]) -> None:
        for parent, folders, files in os.walk(folder):
            for path in (os.path.join(parent, name) for name in folders + files):
                if os.path.islink(path) and (real := self.follow(path, self.name_of(path))) not in seen:
                    seen.add(real)
                    self._check_links(real, seen)

    def _resolve_path(self, start: str, name: str) -> str:
        path = os.path.join(start, os.path.expanduser(name) if self.unrestricted else name)
        real = self.follow(path, name)
        # A link keeps its own name, which may be the only one that tells the format.
        tidy = os.path.normpath(path)
        return tidy if os.path.realpath(tidy) == real else real

    def _resolve_url(self, url: str) -> str:
        if found := urls.under_roots(url, self.roots):
            return found[0]
        if not self.unrestricted:
            raise self._refusal(urls.public(url))
        return _read_root(url)

    def _refusal(self, name: str) -> AccessError:
        hint = " A revision needs a root of its own, unless it is a commit's 40 digits."
        return AccessError(
            f'"{name[:500]}" leads outside the server\'s data roots ({self}). Name a place under one of '
            "them, or start the server with another --data-root."
            + hint
            * (urls.scheme_of(name) == "hf" and "@" in name)
        )


def _read_root(root: str) -> str:
    scheme = urls.scheme_of(root)
    if scheme in ("", "file"):
        return os.path.abspath(os.path.expanduser(_path_of(root) if scheme else root))
    if scheme not in _SCHEMES:
        raise SpecError(f"{scheme}:// is not supported. Use a path, or one of: {'://, '.join(_SCHEMES)}://.")
    if urls.has_login(root) and not urls.is_web(root):
        raise SpecError(f"{urls.public(root)} can't take a login in its URL. Put it in the environment.")
    if urls.is_web(root) and not _has_host(root):
        raise SpecError("A URL has no valid host and port. In a password, write / ? # as %2F %3F %23.")
    return root


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and urls.has_login(url) == ("@" in parts.netloc)
    except ValueError:
        return False


def _path_of(url: str) -> str:
    return unquote(url[len("file://") :].removeprefix("localhost"))


def _below(path: str, prefixes: Sequence[str]) -> str | None:
    """The rest of `path` after the first folder that holds it. Each ends in a slash."""
    for prefix in prefixes:
        if (path + "/").startswith(prefix):
            return path[len(prefix) :]
    return None
