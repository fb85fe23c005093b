"""URLs: which lie under which, and how to show one without its secrets."""

import re
from collections.abc import Iterable
from itertools import product
from urllib.parse import unquote, urlsplit

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# A repository on the hub, and the commit, branch or tag that follows its name.
_HUB_REVISION = re.compile(
    r"(hf://(?:datasets/|spaces/|models/)?[^/@]+/[^/@]+)@(?:refs/(?:convert/[\w.-]+|pr/\d+)|\w[\w.%-]*)(?=/|$)"
)


def scheme_of(name: str) -> str:
    """Empty for a path."""
    match = _SCHEME.match(name)
    return match[1].lower() if match else ""


def is_web(url: str) -> bool:
    return scheme_of(url) in _DEFAULT_PORTS


def is_hub_repository(url: str) -> bool:
    return scheme_of(url) == "hf" and not url[len("hf://") :].startswith("buckets/")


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
    """The path from `root` down to `url`, or None unless every server would take `url` to lie there.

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

    A root on the hub that names no revision holds all of them.

    >>> under_roots("hf://datasets/org/name@v1.0/data/a.jsonl", ["hf://datasets/org/name/data"])
    ('hf://datasets/org/name@v1.0/data/a.jsonl', 'a.jsonl')
    """
    pinned = _HUB_REVISION.match(url)
    unpinned = [pinned[1] + url[pinned.end() :]] if pinned and ".." not in unquote(pinned[0]) else []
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
