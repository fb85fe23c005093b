"""What runs in a worker process: read a chunk, and have the task encode it."""

import pickle
import time
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from batchwell_server.core.spec import Spec
from batchwell_server.sources.chunk import Reading
from batchwell_server.sources.extents import Extent
from batchwell_server.sources.reader import read_chunk
from batchwell_server.tasks import make_task
from batchwell_server.tasks.task import Task
from batchwell_server.tokenizer.probe import Candidates
from batchwell_server.tokenizer.tokenizer import Tokenizer
from batchwell_server.windows.tokenized import NO_EXAMPLES, TokenizedChunk, dump_chunk


@dataclass(frozen=True)
class Recipe:
    """How records become examples. Two recipes with one name give the same examples."""

    name: str
    spec: Spec = field(compare=False)
    # The pickled `Candidates`, which are too large to travel with every call.
    bundle_path: Path


@dataclass(frozen=True)
class Encoded:
    stored: bytes
    tokens: int
    read_seconds: float
    encode_seconds: float


def prepare_tokenizer(bundle_path: Path) -> None:
    _tokenizer(bundle_path)


def check_recipe(recipe: Recipe) -> None:
    _task(recipe).check(_tokenizer(recipe.bundle_path))


def encode_chunk(recipe: Recipe, reading: Reading, extent: Extent, index: int) -> Encoded:
    started = time.perf_counter()
    chunk = read_chunk(extent, index, reading)
    read = time.perf_counter()
    examples = _task(recipe).encode(chunk, _tokenizer(recipe.bundle_path)) if len(chunk) else NO_EXAMPLES
    tokenized = TokenizedChunk(examples, chunk.counts, chunk.last)
    return Encoded(dump_chunk(tokenized), tokenized.tokens, read - started, time.perf_counter() - read)


@lru_cache(maxsize=32)
def _task(recipe: Recipe) -> Task[Any]:
    return make_task(recipe.spec, _tokenizer(recipe.bundle_path).vocabulary)


@lru_cache(maxsize=4)
def _tokenizer(bundle_path: Path) -> Tokenizer:
    candidates: Candidates = pickle.loads(bundle_path.read_bytes())
    return candidates.choose()[1]
