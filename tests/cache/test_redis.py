import asyncio
import gc
import itertools
import logging
import os
import signal
import time
from contextlib import asynccontextmanager

import pytest

from batchwell_server.cache.cache import open_cache
from batchwell_server.cache.redis import LEASE_SECONDS
from tests.support.redis import Redis, redis_cluster
from tests.support.waiting import asynchronous, eventually

KEYS = [f"key-{number}" for number in range(12)]


@asynccontextmanager
async def replica(url, patient=True):
    """Unless a test is about the timeout, a Redis that is slow on a busy machine must not count as away."""
    timeouts = f"{'&' if '?' in url else '?'}socket_timeout=30&socket_connect_timeout=30"
    cache = open_cache(url + timeouts * patient, 0)
    try:
        yield cache
    finally:
        await cache.close()


def giving(value, seconds=0):
    return lambda: asyncio.sleep(seconds, [value])


def stored(redis):
    return [(node.client, name) for node in redis.nodes for name in node.client.scan_iter()]


async def fill(cache):
    for key in KEYS:
        assert await cache.get_or_compute([key], giving(key.encode())) == [key.encode()]


async def works(cache):
    await fill(cache)
    return await cache.get_each(KEYS * 3) == [key.encode() for key in KEYS * 3]


@pytest.fixture(autouse=True)
def no_collection():
    """With the trainers imported, a collection on a busy machine can stop this process for a whole lease."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def levels(caplog):
    """The levels of the cache's log lines so far. No line may hold the password."""
    caplog.set_level(logging.INFO, "batchwell_server")
    yield lambda: [record.levelname for record in caplog.records if record.name.startswith("batchwell")]
    assert not any("s3cret" in record.getMessage() for record in caplog.get_records("call"))


@asynchronous
async def test_one_replica_reads_what_another_wrote(redis):
    async with replica(redis.url) as writer, replica(redis.url) as reader:
        for key, value in zip(KEYS, itertools.cycle([b"", b"\0", os.urandom(1 << 20)])):
            assert await reader.get(key) is None
            await writer.put(key, value)
            assert await reader.get(key) == value
        assert all(node.client.dbsize() for node in redis.nodes)
        assert await reader.capacity() == len(redis.nodes) * 32 << 20
        assert "127.0.0.1" in str(reader) and "s3cret" not in str(reader)


@asynchronous
async def test_only_a_value_with_a_time_to_live_expires(redis):
    async with replica(redis.url) as cache:
        await cache.put("lasting", b"1")
        await cache.put("passing", b"2", ttl=60)
        ttls = {name: client.ttl(name) for client, name in stored(redis)}
        assert ttls == {b"batchwell:lasting": -1, b"batchwell:passing": pytest.approx(55, abs=5)}


