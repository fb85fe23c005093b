"""The hardest peers for plain text: loops that an expert would write, Zephon, and Megatron's `GPTDataset`.

As in `peers`, each function sets up one pass and gives it back. All give ids, labels and positions in int64.
"""

import io
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import fastokens
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from huggingface_hub import hf_hub_download
from torch.utils.data import DataLoader

from benchmarks.corpora import BATCH_SIZE, MAX_LENGTH, TEXT
from benchmarks.peers import Pass, new_tokenizer, split_lines

_EOS = 50256
_SLOTS = BATCH_SIZE * MAX_LENGTH
_DOCUMENTS_AT_ONCE = 1000
_COUNT_UP = np.arange(_SLOTS)


class _Record(msgspec.Struct):
    text: str


def bare_loop(path: Path, scratch: Path, workers: int) -> Pass:
    """It doesn't shuffle, and `fastokens` has a thread for each core."""
    tokenizer = _fastokens()

    def batches() -> Iterator[dict[str, torch.Tensor]]:
        rest = np.zeros(0, np.uint32)
        for ids in _token_ids(path, tokenizer):
            ids = np.concatenate([rest, ids])
            whole, rest = np.split(ids, [len(ids) - len(ids) % _SLOTS])
            yield from map(_tensors, whole.reshape(-1, BATCH_SIZE, MAX_LENGTH))

    return lambda: _slots(batches())


def memmap(path: Path, scratch: Path, workers: int) -> Pass:
    """Random rows of a local file of uint16 ids, which is in the page cache."""
    stored = scratch / f"{path.name}.bin"
    np.concatenate(list(_token_ids(path, _fastokens()))).astype(np.uint16).tofile(stored)
    ids = np.asarray(np.memmap(stored, np.uint16, "r"))
    rows, random = ids[: len(ids) - len(ids) % _SLOTS].reshape(-1, MAX_LENGTH), np.random.default_rng(0)
    return lambda: _slots(
        _tensors(rows[some]) for some in random.permutation(len(rows)).reshape(-1, BATCH_SIZE)
    )


def zephon(path: Path, scratch: Path, workers: int) -> Pass:
    return _zephon(path, scratch, workers, new_tokenizer(TEXT))


def zephon_gigatoken(path: Path, scratch: Path, workers: int) -> Pass:
    import gigatoken

    class Tokenizer:
        """Arrays are quicker in Zephon than the lists of gigatoken's own wrapper, which it can't copy."""

        eos_token_id, inner = _EOS, gigatoken.Tokenizer(new_tokenizer(TEXT))

        def __call__(self, texts: list[str], **_: Any) -> dict[str, Any]:
            return {"input_ids": [self.inner.encode(text) for text in texts]}

    return _zephon(path, scratch, workers, Tokenizer())


def _zephon(path: Path, scratch: Path, workers: int, tokenizer: Any) -> Pass:
    """Without workers its stages run in the trainer's thread, and with them in threads of their own."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    logging.disable(logging.WARNING)  # It warns of each stretch of tokens that fills no row.
    shards = Dataset.from_path("text", str(split_lines(path, scratch, 8)[0].parent))
    work = StaticMixtureWorkSource([shards], {"text": 1.0}, chunk_size=1024, shuffle_within_shard=True)
    pipeline = (
        Pipeline(work)
        .tokenize(tokenizer, field="text", add_attention_mask=False, special_tokens="eos")
        .pack_flat(MAX_LENGTH, algorithm="wrap")
        .batch(BATCH_SIZE)
        .options(runner="threads" if workers else "inline", auto_validation="off")
    )
    return lambda: _slots(batch.to_training(return_labels=True) for batch in pipeline)


def megatron(path: Path, scratch: Path, workers: int) -> Pass:
    """With no attention mask, and positions that don't restart, which is its quickest way."""
    with warnings.catch_warnings(action="ignore"):  # It misses its GPU libraries.
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        from megatron.core.datasets.utils import Split

    from tests.support.megatron import write_pair

    prefix = scratch / f"{path.name}-megatron"
    if not Path(f"{prefix}.idx").exists():
        ids = np.concatenate(list(_token_ids(path, _fastokens()))).astype(np.int64)
        write_pair(prefix, np.split(ids, np.flatnonzero(ids == _EOS)[:-1] + 1))
    tokenizer = SimpleNamespace(eod=_EOS, vocab_size=_EOS + 1, special_tokens_dict={}, unique_identifiers={})
    switches = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
    config = GPTDatasetConfig(
        random_seed=0, sequence_length=MAX_LENGTH, tokenizer=tokenizer, **dict.fromkeys(switches, False)
    )
    stored = IndexedDataset(str(prefix))
    dataset = GPTDataset(
        stored, str(prefix), np.arange(len(stored), dtype=np.int32), None, Split.train, config
    )
    loader = DataLoader(dataset, BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0)
    return partial(_slots, loader, "tokens")


def _fastokens() -> Any:
    definition = Path(hf_hub_download(TEXT["tokenizer"], "tokenizer.json"))
    return fastokens.Tokenizer.from_json_str(definition.read_text())


def _token_ids(path: Path, tokenizer: Any) -> Iterator[np.ndarray]:
    """The ids of some documents at a time, each with its eos."""
    texts = itertools.chain.from_iterable(map(_texts, sorted(path.iterdir()) if path.is_dir() else [path]))
    while some := list(itertools.islice(texts, _DOCUMENTS_AT_ONCE)):
        ids, offsets = tokenizer.encode_batch_flat(some)
        yield np.insert(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")[1:], _EOS)


def _texts(path: Path) -> Iterator[str]:
    if path.suffix == ".parquet":
        for batch in pq.ParquetFile(path).iter_batches(_DOCUMENTS_AT_ONCE, columns=["text"]):
            yield from batch["text"].to_pylist()
        return
    with io.BufferedReader(pa.input_stream(path), 1 << 20) as lines:
        yield from (record.text for record in map(msgspec.json.Decoder(_Record).decode, lines))


def _tensors(rows: np.ndarray) -> dict[str, torch.Tensor]:
    """As batchwell's: positions restart with each document, whose first token has no label."""
    ids = rows.astype(np.int64)
    starts = np.union1d(np.flatnonzero(rows.ravel()[:-1] == _EOS) + 1, _COUNT_UP[::MAX_LENGTH])
    labels = ids.copy()
    labels.put(starts, -100)
    positions = (_COUNT_UP - starts.repeat(np.diff(starts, append=_SLOTS))).reshape(ids.shape)
    arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def _slots(batches: Iterable[Any], key: str = "input_ids") -> int:
    return sum(batch[key].numel() for batch in batches)
