"""The tokenizers that this replica has loaded."""

import asyncio
import logging
import secrets
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from batchwell_server.cache.lru import Lru
from batchwell_server.cache.memo import Memo
from batchwell_server.core.digests import digest
from batchwell_server.core.spec import Spec
from batchwell_server.jobs import metrics
from batchwell_server.jobs.encoding import prepare_tokenizer
from batchwell_server.jobs.loader import file_versions, load_pickled
from batchwell_server.processors.loading import load_with_processor
from batchwell_server.sources.roots import DataRoots
from batchwell_server.tokenizer.bundle import Locator
from batchwell_server.tokenizer.vocabulary import Vocabulary
from batchwell_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_KEPT_TOKENIZERS = 16


@dataclass(frozen=True)
class LoadedTokenizer:
    vocabulary: Vocabulary
    # Its pickled `Candidates`, for the workers. The file lasts as long as this object.
    candidates_path: Path


class Tokenizers:
    """A folder is loaded again when a file in it changes. A hub name is looked up once."""

    def __init__(
        self,
        loader: WorkerPool,
        workers: WorkerPool,
        roots: DataRoots,
        scratch: Path,
        trust_remote_code: bool,
    ) -> None:
        self._loader = loader
        self._workers = workers
        self._roots = roots
        self._scratch = scratch
        self._trust_remote_code = trust_remote_code
        self._loaded: Memo[LoadedTokenizer] = Memo(_KEPT_TOKENIZERS)
        self._prepared: Lru[None] = Lru(_KEPT_TOKENIZERS)

    async def get(self, spec: Spec) -> LoadedTokenizer:
        folder = await asyncio.to_thread(self._roots.local_folder, spec.tokenizer)
        versions = await asyncio.to_thread(file_versions, folder) if folder else []
        locator = Locator(
            name=spec.tokenizer,
            folder=folder,
            added_tokens=spec.added_tokens,
            trust_remote_code=self._trust_remote_code,
        )
        key = digest(spec.tokenizer, str(folder), versions, spec.added_tokens, spec.processor)
        return await self._loaded.get(key, lambda: self._load(key, locator, spec.processor))

    def prepare_workers(self, tokenizer: LoadedTokenizer, job_key: str) -> None:
        """Have every worker build and probe its engine now, unless they were told to before."""
        if (path := tokenizer.candidates_path) not in self._prepared:
            self._prepared.put(path, None, weight=1)
            note = partial(_note_engine, tokenizer.vocabulary.name)
            self._workers.broadcast(prepare_tokenizer, path, job=job_key, then=note)

    async def _load(self, key: str, locator: Locator, processor: str) -> LoadedTokenizer:
        if processor:
            vocabulary, pickled = await self._loader.run(load_with_processor, locator, processor, job=key)
        else:
            vocabulary, pickled = await self._loader.run(load_pickled, locator, job=key)
        # A new name each time, so that a worker never holds a stale one.
        path = self._scratch / secrets.token_hex(16)
        loaded = LoadedTokenizer(vocabulary, path)
        weakref.finalize(loaded, path.unlink, missing_ok=True)
        await asyncio.to_thread(lambda: loaded.candidates_path.write_bytes(pickled))  # It holds `loaded`.
        return loaded


def _note_engine(tokenizer: str, engine: str) -> None:
    metrics.TOKENIZER_ENGINES.labels(engine).inc()
    log.info("A worker runs the tokenizer %r with the engine %r", tokenizer, engine)
