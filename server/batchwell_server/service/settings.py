"""How the operator sets up a replica."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from batchwell_server.sources.computed.catalog import Catalog
from batchwell_server.sources.roots import DataRoots

DEFAULT_LISTEN = "127.0.0.1:50051"
DEFAULT_MAX_STREAMS = 1024
DEFAULT_MEMORY_MIB = 1024
PRIVATE_STORE_MIB = 10 * 1024


def usable_cores() -> int:
    """The cores that this process may use, up to 16: a container often sees many more than it gets."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `batchwell serve`."""

    roots: DataRoots
    listen: str
    workers: int
    redis: str | None = field(default=None, repr=False)
    store: str | None = field(default=None, repr=False)
    store_bytes: int | None = None
    # Whether the store's folder is closed to all but its owner.
    store_private: bool = False
    metrics: str | None = None
    auth_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False
    trust_remote_code: bool = False
    transforms: Catalog = field(default_factory=Catalog)
    max_streams: int = DEFAULT_MAX_STREAMS
    memory_mib: int = DEFAULT_MEMORY_MIB
