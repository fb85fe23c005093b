"""Start a replica, and stop it cleanly."""

import asyncio
import logging
import signal
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import REGISTRY

from batchwell_server.cache.cache import open_cache
from batchwell_server.jobs.chunks import Chunks
from batchwell_server.jobs.contents import WindowRecords
from batchwell_server.jobs.images import ImageDecoder
from batchwell_server.jobs.indexing import Indexer
from batchwell_server.jobs.packets import Packets
from batchwell_server.jobs.resolver import Resolver
from batchwell_server.jobs.resuming import Resumer
from batchwell_server.jobs.seeking import Seeker
from batchwell_server.jobs.survey import Surveys
from batchwell_server.jobs.tokenizers import Tokenizers
from batchwell_server.jobs.windows import Windows
from batchwell_server.service.access import bind
from batchwell_server.service.calls import Calls, is_worth_logging
from batchwell_server.service.collector import ReplicaCollector
from batchwell_server.service.condition import Condition
from batchwell_server.service.monitoring import monitoring
from batchwell_server.service.programs import CHUNK_WORKER, LOADER
from batchwell_server.service.readiness import Readiness
from batchwell_server.service.servicer import SERVICE_NAME, Servicer
from batchwell_server.service.settings import Settings
from batchwell_server.sources.places.shared_ranges import share_ranges_in
from batchwell_server.store.store import open_store
from batchwell_server.workers.child import Child
from batchwell_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)

# How long one call may take before its worker is killed. It is far more than a chunk needs, because a resume
# deep in a file that can't be divided has to read everything before that point.
_CALL_SECONDS = 900
_WORKER_BYTES = 4 << 30
_GRACE_SECONDS = 2
# Threads start only as needed. There are many, so that listings which wait for a slow host can't use up all.
_THREADS = 256

_GRPC_OPTIONS = (
    # Otherwise a second server could silently bind a port that is in use.
    ("grpc.so_reuseport", 0),
    # Clients ping to notice a frozen replica, and the replica pings to notice a vanished client.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
)


@asynccontextmanager
async def replica(settings: Settings, started_loader: Child | None) -> AsyncIterator[asyncio.Event]:
    """A replica that serves inside the block. The event is set by SIGTERM and SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    logging.getLogger("grpc._cython.cygrpc").addFilter(is_worth_logging)
    server = grpc.aio.server(options=_GRPC_OPTIONS)
    address = bind(server, settings)
    calls = Calls(settings.auth_token, settings.max_streams)
    async with AsyncExitStack() as stack:
        readiness = Readiness()
        if settings.metrics:
            probes = {"/healthz": lambda: not calls.draining, "/readyz": readiness.is_ready}
            where = stack.enter_context(monitoring(settings.metrics, probes))
            log.info("Metrics at http://%s/metrics", where)
        servicer = await _assemble(settings, started_loader, calls, stack)
        server.add_generic_rpc_handlers([servicer.handler()])
        REGISTRY.register(collector := ReplicaCollector(servicer.condition))
        stack.callback(REGISTRY.unregister, collector)
        health_pb2_grpc.add_HealthServicer_to_server(readiness.checks, server)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        following = asyncio.create_task(readiness.follow(lambda: servicer.condition.is_ready))
        await server.start()
        log.info("%d workers, data roots %s, cache in %s", settings.workers, settings.roots, servicer.cache)
        log.info("Listening on %s", address)
        try:
            yield stop
        finally:
            log.info("Stopping")
            following.cancel()
            await readiness.checks.enter_graceful_shutdown()
            calls.drain()
            await server.stop(_GRACE_SECONDS)
    log.info("Stopped")


async def _assemble(
    settings: Settings, started_loader: Child | None, calls: Calls, stack: AsyncExitStack
) -> Servicer:
    memory = settings.memory_mib << 20
    cached = 0 if settings.redis else memory // 2
    store = settings.store and open_store(
        settings.store, settings.store_bytes, private=settings.store_private
    )
    cache = open_cache(settings.redis, cached, store or None)
    stack.push_async_callback(cache.close)
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="batchwell-")))
    share_ranges_in(scratch / "ranges")
    pool = partial(WorkerPool, timeout=_CALL_SECONDS, memory_bytes=_WORKER_BYTES)
    loader = await stack.enter_async_context(pool(1, LOADER, started=started_loader))
    workers = await stack.enter_async_context(pool(settings.workers, CHUNK_WORKER))
    cache.is_stalled = lambda: workers.is_stalled
    chunks = Chunks(cache, workers)
    indexer = Indexer(cache, chunks, settings.workers)
    for_plans = (memory - cached) // 16
    windows = Windows(cache, chunks, memory - cached - for_plans)
    packets = Packets(cache, windows, ImageDecoder(cache, workers), for_plans)
    surveys = Surveys(cache, chunks, indexer)
    for part in (windows, packets, surveys):
        stack.callback(part.close)
    tokenizers = Tokenizers(loader, workers, settings.roots, scratch, settings.trust_remote_code)
    resolver = Resolver(settings.roots, tokenizers, workers, settings.transforms, cache)
    return Servicer(
        calls=calls,
        resolver=resolver,
        resumer=Resumer(resolver, indexer, chunks, WindowRecords(cache)),
        indexer=indexer,
        surveys=surveys,
        packets=packets,
        seeker=Seeker(windows),
        cache=cache,
        condition=Condition(calls, cache, loader, workers),
    )
