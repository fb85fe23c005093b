"""Fit the extents of Parquet files to their row groups.

A listing divides them by size alone. Where row groups are larger than an extent, as pyarrow writes them by
default, most extents are then empty, and an order that reads so many side by side would mix only a few.
"""

from msgspec.structs import replace

from batchwell_server.sources.extents import File, Listing


def sample_of(listing: Listing) -> File | None:
    """The file that speaks for all that are divided between row groups, if there are any."""
    divided = (file for file in listing.files if not file.single_chunk and file.extents > 1)
    return max(divided, key=lambda file: file.size, default=None)


def fit_to_row_groups(listing: Listing, row_group_bytes: int | None) -> Listing:
    """With extents that are at least two row groups of this size long. None: with each file as one."""

    def fit(file: File) -> File:
        least = 2 * row_group_bytes if row_group_bytes else file.size
        if file.single_chunk or least <= file.extent_bytes:
            return file
        return replace(file, extent_bytes=-(-file.size // max(file.size // least, 1)))

    return Listing(tuple(map(fit, listing.files)), listing.chunk_bytes, listing.excluded)
