"""The tokenizers that this replica has loaded."""

import asyncio
import os
import pickle
from dataclasses import dataclass
from pathlib import Path

from batchwell_server.cache.memo import Memo
from batchwell_server.core.digests import digest
from batchwell_server.core.spec import Spec
from batchwell_server.sources.roots import DataRoots
from batchwell_server.tokenizer.loading import load_tokenizer
from batchwell_server.tokenizer.vocabulary import Vocabulary
from batchwell_server.workers.pool import WorkerPool

_KEPT_TOKENIZERS = 16


@dataclass(frozen=True)
class LoadedTokenizer:
    vocabulary: Vocabulary
    bundle_path: Path


class Tokenizers:
    """A folder is loaded again when a file in it changes. A hub name is looked up once."""

    def __init__(self, loader: WorkerPool, roots: DataRoots, scratch: Path, trust_remote_code: bool) -> None:
        self._loader = loader
        self._roots = roots
        self._scratch = scratch
        self._trust_remote_code = trust_remote_code
        self._loaded: Memo[LoadedTokenizer] = Memo(_KEPT_TOKENIZERS)

    async def get(self, spec: Spec) -> LoadedTokenizer:
        folder = await asyncio.to_thread(self._roots.local_folder, spec.tokenizer)
        versions = await asyncio.to_thread(_versions, folder) if folder else []
        key = digest(spec.tokenizer, str(folder), versions, spec.added_tokens)
        arguments = (self._scratch / key, spec.tokenizer, folder, spec.added_tokens, self._trust_remote_code)
        return await self._loaded.get(key, lambda: self._loader.run(_load, *arguments, job=key))


def _versions(folder: Path) -> list[tuple[str, int, int, int]]:
    files = [path for pattern in ("*", "additional_chat_templates/*") for path in folder.glob(pattern)]
    statuses = ((path, path.stat()) for path in sorted(files) if path.is_file())
    return [(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]


def _load(
    draft: Path, name: str, folder: Path | None, added_tokens: tuple[str, ...], trust_remote_code: bool
) -> LoadedTokenizer:
    """In the loader process. The file is named for its content, so a worker never holds a stale one."""
    bundle = load_tokenizer(name, folder, added_tokens, trust_remote_code)
    vocabulary = bundle.vocabulary
    path = draft.with_name(digest(name, vocabulary.content_digest, vocabulary.chat_templates))
    draft.write_bytes(pickle.dumps(bundle, pickle.HIGHEST_PROTOCOL))
    os.replace(draft, path)
    return LoadedTokenizer(vocabulary, path)
