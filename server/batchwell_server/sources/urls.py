"""URLs: whether one lies under another, and how to show one without its secrets."""

import re
from collections.abc import Iterable
from itertools import product
from urllib.parse import unquote, urlsplit

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# A repository on the hub, and the commit that follows its name.
_HUB_COMMIT = re.compile(r"(hf://(?:datasets/|spaces/|models/)?[^/@]+/[^/@]+)@[0-9a-f]{40}(?=/|$)")


def scheme_of(name: str) -> str:
    """Empty for a path."""
    match = _SCHEME.match(name)
    return match[1].lower() if match else ""


def is_web(url: str) -> bool:
    return scheme_of(url) in _DEFAULT_PORTS


def is_hub_repository(url: str) -> bool:
    return scheme_of(url) == "hf" and not url[len("hf://") :].startswith("buckets/")


def has_path(url: str) -> bool:
    """Whether it names more than a host, a bucket or a repository.

    >>> has_path("s3://bucket"), has_path("hf://datasets/org/name"), has_path("hf://datasets/org/name/data")
    (False, False, True)
    """
    scheme, host, *path = _segments(url)
    if scheme != "hf":
        return bool(path)
    return len(path) > (2 if host in ("datasets", "spaces", "models", "buckets") else 1)


def has_login(url: str) -> bool:
    return "@" in url.split("/")[2]


def public(name: str) -> str:
    """A path or URL without login and query.

    >>> public("https://me:secret@host/data?signature=secret")
    'https://host/data'
    """
    if not scheme_of(name):
        return name
    return re.sub(r"://[^/]*@", "://", re.split("[?#]", name)[0] if is_web(name) else name, count=1)


def below(url: str, root: str) -> str | None:
    """The path of `url` below `root`, or None if any server might resolve `url` to a place outside it.

    >>> below("s3://bucket/data/a/b.jsonl", "s3://bucket/data"), below("s3://bucket/data2", "s3://bucket/data")
    ('a/b.jsonl', None)
    """
    inner, outer = _segments(url), _segments(root)
    # Some software decodes twice, drops white space, or ends a segment at a backslash or a semicolon.
    path = re.sub(r"[\0- ]", "", unquote(unquote("/".join(inner[2:]))))
    if inner[: len(outer)] != outer or ".." in re.split(r"[/\\;]", path):
        return None
    return "/".join(inner[len(outer) :])


def under_roots(url: str, roots: Iterable[str]) -> tuple[str, str] | None:
    """`url` with the login and the query of the root that holds it, and its path below that root.

    A root on the hub that names no revision also holds its commits, but no branch, tag or pull request: what
    those give can change, and anybody can open a pull request.

    >>> under_roots(f"hf://datasets/org/name@{'0' * 40}/data/a.jsonl", ["hf://datasets/org/name/data"])[1]
    'a.jsonl'
    """
    pinned = _HUB_COMMIT.match(url)
    unpinned = [pinned[1] + url[pinned.end() :]] if pinned else []
    for spelling, root in product([url, *unpinned], roots):
        if scheme_of(root) and (name := below(spelling, root)) is not None:
            if is_web(url):
                given, own = urlsplit(url), urlsplit(root)
                query = "&".join(dict.fromkeys(filter(None, f"{own.query}&{given.query}".split("&"))))
                url = given._replace(netloc=own.netloc, query=query).geturl()
            return url, name
    return None


def _segments(url: str) -> list[str]:
    scheme = scheme_of(url)
    host, *path = public(url)[len(scheme) + 3 :].split("/")
    if is_web(url):
        host, path = host.lower().removesuffix(_DEFAULT_PORTS[scheme]), list(map(unquote, path))
    return [scheme, host, *filter(None, path)]