DAMAGE = {
    "a changed byte": lambda client, name: client.setrange(name, 17, b"?"),
    "another format": lambda client, name: client.setrange(name, 7, b"\xff"),
    "cut short": lambda client, name: client.set(name, client.get(name)[:-1]),
    "empty": lambda client, name: client.set(name, b""),
    "another type": lambda client, name: client.delete(name) and client.rpush(name, b"x"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@asynchronous
async def test_a_damaged_value_is_a_miss_and_is_mended(redis, damage, levels):
    async with replica(redis.url) as cache:
        await fill(cache)
        for client, name in stored(redis):
            DAMAGE[damage](client, name)
        assert [await cache.get(key) for key in KEYS] == await cache.get_each(KEYS) == [None] * len(KEYS)
        assert await works(cache)
        assert levels() == []


@asynchronous
async def test_a_value_under_another_key_is_a_miss(redis):
    async with replica(redis.url) as cache:
        await cache.put("{slot}a", b"value")
        [(client, name)] = stored(redis)
        client.copy(name, "batchwell:{slot}b")
        assert (await cache.get("{slot}a"), await cache.get("{slot}b")) == (b"value", None)


@asynchronous
async def test_a_value_that_would_evict_much_is_computed_and_not_stored(redis):
    async with replica(redis.url) as cache:
        assert await cache.get_or_compute(["large"], giving(bytes(9 << 20))) == [bytes(9 << 20)]
        assert stored(redis) == []


@asynchronous
async def test_replicas_compute_a_value_once_even_when_that_outlasts_a_lease(redis):
    computed = []

    async def compute():
        computed.append(await asyncio.sleep(LEASE_SECONDS * 1.2))
        return [b"value"]

    async with replica(redis.url) as one, replica(redis.url) as two:
        values = await asyncio.gather(*(cache.get_or_compute(["key"], compute) for cache in [one, two] * 3))
    assert values == [[b"value"]] * 6
    assert len(computed) == 1


@asynchronous
async def test_a_caller_need_not_wait_for_a_holder_and_takes_over_from_a_cancelled_one(redis):
    async with replica(redis.url) as one, replica(redis.url) as two:
        holder = asyncio.create_task(one.get_or_compute(["key"], giving(b"never", 999)))
        await eventually(lambda: stored(redis))
        assert await one.get_or_compute(["key"], giving(b"mine"), wait=False) is None
        assert await two.get_or_compute(["key"], giving(b"mine"), wait=False) is None
        holder.cancel()
        assert await two.get_or_compute(["key"], giving(b"mine")) == [b"mine"]


@pytest.mark.parametrize("milliseconds", [300, None])
@asynchronous
async def test_a_lease_that_nobody_renews_is_taken_over(redis, milliseconds):
    async with replica(redis.url) as cache:
        await cache.put("lease:key", b"", milliseconds and milliseconds / 1000)
        assert await cache.get_or_compute(["key"], giving(b"value")) == [b"value"]


@asynchronous
async def test_the_lease_of_a_replica_whose_work_has_stalled_is_taken_over():
    with Redis() as redis:
        async with replica(redis.url) as stalled, replica(redis.url) as other:
            stalled.is_stalled = lambda: True
            holding = asyncio.create_task(stalled.get_or_compute(["key"], giving(b"late", 3600)))
            await eventually(lambda: redis.client.keys("batchwell:lease:*"))
            assert await other.get_or_compute(["key"], giving(b"taken over")) == [b"taken over"]
            holding.cancel()


@asynchronous
async def test_a_failed_computation_raises_and_frees_its_lease(redis):
    async def fail():
        raise KeyError("broken")

    async with replica(redis.url) as cache:
        with pytest.raises(KeyError):
            await cache.get_or_compute(["key"], fail)
        assert stored(redis) == []


@asynchronous
async def test_a_full_redis_is_still_read_and_is_written_again_when_it_has_room(redis, levels):
    async with replica(redis.url) as cache:
        await cache.put("old", b"value")
        for node in redis.nodes:
            node.client.config_set("maxmemory", 1)
        try:
            assert not await works(cache)
            assert await cache.get("old") == b"value"
        finally:
            for node in redis.nodes:
                node.client.config_set("maxmemory", "32mb")
        assert await works(cache)
        assert levels() == ["WARNING", "INFO"]


@pytest.mark.parametrize("fault", ["frozen", "killed"])
@asynchronous
async def test_an_absent_redis_is_left_alone_and_used_again_when_it_is_back(redis, fault, levels):
    node = redis.nodes[-1]
    async with replica(redis.url, patient=False) as cache:
        assert await works(cache)
        node.stop() if fault == "killed" else node.process.send_signal(signal.SIGSTOP)
        try:
            # With a timeout for each call, this would outlast the test.
            for _ in range(50):
                assert not await works(cache)
        finally:
            node.start() if fault == "killed" else node.process.send_signal(signal.SIGCONT)
        await eventually(lambda: works(cache))
        await eventually(lambda: "INFO" in levels())  # Another thread logs it.
        assert levels() == ["WARNING", "INFO"]


@asynchronous
async def test_a_busy_event_loop_and_512_callers_are_no_outage(redis, levels):
    value = os.urandom(64 << 10)
    async with replica(redis.url, patient=False) as cache:
        await cache.put("key", value)
        reads = asyncio.gather(*(cache.get("key") for _ in range(512)))
        await asyncio.sleep(0)
        stop = time.monotonic() + 1.2
        while time.monotonic() < stop:
            pass
        assert all(read == value for read in await reads)
        assert levels() == []


@asynchronous
async def test_redis_may_start_after_the_cache(levels):
    with Redis() as late:
        late.stop()
        async with replica(late.url) as cache:
            assert not await works(cache)
            assert await cache.capacity() == 0
            late.start()
            await eventually(lambda: works(cache))
            await eventually(lambda: "INFO" in levels())
            assert levels() == ["WARNING", "INFO"]


@asynchronous
async def test_a_wrong_password_is_logged_once_and_only_slows(levels, caplog):
    with Redis("--requirepass", "other") as node:
        async with replica(f"redis://:s3cret@127.0.0.1:{node.port}") as cache:
            assert not await works(cache)
            await eventually(levels)
    assert levels() == ["WARNING"]
    assert "password" in caplog.text


@asynchronous
async def test_a_table_gives_all_the_values_asked_for_or_none(redis):
    values = [os.urandom(number * 1000) for number in range(100)]
    async with replica(redis.url) as writer, replica(redis.url) as reader:
        assert await writer.shared.put_table("rows:a", [values[:5], values[5:]], ttl=60)
        assert await reader.shared.get_from_table("rows:a", [99, 0, 7]) == [values[99], b"", values[7]]
        assert await reader.shared.get_from_table("rows:a", [7, 100]) is None
        [(client, name)] = stored(redis)
        assert client.ttl(name) > 0
        client.hset(name, 7, client.hget(name, 8))
        assert await reader.shared.get_from_table("rows:a", [8, 7]) is None
        assert await reader.shared.get_from_table("rows:a", [8]) == [values[8]]
        client.delete(name)
        client.set(name, "no table")
        assert not await writer.shared.put_table("rows:a", [values], ttl=60)
        # No answer to the refused write is left for a later command.
        await writer.put("b", b"value")
        assert await writer.get("b") == b"value"
        await writer.shared.delete("b")
        assert stored(redis) == []


@asynchronous
async def test_a_table_follows_its_slot_to_another_node_of_a_cluster(levels):
    with redis_cluster() as nodes:
        slot = nodes[0].client.execute_command("CLUSTER", "KEYSLOT", "{a}")
        old, new = nodes[-1].client, nodes[0].client
        old_id, new_id = (client.execute_command("CLUSTER", "MYID") for client in (old, new))

        async def round_trip(key):
            return await cache.shared.put_table(key, [[b"0", b"1"], [b"2"]], ttl=60) and (
                await cache.shared.get_from_table(key, [2, 0]) == [b"2", b"0"]
            )

        async with replica(nodes[0].url) as cache:
            await cache.put("b", b"learns where the slots are")
            new.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old_id)
            old.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id)
            assert await round_trip("{a}:while it moves")
            for node in nodes:
                node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new_id)
            assert await round_trip("{a}:when it has moved")
        assert [new.ttl(name) > 0 for name in new.keys("*{a}*")] == [True, True]
        assert levels() == []


