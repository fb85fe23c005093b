"""Arrow IPC, as a file (Feather) or as a stream, which is what `datasets` saves."""

import io
from collections.abc import Iterator

from batchwell_server.sources.formats.blocks import Block, Scan
from batchwell_server.sources.formats.columnar import (
    ColumnBatch,
    divide_columns,
    find_filled,
    opened,
    read_blocks,
)


def read(scan: Scan) -> Iterator[Block]:
    import pyarrow as pa

    with opened(scan, "Arrow") as source:
        is_file = source.read(6) == b"ARROW1"
        size = source.seek(0, io.SEEK_END)
        source.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source, options=options)
        names = reader.schema.names
        columns, others = divide_columns(scan, names)

        def batches() -> Iterator[ColumnBatch]:
            rows = 0
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                needed = batch.select(columns)
                needed.validate(full=True)  # Offsets come straight from the file, and may point anywhere.
                batch.validate()
                filled = {name: find_filled(batch.column(names.index(name))) for name in others}
                rows += len(batch)
                yield ColumnBatch(needed, filled, rows * size / source.tell())

        yield from read_blocks(scan, batches(), names)
