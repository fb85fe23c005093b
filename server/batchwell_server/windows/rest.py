"""Carries a window's undelivered examples over to the new version of the window, after its files changed."""

import zlib
from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from batchwell_server.core.examples import Examples
from batchwell_server.windows.content import Content
from batchwell_server.windows.leftover import FIRST, SKIP, Rest, digest_as_read

# The size limit of a `Rest`. It is part of every step's position until the window ends.
_MAX_BYTES = 192 << 10


def rest_in(new: Content, old: Content, left: Examples) -> Rest | None:
    """Describe which examples of `new` are undelivered, or return None if that takes too many bytes.

    `left` is what `without_given` returns for `old`. An example is the same in both windows if it has the
    same file and ids. Any other example of `new` counts as not delivered.
    """
    places = {identity: number for number, identity in enumerate(_identities(new))}
    moved = np.array([places.get(identity, -1) for identity in _identities(old)], np.int64)
    begun = np.zeros(len(new.examples), bool)
    begun[moved[moved >= 0]] = True
    stretches = np.zeros((3, 0), "<u4")
    if len(left):
        firsts, lengths = left.values[FIRST], left.tokens.lengths
        owners, is_whole = moved[firsts], lengths == old.examples.tokens.lengths[firsts]
        begun[owners[is_whole & (owners >= 0)]] = False
        stretches = np.array([owners, left.values[SKIP], lengths])[:, ~is_whole & (owners >= 0)].astype("<u4")
    packed = zlib.compress(np.packbits(begun).tobytes()), zlib.compress(stretches.tobytes())
    return Rest(*packed, digest_as_read(new.examples)) if sum(map(len, packed)) <= _MAX_BYTES else None


def _identities(content: Content) -> Iterator[Hashable]:
    examples = content.examples
    seen: Counter[Hashable] = Counter()
    parts = [
        np.split(part.flat("ids").astype(np.uint32), part.lengths.cumsum()[:-1]) for part in examples.parts
    ]
    for name, *ids in zip(content.file_names(), *parts, strict=True) if len(examples) else ():
        identity = (name, *(one.tobytes() for one in ids))
        yield identity, seen[identity]
        seen[identity] += 1
