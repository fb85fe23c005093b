"""Fit the extents of Parquet files to their row groups.

A listing divides the files by size alone. If row groups are larger than an extent, as pyarrow writes them by
default, most extents are empty. An order that reads many extents side by side would then mix only a few.
"""

from msgspec.structs import replace

from batchwell_server.sources.extents import File, Listing


def sample_of(listing: Listing) -> File | None:
    """The largest of the files that are divided at row groups. Its row group size is assumed for them all."""
    divided = (file for file in listing.files if not file.single_chunk and file.extents > 1)
    return max(divided, key=lambda file: file.size, default=None)


def fit_to_row_groups(listing: Listing, row_group_bytes: int | None) -> Listing:
    """Enlarge the extents to at least two row groups of this size. With None, each file is one extent."""

    def fit(file: File) -> File:
        least = 2 * row_group_bytes if row_group_bytes else file.size
        if file.single_chunk or least <= file.extent_bytes:
            return file
        return replace(file, extent_bytes=-(-file.size // max(file.size // least, 1)))

    return Listing(tuple(map(fit, listing.files)), listing.chunk_bytes, listing.excluded)
