"""The code that runs in a worker process. It reads chunks, and has the task encode them."""

import pickle
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from batchwell_server.core.examples import OUTPUT
from batchwell_server.core.reads import stop_if_abandoned
from batchwell_server.core.spec import Spec
from batchwell_server.sources.chunk import Chunk, Reading
from batchwell_server.sources.extents import Extent
from batchwell_server.sources.reader import read_chunk
from batchwell_server.tasks import make_task
from batchwell_server.tasks.task import Observation, Task
from batchwell_server.tokenizer.probe import Candidates
from batchwell_server.tokenizer.tokenizer import Tokenizer
from batchwell_server.windows.tokenized import NO_EXAMPLES, TokenizedChunk, dump_chunk


@dataclass(frozen=True)
class Recipe:
    """How records become examples. Two recipes with one name give the same examples."""

    name: str
    spec: Spec = field(compare=False)
    # The file with the pickled `Candidates`, which are too large to send with every call.
    candidates_path: Path


@dataclass(frozen=True)
class Encoded:
    stored: list[bytes]
    tokens: int
    read_seconds: float
    encode_seconds: float


def prepare_tokenizer(candidates_path: Path) -> str:
    """Load the tokenizer in this worker, and return the name of the engine that passed the probe."""
    return _tokenizer(candidates_path).engine_name


def check_recipe(recipe: Recipe) -> None:
    """Run the task's slow checks. No engine is built, since a job whose tokens are cached needs none."""
    _task(recipe).check()


def encode_chunks(recipe: Recipe, reading: Reading, wanted: Sequence[tuple[Extent, int]]) -> Encoded:
    """Read and tokenize the chunk of each (extent, index), stopping at one past its extent's end."""
    task, tokenizer = _task(recipe), _tokenizer(recipe.candidates_path)
    started = time.perf_counter()
    chunks = _read_chunks(reading, wanted)
    read = time.perf_counter()
    tokenized = []
    for chunk in chunks:
        stop_if_abandoned()
        tokenized.append(tokenize(chunk, task, tokenizer))
    return Encoded(
        stored=list(map(dump_chunk, tokenized)),
        tokens=sum(chunk.tokens for chunk in tokenized),
        read_seconds=read - started,
        encode_seconds=time.perf_counter() - read,
    )


def tokenize(chunk: Chunk, task: Task[Any], tokenizer: Tokenizer) -> TokenizedChunk:
    examples = task.encode(chunk, tokenizer) if len(chunk) else NO_EXAMPLES
    if tokenizer.is_unigram and len(examples):
        chunk.counts["corrected.ties"] += 1  # The first release rounded some scores differently.
    if task.images and len(examples):
        examples = task.images.attach(examples, chunk)
    if chunk.values and len(examples):
        indices = chunk.records.searchsorted(examples.records)
        examples = examples.with_values(**{name: values[indices] for name, values in chunk.values.items()})
    counted = chunk.findings.records
    if bits := chunk.output_bits:
        records, outputs = np.divmod(examples.records, 1 << bits)
        examples = replace(examples, records=records)
        if outputs.any():
            examples = examples.with_values(**{OUTPUT: outputs.astype(np.uint32)})
        counted = {key: array("q", (one >> bits for one in numbers)) for key, numbers in counted.items()}
    return TokenizedChunk(examples, chunk.counts, chunk.last, chunk.progress, chunk.size, counted)


def observe_chunks(
    recipe: Recipe, reading: Reading, wanted: Sequence[tuple[Extent, int]]
) -> tuple[list[Observation], bool]:
    """Return the task's observations of these chunks, and whether the last chunk ends its extent."""
    task, chunks = _task(recipe), _read_chunks(reading, wanted)
    return sorted(set().union(*map(task.observe, filter(len, chunks)))), chunks[-1].last


def locate_first(reading: Reading, extent: Extent) -> str:
    """Describe where the first record of the extent's first chunk is, or return "" if the chunk has none."""
    chunk = read_chunk(extent, 0, reading)
    return chunk.locate(int(chunk.records[0])) if len(chunk) else ""


def _read_chunks(reading: Reading, wanted: Sequence[tuple[Extent, int]]) -> list[Chunk]:
    chunks = [read_chunk(*wanted[0], reading)]
    for (before, _), (extent, index) in pairwise(wanted):
        if chunks[-1].last and extent == before:
            break
        chunks.append(read_chunk(extent, index, reading))
    return chunks


@lru_cache(maxsize=32)
def _task(recipe: Recipe) -> Task[Any]:
    return make_task(recipe.spec, _candidates(recipe.candidates_path).reference.vocabulary)


@lru_cache(maxsize=4)
def _tokenizer(candidates_path: Path) -> Tokenizer:
    return _candidates(candidates_path).choose()


@lru_cache(maxsize=4)
def _candidates(candidates_path: Path) -> Candidates:
    candidates: Candidates = pickle.loads(candidates_path.read_bytes())
    return candidates
