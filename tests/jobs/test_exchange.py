import asyncio

import numpy as np

from batchwell_server.cache.cache import open_cache
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.jobs import exchange
from batchwell_server.jobs.held import WindowKey
from batchwell_server.layouts.layout import one_per_row
from batchwell_server.orders.order import WindowId
from batchwell_server.windows.payload import schema_of
from tests.support.redis import Redis
from tests.support.waiting import asynchronous, eventually


@asynchronous
async def test_a_window_stays_in_redis_while_its_builder_has_it_in_use_and_no_longer(monkeypatch):
    monkeypatch.setattr(exchange, "TIME_TO_LIVE", 1.5)
    examples = Examples((Tokens.of([2, 1], ids=np.array([7, 8, 9], np.uint16)),), np.arange(2), np.arange(2))
    key, in_use = WindowKey("source", WindowId(0)), [True]
    with Redis() as redis:
        cache = open_cache(f"{redis.url}?socket_timeout=30", 0)
        shared = exchange.Exchange(cache.shared)
        assert await shared.publish("job", key, one_per_row(examples, 2), lambda: bool(in_use))
        await asyncio.sleep(2)
        decode = await shared.fetch(key, schema_of(examples), np.array([1, 0]))
        assert decode().examples.tokens.tolist() == [[9], [7, 8]]
        in_use.clear()
        await eventually(lambda: not redis.client.dbsize())
        await cache.close()
