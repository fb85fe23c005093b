"""Which chunks each window of a source holds. No order touches a record or a token."""

from collections.abc import Sequence

from batchwell_server.core.randomness import derive
from batchwell_server.core.spec import Spec
from batchwell_server.orders.changed_files import ChangedFiles
from batchwell_server.orders.legacy import LegacyOrder
from batchwell_server.orders.order import ExtentSize, Order
from batchwell_server.orders.stratified import FIRST_WINDOW_BYTES, StratifiedOrder, long_chunk_sizes
from batchwell_server.sources.extents import ChunkSizes, Listing
from batchwell_server.sources.pin import EarlierPass


def chunk_sizes(spec: Spec, listing: Listing) -> ChunkSizes:
    """The chunk sizes for extents that hold several chunks."""
    return ChunkSizes(listing.chunk_bytes) if spec.is_legacy else long_chunk_sizes(listing.chunk_bytes)


def needs_indexing(spec: Spec) -> bool:
    return spec.order == "global" and spec.shuffle


def open_order(
    spec: Spec,
    listing: Listing,
    salt: int,
    halvings: int,
    known: Sequence[ExtentSize] | None,
    earlier: EarlierPass | None = None,
) -> Order:
    """`salt` and `halvings` come from the position. `known` is for "global", with one per long extent."""
    if earlier:
        sizes = None if earlier.known is None else [ExtentSize(*one) for one in earlier.known]
        begun = open_order(spec, earlier.outline.listing(listing.chunk_bytes), salt, halvings, sizes)
        return ChangedFiles(open_order(spec, listing, salt, halvings, known), begun, earlier)
    key = derive(spec.seed, "source", salt) if salt else derive(spec.seed)
    if spec.is_legacy:
        return LegacyOrder(listing, key, spec.shuffle_window, spec.shuffle)
    window_bytes = max(spec.shuffle_window >> halvings, 2 * listing.chunk_bytes)
    if not spec.shuffle:
        # Unshuffled, it reads the files in order.
        return LegacyOrder(listing, key, window_bytes, shuffle=False)
    # "global" has a slow start anyway, so its first window has the full size, which mixes better.
    first_bytes = (
        window_bytes if needs_indexing(spec) else max(FIRST_WINDOW_BYTES >> halvings, listing.chunk_bytes)
    )
    return StratifiedOrder(listing, key, window_bytes, first_bytes, known)
