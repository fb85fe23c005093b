"""Records which chunks each window was built from, for resuming after a file has changed.

Which rows a window had delivered depends on the tokens of all its files, so a resume needs the old tokens of
the changed file. Those are still cached, but their keys can only be found through this record.
"""

from collections.abc import Sequence

import msgspec

from batchwell_server.cache.cache import Cache
from batchwell_server.core.digests import digest
from batchwell_server.jobs.keys import TOKENS_VERSION
from batchwell_server.orders.order import ExtentSize
from batchwell_server.windows.content import ChunkName, Content, join_chunks
from batchwell_server.windows.tokenized import load_chunk


class _Record(msgspec.Struct, array_like=True):
    chunks: Sequence[ChunkName]
    # Under order="global": the cache key of the extent sizes that the order used.
    sizes_key: str


_decoder = msgspec.msgpack.Decoder(_Record)
_sizes_decoder = msgspec.msgpack.Decoder(tuple[ExtentSize, ...])


class WindowRecords:
    """Records are keyed by the source's `Pin.content_key` and by `WindowFacts.digest`. A state has both."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    async def keep(self, files_key: str, window_digest: int, content: Content, sizes_key: str) -> None:
        record = msgspec.msgpack.encode(_Record(content.chunks, sizes_key))
        await self._cache.put(_name(files_key, window_digest), record)

    async def keep_sizes(self, known: Sequence[ExtentSize]) -> str:
        await self._cache.put(key := f"sizes:{digest(known)}", msgspec.msgpack.encode(known))
        return key

    async def find(self, files_key: str, window_digest: int) -> Content | None:
        if (record := await self._record(files_key, window_digest)) is None:
            return None
        values = await self._cache.get_each([chunk.key for chunk in record.chunks])
        chunks = [load_chunk(value) for value in values if value is not None]
        return join_chunks(record.chunks, chunks, [], 0) if len(chunks) == len(values) else None

    async def find_sizes(self, files_key: str, window_digest: int) -> tuple[ExtentSize, ...] | None:
        record = await self._record(files_key, window_digest)
        [value] = await self._cache.get_each([record.sizes_key]) if record and record.sizes_key else [None]
        return None if value is None else _sizes_decoder.decode(value)

    async def _record(self, files_key: str, window_digest: int) -> _Record | None:
        [value] = await self._cache.get_each([_name(files_key, window_digest)])
        return None if value is None else _decoder.decode(value)


def _name(files_key: str, window_digest: int) -> str:
    return f"content:{digest(TOKENS_VERSION, files_key, window_digest)}"
