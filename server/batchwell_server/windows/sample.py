"""The share of a source's records that a fraction of `epochs` asks for."""

import numpy as np

from batchwell_server.core.arrays import Ints, restart_positions
from batchwell_server.core.counts import origins_of
from batchwell_server.core.randomness import bits, derive
from batchwell_server.windows.content import Content


def sampled_origins(content: Content, share: float, seed: int, is_whole_source: bool) -> Ints:
    """The same records in every epoch, and a larger share holds a smaller one.

    A source of one window gives its share to the record. A larger one gives each chunk's, rounded at random.
    """
    origins, firsts = np.unique(origins_of(content.examples), return_index=True)
    chunks = np.searchsorted(np.cumsum(content.chunk_examples), firsts, side="right")
    # By the file's name and not its index, so that a file more or less leaves the others' share as it is.
    salts = np.array([derive(0, chunk.file_name) >> 1 for chunk in content.chunks], np.int64)
    lots = bits(derive(seed, "sample"), salts[chunks] ^ content.examples.records[firsts])
    if is_whole_source:
        return origins[np.argsort(lots)[: max(round(share * len(origins)), int(share > 0))]]
    by_lot, sizes = np.lexsort((lots, chunks)), np.unique(chunks, return_counts=True)[1]
    lowest = (lots[by_lot[np.cumsum(sizes) - sizes]] >> np.uint64(1)).astype(np.int64)
    rounding = bits(derive(seed, "rounding"), lowest) / 2.0**64
    return origins[by_lot][restart_positions(sizes) < np.floor(share * sizes + rounding).repeat(sizes)]
