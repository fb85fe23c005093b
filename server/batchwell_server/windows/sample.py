"""Samples a source's records for the partial pass that a fractional `epochs` asks for."""

import numpy as np

from batchwell_server.core.arrays import Ints, restart_positions
from batchwell_server.core.counts import origins_of
from batchwell_server.core.randomness import bits, derive
from batchwell_server.windows.content import Content


def sampled_origins(content: Content, share: float, seed: int, is_whole_source: bool) -> Ints:
    """Return the origin numbers of the sampled records.

    The sample is the same in every epoch, and a larger share includes the records of a smaller one. If the
    source is a single window, the share is rounded to the nearest record. Otherwise it is taken from each
    chunk, and rounded up or down at random.
    """
    origins, firsts = np.unique(origins_of(content.examples), return_index=True)
    chunks = np.searchsorted(np.cumsum(content.chunk_examples), firsts, side="right")
    # The salt comes from the file's name and not its index, so that adding or removing a file doesn't change
    # the sample of the others.
    salts = np.array([derive(0, chunk.file_name) >> 1 for chunk in content.chunks], np.int64)
    lots = bits(derive(seed, "sample"), salts[chunks] ^ content.examples.records[firsts])
    if is_whole_source:
        return origins[np.argsort(lots)[: max(round(share * len(origins)), int(share > 0))]]
    by_lot, sizes = np.lexsort((lots, chunks)), np.unique(chunks, return_counts=True)[1]
    lowest = (lots[by_lot[np.cumsum(sizes) - sizes]] >> np.uint64(1)).astype(np.int64)
    rounding = bits(derive(seed, "rounding"), lowest) / 2.0**64
    return origins[by_lot][restart_positions(sizes) < np.floor(share * sizes + rounding).repeat(sizes)]
