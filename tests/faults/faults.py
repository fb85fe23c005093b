"""Each fault strikes a cluster when its block is entered, and is mended when the block is left."""

import shutil
import signal
import time
from contextlib import contextmanager, suppress

import psutil

from batchwell_server.service.programs import CHUNK_WORKER


def _workers(replica):
    return psutil.Process(replica.process.pid).children()


def chunk_workers(replica):
    """Without the process that loads tokenizers."""
    found = []
    for worker in _workers(replica):
        with suppress(psutil.NoSuchProcess):
            found += [worker] * (worker.cmdline()[-1:] == [CHUNK_WORKER.name])
    return found


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def _down(replicas, number):
    for replica in replicas:
        replica.process.send_signal(number)
        replica.process.wait(60)
    try:
        yield
    finally:
        for replica in replicas:
            replica.start()


@contextmanager
def _frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def replica_killed(cluster, rng):
    return _down([cluster.busiest()], signal.SIGKILL)


def replica_frozen(cluster, rng):
    return _frozen(cluster.busiest().process)


@contextmanager
def replica_restarted(cluster, rng):
    replica = cluster.busiest()
    replica.stop()
    assert replica.process.returncode == 0, replica.log
    replica.start()
    yield


@contextmanager
def all_replicas_down(cluster, rng):
    with _down(cluster.replicas, signal.SIGKILL):
        time.sleep(rng.uniform(0.5, 2))
    yield


@contextmanager
def _killed(workers, rng):
    """Frozen first, so that they die holding calls."""
    _signal(workers, signal.SIGSTOP)
    time.sleep(rng.uniform(0.2, 0.4))
    _signal(workers, signal.SIGKILL)
    yield


def workers_killed(cluster, rng):
    return _killed([worker for replica in cluster.replicas for worker in _workers(replica)], rng)


def worker_killed(cluster, rng):
    return _killed(chunk_workers(cluster.busiest()), rng)


@contextmanager
def worker_frozen(cluster, rng):
    """With nothing cached, so that it is needed. Unless the fault ends soon, it has to be replaced."""
    _signal(workers := chunk_workers(cluster.busiest()), signal.SIGSTOP)
    try:
        with redis_flushed(cluster, rng), store_deleted(cluster, rng):
            yield
    finally:
        _signal(workers, signal.SIGCONT)


@contextmanager
def lease_holder_dead(cluster, rng):
    """With its workers frozen, a replica keeps its leases for some seconds. Yields those that it left."""
    replica, client = cluster.busiest(), cluster.redis.client
    _signal(_workers(replica), signal.SIGSTOP)
    client.flushall()
    lasting = earlier = set()
    for _ in range(10):
        time.sleep(0.3)
        leases = set(client.scan_iter("batchwell:lease:*", 1000))
        if lasting := leases & earlier:
            break
        earlier = leases
    with _down([replica], signal.SIGKILL):
        yield lasting


@contextmanager
def redis_killed(cluster, rng):
    cluster.redis.stop()
    try:
        yield
    finally:
        cluster.redis.start()


def redis_frozen(cluster, rng):
    return _frozen(cluster.redis.process)


@contextmanager
def redis_flushed(cluster, rng):
    cluster.redis.client.flushall()
    yield


@contextmanager
def redis_full(cluster, rng):
    cluster.redis.client.config_set("maxmemory", 1)
    try:
        yield
    finally:
        cluster.redis.client.config_set("maxmemory", 0)


def _damaging(rng):
    """Each value gets a bit flipped, loses its end, or is replaced by another."""
    other = b""

    def damaged(value):
        nonlocal other
        at, earlier, other = rng.randrange(len(value)), other, value
        flipped = value[:at] + bytes([value[at] ^ 1 << rng.randrange(8)]) + value[at + 1 :]
        return rng.choice([flipped, value[:at], earlier])

    return damaged


@contextmanager
def values_damaged(cluster, rng):
    client, damaged = cluster.redis.client, _damaging(rng)
    for name in sorted(client.scan_iter(count=1000)):
        if name.startswith(b"batchwell:rows:"):
            if rows := client.hgetall(name):
                client.hset(name, mapping={row: value and damaged(value) for row, value in rows.items()})
        elif value := client.get(name):
            client.set(name, damaged(value), keepttl=True)
    yield


@contextmanager
def store_damaged(cluster, rng):
    damaged = _damaging(rng)
    for path in sorted(cluster.store.glob("batchwell-store/??/*")):
        if value := path.read_bytes():
            path.write_bytes(damaged(value))
    yield


@contextmanager
def store_deleted(cluster, rng):
    shutil.rmtree(cluster.store, ignore_errors=True)  # Replicas are writing to it.
    yield


REDIS_FAULTS = [redis_killed, redis_frozen, redis_flushed, redis_full, values_damaged]
