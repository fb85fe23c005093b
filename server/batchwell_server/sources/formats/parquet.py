"""Parquet. A row group belongs to the extent that holds its first byte, and only needed columns are read."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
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
from batchwell_server.sources.limits import MAX_RECORD_BYTES

_BUFFER_BYTES = 256 << 10
_MAX_BATCH_ROWS = 512
# Row groups whose rows are this large, as with images, wait on disk if they have at most so many bytes.
_HEAVY_ROW_BYTES, _MAX_SPILL_BYTES = 32 << 10, 256 << 20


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
                decoded = table.iter_batches(rows, [index], columns, use_threads=False)
                if (
                    row_bytes >= _HEAVY_ROW_BYTES
                    and _BUFFER_BYTES < row_bytes * group_rows <= _MAX_SPILL_BYTES
                ):
                    decoded = decoded if scan.is_sample else _from_disk(decoded)
                for batch in decoded:
                    stop = start + len(batch)
                    yield ColumnBatch(batch, {name: filled[name][start:stop] for name in others}, total_rows)
                    start = stop

        yield from read_blocks(scan, batches(), names, first)


def _from_disk(decoded: Iterator[Any]) -> Iterator[Any]:
    """The same record batches, from a temporary file, or from memory if the disk has no room.

    An open reader would hold a whole page, which has up to 1,024 rows however large they are. Hundreds of
    readers are open at once.
    """
    import pyarrow as pa

    batches: Any = list(decoded)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile())
            with pa.ipc.new_stream(file, batches[0].schema) as writer:
                writer.write_table(pa.Table.from_batches(batches))
            file.seek(0)
            batches = pa.ipc.open_stream(file)
        except OSError:
            with suppress(OSError):  # Closing tries to write again.
                stack.close()
        yield from batches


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
