"""Fill a store and look into it."""

import random
from contextlib import asynccontextmanager

from batchwell_server.store.store import open_store


@asynccontextmanager
async def opened(location, size_bytes=None, **options):
    store = open_store(str(location), size_bytes, **options)
    try:
        yield store
    finally:
        await store.close()


def values(count, size=1000, group="chunk:5f2c"):
    return {f"{group}:{n}": random.Random(f"{group}{n}").randbytes(size) for n in range(count)}


async def fill(store, entries):
    for key, value in entries.items():
        await store.put(key, value)
    return await store.flush()


async def held(store, keys):
    found = await store.get_each(list(keys))
    return {key: bytes(value) for key, value in zip(keys, found, strict=True) if value is not None}


def entry_files(folder):
    """Without the empty entry with which a store checks that it can write."""
    return [path for path in folder.glob("batchwell-store/??/*") if path.stat().st_size]


def file_holding(folder, value):
    [path] = [path for path in entry_files(folder) if path.read_bytes().endswith(value)]
    return path
