"""How the same work is done without batchwell. Each function sets up one pass and gives it back, to be timed.

A pass returns the real tokens that it delivered. The peers for text give only `input_ids`.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

from benchmarks.corpora import BATCH_SIZE, CHATS, MAX_LENGTH, MLM, TEXT

Pass = Callable[[], int]
Columns = dict[str, list[Any]]

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
datasets.disable_progress_bars()


def streamed_text(path: Path, scratch: Path, workers: int) -> Pass:
    rows = partial(_text_rows, new_tokenizer(TEXT))
    stream = _stream(path, scratch, workers).map(rows, batched=True, remove_columns=_columns(path))
    return partial(_slots, DataLoader(stream.with_format("torch"), BATCH_SIZE, num_workers=workers))


def streamed_chats(path: Path, scratch: Path, workers: int) -> Pass:
    tokenizer = new_tokenizer(CHATS)
    rows = partial(_chat_rows, tokenizer)
    stream = _stream(path, scratch, workers).map(rows, batched=True, remove_columns=_columns(path))
    collator = DataCollatorForSeq2Seq(tokenizer)
    return partial(_attended, DataLoader(stream, BATCH_SIZE, collate_fn=collator, num_workers=workers))


def arrow_chats(path: Path, scratch: Path, workers: int) -> Pass:
    tokenizer = new_tokenizer(CHATS)
    prepared = _prepare(path, scratch / "arrow-chats", partial(_chat_rows, tokenizer))
    return partial(_attended, _shuffled(prepared, workers, DataCollatorForSeq2Seq(tokenizer)))


def arrow_mlm(path: Path, scratch: Path, workers: int) -> Pass:
    tokenizer = new_tokenizer(MLM)
    prepared = _prepare(path, scratch / "arrow-mlm", partial(_mlm_rows, tokenizer))
    return partial(_attended, _shuffled(prepared, workers, DataCollatorForLanguageModeling(tokenizer)))


def litdata_text(path: Path, scratch: Path, workers: int) -> Pass:
    import litdata

    folder = scratch / "litdata"
    if not folder.exists():
        chunk_size = MAX_LENGTH * 8192
        loader = litdata.TokensLoader()
        litdata.optimize(
            _documents, [path], str(folder), chunk_size=chunk_size, item_loader=loader, verbose=False
        )
    blocks = litdata.TokensLoader(block_size=MAX_LENGTH)
    dataset = litdata.StreamingDataset(str(folder), item_loader=blocks, shuffle=True)
    loader = litdata.StreamingDataLoader(
        dataset, batch_size=BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: sum(batch.numel() for batch in loader)


def new_tokenizer(spec: dict[str, Any]) -> Any:
    """A new one, whose cache of words is empty."""
    return AutoTokenizer.from_pretrained(spec["tokenizer"])


def _columns(path: Path) -> list[str]:
    with path.open() as file:
        return list(json.loads(file.readline()))


def split_lines(path: Path, scratch: Path, count: int) -> list[Path]:
    """Files in a folder of their own, which take the lines of `path` in turn."""
    folder = scratch / f"{path.stem}-split-{count}"
    shards = [folder / f"shard-{index}.jsonl" for index in range(count)]
    if not folder.exists():
        folder.mkdir()
        lines = path.read_bytes().splitlines(keepends=True)
        for index, shard in enumerate(shards):
            shard.write_bytes(b"".join(lines[index::count]))
    return shards


def _stream(path: Path, scratch: Path, workers: int) -> Any:
    """With a shard for each worker, which a stream needs to use them."""
    shards = split_lines(path, scratch, max(workers, 1))
    stream = datasets.IterableDataset.from_json([str(shard) for shard in shards], cache_dir=str(scratch))
    return stream.shuffle(seed=0, buffer_size=10_000, max_buffer_input_shards=1)


def _prepare(path: Path, folder: Path, rows: Callable[[Columns], Columns]) -> Any:
    if not folder.exists():
        raw = datasets.Dataset.from_json(str(path), cache_dir=f"{folder}-cache")
        raw.map(rows, batched=True, remove_columns=raw.column_names).save_to_disk(folder)
    return datasets.load_from_disk(folder)


def _shuffled(dataset: Any, workers: int, collator: Any = None) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        BATCH_SIZE,
        shuffle=True,
        collate_fn=collator,
        num_workers=workers,
        persistent_workers=workers > 0,
    )


def _text_rows(tokenizer: Any, batch: Columns) -> Columns:
    documents = tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"]
    ids = np.fromiter(
        itertools.chain.from_iterable([*ids, tokenizer.eos_token_id] for ids in documents), np.int32
    )
    return {"input_ids": list(ids[: len(ids) - len(ids) % MAX_LENGTH].reshape(-1, MAX_LENGTH))}


def _chat_rows(tokenizer: Any, batch: Columns) -> Columns:
    tagged = (files("trl") / "chat_templates" / "smollm2_training.jinja").read_text()
    encoded = tokenizer.apply_chat_template(
        batch["messages"],
        chat_template=tagged,
        return_assistant_tokens_mask=True,
        truncation=True,
        max_length=MAX_LENGTH,
    )
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    labels = [[token if trained else -100 for token, trained in zip(*pair, strict=True)] for pair in pairs]
    return {"input_ids": encoded["input_ids"], "labels": labels}


def _mlm_rows(tokenizer: Any, batch: Columns) -> Columns:
    encoded = tokenizer(
        batch["text"],
        truncation=True,
        max_length=MLM["max_length"],
        return_overflowing_tokens=True,
        return_special_tokens_mask=True,
    )
    return {key: encoded[key] for key in ("input_ids", "special_tokens_mask")}


def _documents(path: Path) -> Iterator[torch.Tensor]:
    tokenizer, lines = new_tokenizer(TEXT), path.read_bytes().splitlines()
    distinct = list(dict.fromkeys(lines))
    encoded = tokenizer([json.loads(line)["text"] for line in distinct], verbose=False)["input_ids"]
    documents = (torch.tensor([*ids, tokenizer.eos_token_id], dtype=torch.int32) for ids in encoded)
    yield from map(dict(zip(distinct, documents, strict=True)).get, lines)


def _slots(batches: Iterable[Any]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def _attended(batches: Iterable[Any]) -> int:
    return sum(int(batch["attention_mask"].sum()) for batch in batches)
