"""Parquet. A row group belongs to the extent that holds its first byte, and only needed columns are read."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from batchwell_server.sources.content import Stored
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import oversized
from batchwell_server.sources.formats.blocks import Block, Scan
from batchwell_server.sources.formats.columnar import (
    ColumnBatch,
    divide_columns,
    needed_columns,
    opened,
    read_blocks,
)
from batchwell_server.sources.formats.parquet_footer import filled_in_group, leaves_of
from batchwell_server.sources.formats.spill import spill, spill_room
from batchwell_server.sources.limits import MAX_RECORD_BYTES

_BUFFER_BYTES = 256 << 10
_MAX_BATCH_ROWS = 512
# A row group may wait on disk if its rows are this large, as with images, and it has at most so many pages.
_HEAVY_ROW_BYTES, _FEW_PAGES = 32 << 10, 10


def read(scan: Scan) -> Iterator[Block]:
    import pyarrow.parquet as pq

    with opened(scan, "Parquet") as source:
        footer = pq.read_metadata(source) if scan.form.compression else _footer(scan.extent.file)
        table = pq.ParquetFile(
            source,
            metadata=footer,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        names = table.schema_arrow.names
        needed = needed_columns(scan, names)
        columns, others = divide_columns(scan, names)
        groups, first = _row_groups(scan, footer)
        total_rows = sum(footer.row_group(index).num_rows for index in groups)

        def batches() -> Iterator[ColumnBatch]:
            for index in groups:
                leaves = leaves_of(footer.row_group(index), names)
                group_rows = footer.row_group(index).num_rows
                if _row_bytes(leaves, needed, group_rows) > MAX_RECORD_BYTES:
                    raise oversized(f"{scan.name}, row group {index + 1}")
                row_bytes = _row_bytes(leaves, columns, group_rows)
                rows = min(_BUFFER_BYTES // row_bytes + 1, _MAX_BATCH_ROWS)
                filled, start = filled_in_group(table, index, leaves, others), 0
                decode = partial(table.iter_batches, rows, [index], columns, use_threads=False)
                is_heavy = row_bytes >= _HEAVY_ROW_BYTES and group_rows > rows and not scan.is_sample
                read_leaves = [leaf for column in columns for leaf in leaves[column]]
                for batch in _heavy_batches(decode, source, read_leaves) if is_heavy else decode():
                    stop = start + len(batch)
                    yield ColumnBatch(batch, {name: filled[name][start:stop] for name in others}, total_rows)
                    start = stop

        yield from read_blocks(scan, batches(), names, first)


def _heavy_batches(decode: Callable[[], Iterator[Any]], source: Any, leaves: list[Any]) -> Iterator[Any]:
    """The record batches of a row group, from a temporary file if its pages are large.

    An open reader would hold a whole page, which has up to 1,024 rows however large they are, and hundreds of
    readers are open at once. With small pages, the first rows must not wait for all the others.
    """
    if not isinstance(source, Stored) or sum(leaf.total_uncompressed_size for leaf in leaves) > spill_room():
        return decode()
    before, decoded = source.bytes_read, decode()
    if (first := next(decoded, None)) is None:
        return decoded
    batches = chain(iter([first]), decoded)
    if (source.bytes_read - before) * _FEW_PAGES < sum(leaf.total_compressed_size for leaf in leaves):
        return batches
    return spill(batches, first.schema) or decode()


def row_group_bytes(file: File) -> int | None:
    """The mean stored size of the file's row groups. None if it has just one, or is no Parquet file."""
    import pyarrow as pa

    with suppress(pa.ArrowException, OSError):  # The error is reported when the file is read.
        if (groups := _footer(file).num_row_groups) > 1:
            return int(file.size // groups)
    return None


@lru_cache(maxsize=16)
def _footer(file: File) -> Any:
    import pyarrow.parquet as pq

    return pq.read_metadata(Stored(file, shared=True))


def _row_groups(scan: Scan, footer: Any) -> tuple[list[int], int]:
    """The extent's row groups, and the number of rows before them."""
    groups, rows_before, start = [], 0, 0
    for index in range(footer.num_row_groups):
        group = footer.row_group(index)
        if group.num_rows and group.num_columns:
            first = group.column(0)
            # Keep the offsets rising and inside the file, so that each group belongs to exactly one extent
            # even if the footer is wrong.
            start = max(start, first.dictionary_page_offset or first.data_page_offset)
            start = min(start, scan.extent.file.size - 1)
            if start < scan.extent.start:
                rows_before += group.num_rows
            elif start < scan.extent.stop:
                groups.append(index)
    return groups, rows_before


def _row_bytes(leaves: dict[str, list[Any]], columns: list[str], rows: int) -> int:
    total = sum(leaf.total_uncompressed_size for column in columns for leaf in leaves[column])
    return max(int(total // rows), 1)