@asynchronous
async def test_a_user_with_the_first_releases_rights_is_told_why_it_shares_no_window(caplog):
    rights = ["~batchwell:*", "+get", "+set", "+del", "+pttl", "+pexpire", "+info"]
    with Redis("--user", "batchwell", "on", ">s3cret", *rights) as node:
        async with replica(f"redis://batchwell:s3cret@127.0.0.1:{node.port}") as cache:
            assert cache.shared.takes_table(3) and not await cache.shared.put_table(
                "rows:a", [[b"row"]], ttl=60
            )
            assert not cache.shared.takes_table(3) and await works(cache)
    assert "+hset and +hmget" in caplog.text


@asynchronous
async def test_batches_never_push_out_tokens(redis):
    """The tokens alone take most of the room, and as many batches come between them."""
    value, keys = os.urandom(100_000), [f"chunk:{number}" for number in range(190 * len(redis.nodes))]

    def batches():
        return [name for _, name in stored(redis) if name.startswith(b"batchwell:run:")]

    async with replica(redis.url) as cache:
        for number, key in enumerate(keys):
            await cache.put(key, value)
            await cache.put_batches(f"run:{number}", value, ttl=60)
            assert number != 20 or len(batches()) == 21
        await eventually(lambda: not batches())
        assert all(await cache.get_each(keys))


@asynchronous
async def test_reading_many_large_values_at_once_pushes_out_no_tokens():
    """Redis counts the answers that it has not sent yet against its memory."""
    with Redis("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru") as redis:
        async with replica(redis.url) as cache:
            await cache.put_large("image", image := os.urandom(2 << 20))
            for number in range(100):
                await cache.put(f"chunk:{number}", os.urandom(100_000))
            assert await cache.get_each_large(["image"] * 64) == [image] * 64
        assert redis.client.info("stats")["evicted_keys"] == 0
