"""A replica's child processes. This module imports little, so that one can start before the front end has."""

from batchwell_server.workers.pool import WorkerPool

# What one call may take before its worker is killed. It is far more than any chunk needs, but a resume
# deep in a file that can't be split reads all that comes before.
_CALL_SECONDS = 900
_WORKER_BYTES = 4 << 30


def loader_pool() -> WorkerPool:
    """`transformers` is slow to import and large, so one process of its own loads the tokenizers."""
    return _pool(1, "loader", "batchwell_server.tokenizer.reference:import_transformers")


def chunk_pool(size: int) -> WorkerPool:
    return _pool(size, "chunk", "batchwell_server.jobs.encoding")


def _pool(size: int, name: str, preload: str) -> WorkerPool:
    return WorkerPool(size, name=name, preload=preload, timeout=_CALL_SECONDS, memory_bytes=_WORKER_BYTES)
