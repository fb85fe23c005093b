"""Batches with images, beside TRL's vision collator on the same cores."""

import io
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from batchwell import BatchDataset
from batchwell_server.service.settings import usable_cores
from benchmarks.cluster import cpu_seconds, new_redis, new_server, peak_memory
from benchmarks.corpora import Corpora
from benchmarks.costs import Figures
from tests.support.cli import output
from tests.support.images import SMOLVLM, TinyVlm
from tests.support.servers import Server

_SIZES = ((640, 480), (480, 640), (640, 427), (500, 375), (640, 360), (500, 333), (612, 612), (333, 500))
_SPEC = {"task": "sft", "max_length": 4096, "batch_size": 4}
# Qwen2.5-VL's own bounds. Its tokenizer is a stand-in, with a token for each byte.
_QWEN_PIXELS = {"min_pixels": 3136, "max_pixels": 12845056}
# In each pass. An image costs Qwen far less than it does SmolVLM.
_SMOLVLM_IMAGES, _QWEN_IMAGES = 64, 384
# As `datasets` writes images.
_ROW_GROUP = 100


class _Seconds(NamedTuple):
    wall: float
    # Of the trainer's process alone, and with its DataLoader workers or its server.
    own_cpu: float
    cpu: float


def images(corpora: Corpora, rounds: int) -> Figures:
    yield from _speed("SmolVLM-256M", SMOLVLM, {}, _SMOLVLM_IMAGES, rounds, corpora.scratch)
    qwen = TinyVlm("qwen2_5_vl", corpora.scratch / "qwen").folder
    yield from _speed("Qwen2.5-VL", qwen, _QWEN_PIXELS, _QWEN_IMAGES, rounds, corpora.scratch)


def images_memory(corpora: Corpora, rounds: int) -> Figures:
    qwen = TinyVlm("qwen2_5_vl", corpora.scratch / "qwen-memory").folder
    return _memory(qwen, (1000, 10_000), corpora.scratch)


def _speed(
    title: str, model: str | Path, options: dict[str, int], count: int, rounds: int, scratch: Path
) -> Figures:
    """Both sides have their processor loaded. In each round, the server has seen none of the images.

    TRL gets the processor's Pillow backend unless torchvision is installed. The store is in the page cache.
    """
    spec = _SPEC | {"tokenizer": model, "processor": options or True}
    cold, later = [], []
    theirs: dict[int, list[_Seconds]] = {each * usable_cores(): [] for each in range(3)}
    with (
        tempfile.TemporaryDirectory(dir=scratch) as store,
        new_redis() as redis,
        new_server(redis, "--store", store) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer,
    ):
        _seconds(BatchDataset(server.address, data=_write(scratch / "warm-up.parquet", 8), **spec))
        for number in range(rounds):
            path = _write(scratch / f"{title}-{number}.parquet", count)
            dataset = BatchDataset(server.address, data=path, **spec)
            for epoch, seconds in enumerate((cold, later)):
                dataset.set_epoch(epoch)
                decoded = _decoded(server)
                before, client = cpu_seconds(server), _seconds(dataset)
                # This also waits until the server is idle, as it must be for the peer's turn.
                seconds.append(client._replace(cpu=client.own_cpu + cpu_seconds(server) - before))
                assert _decoded(server) - decoded == (0 if epoch else count)
            for workers, seconds in theirs.items():
                seconds.append(peer.submit(_peer_seconds, model, options, path, workers).result())
    medians = {workers: _median(seconds) for workers, seconds in theirs.items()}
    workers, best = min(medians.items(), key=lambda item: item[1].wall)
    for when, ours in (("cold", _median(cold)), ("later epoch, from the store", _median(later))):
        yield (
            f"{title}, {when}",
            f"{count / ours.wall:.1f} images per second, TRL {count / best.wall:.1f} with {workers} workers: "
            f"{best.wall / ours.wall:.2f}x, and {medians[0].cpu / ours.cpu:.2f}x by CPU time",
        )
    ours = _median(cold + later)
    yield (
        f"{title}, the trainer's CPU per image",
        f"{1000 * ours.own_cpu / count:.1f} ms, TRL {1000 * best.cpu / count:.1f} with its workers "
        f"({ours.own_cpu / best.cpu:.2f} of it), and {1000 * best.own_cpu / count:.1f} without them",
    )


