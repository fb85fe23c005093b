"""Packing with a processor has its own method, on which saved positions depend."""

import hashlib

from batchwell import BatchDataset
from tests.support.images import TinyVlm, records, save_parquet


def test_the_rows_of_packed_images_are_pinned(server, folder):
    path = save_parquet(folder / "chats.parquet", records([1, 2, 0, 1] * 30))
    spec = {"task": "sft", "layout": "pack", "max_length": 512, "batch_size": 1, "processor": True}
    batches = BatchDataset(
        server.address, data=path, tokenizer=TinyVlm("qwen2_5_vl", folder / "m").folder, **spec
    )
    rows = [[origin.record for origin in batch.info.origins] for batch in batches]
    assert (len(rows), hashlib.sha256(repr(rows).encode()).hexdigest()[:16]) == (27, "f8d10b8baf90fbfa")
