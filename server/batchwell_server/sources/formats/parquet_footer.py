"""Find which rows of a Parquet file have values in unread columns, mostly from the footer's statistics."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from batchwell_server.core.arrays import Bools
from batchwell_server.sources.formats.columnar import find_filled

# At most this much of a row group is read just to count values.
_MAX_COUNTED_BYTES = 256 << 10


def leaves_of(group: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    """By column, the footer's entries for its parts in a row group. A nested column may have several."""
    leaves: dict[str, list[Any]] = {name: [] for name in names}
    for leaf in map(group.column, range(group.num_columns)):
        name = leaf.path_in_schema
        while name not in leaves and "." in name:
            name = name.rpartition(".")[0]
        leaves.setdefault(name, []).append(leaf)
    return leaves


def filled_in_group(
    table: Any, index: int, leaves: dict[str, list[Any]], columns: Sequence[str]
) -> dict[str, Bools]:
    """For each column, which rows have a value.

    This is exact unless a column is large and has gaps. Its values are then assumed to be in the first rows.
    """
    import pyarrow as pa

    rows = table.metadata.row_group(index).num_rows
    filled, room = {}, _MAX_COUNTED_BYTES
    for name in columns:
        count, is_exact = _count_values(leaves[name], rows)
        filled[name] = np.arange(rows) < count
        size = sum(leaf.total_uncompressed_size for leaf in leaves[name])
        if not is_exact and size <= room:
            room -= size
            # Ignore damage in a column that is not needed.
            with suppress(pa.ArrowException, OSError):
                column = table.read_row_group(index, [name], use_threads=False).column(0)
                if len(column) == rows:
                    filled[name] = np.concatenate(list(map(find_filled, column.chunks)))
    return filled


def _count_values(leaves: list[Any], rows: int) -> tuple[int, bool]:
    """An upper bound on the rows with a value, and whether it is known that all rows or none have one."""
    most = 0
    for leaf in leaves:
        statistics = leaf.statistics
        if statistics is None or not statistics.has_null_count:
            most = rows
            continue
        is_text = leaf.physical_type == "BYTE_ARRAY"
        bounded = is_text and statistics.has_min_max
        if bounded and not statistics.max_raw:
            continue
        if not statistics.null_count and (not is_text or (bounded and statistics.min_raw)):
            return rows, True
        # An empty list counts as one null.
        most = max(most, min(leaf.num_values - statistics.null_count, rows))
    return most, most == 0