def _decoded(server: Server) -> float:
    return server.metric("batchwell_cache_requests_total", layer="images", result="miss")


def _memory(model: Path, counts: Iterable[int], scratch: Path) -> Figures:
    """Each on a new server. The processor makes the images small, so that many are quick."""
    spec = _SPEC | {"tokenizer": model, "layout": "pack"}
    for count in counts:
        path, own = _write(scratch / f"memory-{count}.parquet", count), psutil.Process()
        with new_redis("256mb") as redis, new_server(redis) as server:
            batches = BatchDataset(server.address, data=path, processor={"max_pixels": 50176}, **spec)
            with peak_memory(server) as peak:
                trainer = max(own.memory_info().rss for _ in batches)
            yield (
                f"peak memory, {count:,} images",
                f"the server {peak[0] / 1e6:,.0f} MB, the trainer {trainer / 1e6:,.0f} MB",
            )
            for title, name, options in (
                ("Qwen2.5-VL", model, _QWEN_PIXELS),
                ("SmolVLM-256M", SMOLVLM, True),
            ):
                flags = spec | {"data": path, "tokenizer": name, "processor": json.dumps(options)}
                report = json.loads(output("stats", "--json", server=server.address, **flags))
                padding = report["layouts"]["pack"]["padding_share"]
                yield f"{title}, padding in packed rows of 4,096, {count:,} images", f"{padding:.1%}"
        path.unlink()


def _write(path: Path, count: int) -> Path:
    """Made-up photos, each with a question and a reply of some words."""
    random = np.random.default_rng(0)

    def record(number: int) -> dict[str, Any]:
        turns = (("user", "What is in this picture?"), ("assistant", "A thing. " * random.integers(1, 20)))
        # What follows a JPEG's end is not read, and makes it another file for every cache.
        image = {"bytes": _photo(number % 32) + f"{path.name} {number}".encode(), "path": None}
        return {"messages": [{"role": role, "content": words} for role, words in turns], "image": image}

    schema = pa.Table.from_pylist([record(0)]).schema
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for first in range(0, count, _ROW_GROUP):
            numbers = range(first, min(first + _ROW_GROUP, count))
            writer.write_table(pa.Table.from_pylist(list(map(record, numbers)), schema))
    return path


@cache
def _photo(seed: int) -> bytes:
    """Of COCO's sizes, and with grain, so that its file is about as large as COCO's: 170 KB on average."""
    (width, height), random = _SIZES[seed % len(_SIZES)], np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (height // 12, width // 12, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    grainy = (smooth + random.normal(0, 12, (height, width, 1))).clip(0, 255).astype(np.uint8)
    Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def _seconds(batches: Iterable[Any]) -> _Seconds:
    def now() -> _Seconds:
        children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return _Seconds(time.perf_counter(), time.process_time(), time.process_time() + children)

    before = now()
    for _ in batches:
        pass
    return _Seconds(*np.subtract(now(), before))


def _median(rounds: list[_Seconds]) -> _Seconds:
    return _Seconds(*map(statistics.median, zip(*rounds, strict=True)))


def _peer_seconds(model: str | Path, options: dict[str, int], path: Path, workers: int) -> _Seconds:
    import datasets
    import transformers
    from torch.utils.data import DataLoader
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    # A spawned process would spawn its DataLoader workers too, which is not the default on Linux.
    multiprocessing.set_start_method("fork", force=True)
    datasets.disable_progress_bars()
    if options:
        processor = TinyVlm("qwen2_5_vl", path.with_suffix(".peer")).processor
        processor.image_processor = transformers.Qwen2VLImageProcessorPil(**options)
    else:
        processor = transformers.AutoProcessor.from_pretrained(model)
    rows = datasets.Dataset.from_parquet(str(path), cache_dir=f"{path}-cache").cast_column(
        "image", datasets.Image()
    )
    collator = DataCollatorForVisionLanguageModeling(processor)
    collator([rows[0]])
    return _seconds(
        DataLoader(rows, _SPEC["batch_size"], shuffle=True, collate_fn=collator, num_workers=workers)
    )
