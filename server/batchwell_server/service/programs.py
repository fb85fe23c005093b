"""What a replica's child processes run."""

from batchwell_server.workers.child import Program

# `transformers` is slow to import and large, so one process of its own loads the tokenizers.
LOADER = Program("loader", "batchwell_server.jobs.loader:preload")
CHUNK_WORKER = Program("chunk", "batchwell_server.jobs.encoding")
