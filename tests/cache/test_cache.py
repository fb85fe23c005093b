import asyncio
import traceback
from functools import partial

import pytest

from batchwell.errors import SpecError
from batchwell_server.cache.cache import open_cache
from tests.support.waiting import asynchronous


@pytest.mark.parametrize(
    "url",
    [
        "s3cret@127.0.0.1:1",
        "http://:s3cret@127.0.0.1:1",
        "redis://user:s3cret",
        "redis://:s3cret/more@127.0.0.1:1",
        "redis://127.0.0.1:1/s3cret@127.0.0.1:1",
        "redis://127.0.0.1:1?s3cret=1",
        "redis://:s3cret@127.0.0.1:1?socket_timeout=soon",
        "rediss://:s3cret@127.0.0.1:1?ssl_ca_certs=missing.pem",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_secret(url):
    with pytest.raises(SpecError, match="Redis URL") as refusal:
        open_cache(url, 0)
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


@asynchronous
async def test_memory_is_bounded_and_keeps_what_was_used_last():
    cache = open_cache(None, 1_000_000)
    for number in range(100):
        await cache.put(str(number), bytes([number]) * 99_000)
        assert await cache.get("0") == bytes(99_000)
    await cache.put("too large", bytes(900_000))
    assert [number for number in range(100) if await cache.get(str(number))] == [0, *range(91, 100)]
    assert await cache.get("too large") is None
    assert await cache.capacity() == 1_000_000


@asynchronous
async def test_a_value_in_memory_expires():
    cache = open_cache(None, 1_000_000)
    await cache.put("lasting", b"1", ttl=999)
    await cache.put("passing", b"2", ttl=0.01)
    await asyncio.sleep(0.02)
    assert (await cache.get("lasting"), await cache.get("passing")) == (b"1", None)


@asynchronous
async def test_callers_share_a_computation_even_if_its_value_is_not_stored():
    cache, computed = open_cache(None, 0), []

    async def compute():
        computed.append(await asyncio.sleep(0.01))
        return [b"value"]

    callers = [cache.get_or_compute(["key"], compute, wait=wait) for wait in (False, True, False)]
    assert await asyncio.gather(*callers) == [[b"value"], [b"value"], None]
    assert len(computed) == 1


@asynchronous
async def test_values_that_are_computed_together_are_found_up_to_the_first_that_is_missing():
    cache = open_cache(None, 1_000_000)
    await cache.put("d", b"old")
    for values in ([b"1", b"2"], [b"3", b"4"]):
        assert await cache.get_or_compute([*"abcd"], partial(asyncio.sleep, 0, values)) == [b"1", b"2"]
    assert await cache.get_each(["b", "c", "a"]) == [b"2", None, b"1"]


@asynchronous
async def test_batches_in_memory_get_only_the_room_that_tokens_leave():
    cache, tokens = open_cache(None, 1_000_000), [f"chunk:{number}" for number in range(9)]
    kept = []
    for key in tokens:
        await cache.put(key, bytes(99_000))
        for number in range(20):
            await cache.put_batches(f"run:{number}", bytes(99_000), ttl=99)
        kept.append(sum([await cache.get(f"run:{number}") is not None for number in range(20)]))
    assert kept == [9, 8, 7, 6, 5, 4, 3, 2, 1] and all(await cache.get_each(tokens))
