"""Folders and globs, the same in every place.

fsspec's `glob` can't be used: it lists whole trees before it matches, and includes hidden files.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

Node = TypeVar("Node")

_MATCHED: set[tuple[str, ...]] = {()}


def has_wildcard(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def split_glob(url: str) -> tuple[str, list[str]]:
    """The folder above the first wildcard, and the pattern's segments from there on.

    >>> split_glob("s3://bucket/data/*/part-?.jsonl")
    ('s3://bucket/data', ['*', 'part-?.jsonl'])
    """
    segments = url.rstrip("/").split("/")
    first = next((at for at in range(3, len(segments)) if has_wildcard(segments[at])), len(segments))
    return "/".join(segments[:first]), segments[first:]


def walk(
    folder: Node,
    pattern: Sequence[str],
    children: Callable[[Node, Callable[[str], bool]], Iterable[tuple[str, Node, bool]]],
) -> Iterator[Node]:
    """The files under whatever the pattern matches.

    `children` gives the name, the node and whether it is a folder, for each wanted name in a folder.
    """

    def visit(node: Node, rests: set[tuple[str, ...]]) -> Iterator[Node]:
        after: dict[str, set[tuple[str, ...]]] = {}

        def wanted(name: str) -> bool:
            if left := _advance(rests, name):
                after[name] = left
            return bool(left)

        for name, child, is_folder in children(node, wanted):
            if is_folder:
                yield from visit(child, after[name])
            elif () in after[name]:
                yield child

    return visit(folder, {tuple(pattern)})


def _advance(rests: set[tuple[str, ...]], name: str) -> set[tuple[str, ...]]:
    """What remains of each pattern below `name`. An empty pattern has matched, and takes all below it."""
    hidden = name.startswith((".", "__MACOSX")) or name == "_temporary"
    if rests == _MATCHED:
        return set() if hidden else rests
    after = set()
    for rest in rests:
        while rest and rest[0] == "**":
            after |= set() if hidden else {rest}
            rest = rest[1:]
        if not rest:
            after |= set() if hidden else {rest}
        elif name == rest[0] or (fnmatchcase(name, rest[0]) and (not hidden or rest[0][0] == name[0])):
            after.add(rest[1:])
    return after
