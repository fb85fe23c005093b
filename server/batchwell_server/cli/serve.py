"""`batchwell serve`, and the private server that a client starts for itself."""

import asyncio
import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwell.errors import SpecError
from batchwell_server.service.settings import (
    DEFAULT_LISTEN,
    DEFAULT_MAX_STREAMS,
    DEFAULT_MEMORY_MIB,
    PRIVATE_STORE_MIB,
    Settings,
    usable_cores,
)
from batchwell_server.sources.computed.catalog import Catalog
from batchwell_server.sources.roots import DataRoots
from batchwell_server.sources.urls import scheme_of
from batchwell_server.workers.child import Child


def _flag(name: str, text: str, **more: Any) -> Any:
    variable = f"BATCHWELL_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=text, **more)


StoreFlag = Annotated[
    str | None, _flag("store", "Where tokens outlive the cache. Default: off.", metavar="DIR_OR_URL")
]
StoreSizeFlag = Annotated[
    int | None, _flag("store-size", "Bounds a store in a folder. Default: no bound.", metavar="MIB", min=1)
]


def serve(
    context: typer.Context,
    listen: Annotated[str, _flag("listen", "Where to listen.", metavar="HOST:PORT")] = DEFAULT_LISTEN,
    redis: Annotated[str | None, _flag("redis", "The cache. Default: this process.", metavar="URL")] = None,
    store: StoreFlag = None,
    store_size: StoreSizeFlag = None,
    data_root: Annotated[
        list[str] | None,
        _flag("data-root", "What clients may read. Repeatable. Default: this folder.", metavar="DIR_OR_URL"),
    ] = None,
    workers: Annotated[int | None, _flag("workers", "Default: one per core, up to 16.", min=1)] = None,
    metrics: Annotated[
        str | None, _flag("metrics", "Serve /metrics, /healthz and /readyz.", metavar="HOST:PORT")
    ] = None,
    auth_token: Annotated[str | None, _flag("auth-token", "What clients must send.", metavar="TOKEN")] = None,
    tls_cert: Annotated[Path | None, _flag("tls-cert", "The server's certificate chain.")] = None,
    tls_key: Annotated[Path | None, _flag("tls-key", "Its private key.")] = None,
    tls_client_ca: Annotated[Path | None, _flag("tls-client-ca", "Demand certificates signed by it.")] = None,
    insecure: Annotated[bool, _flag("insecure", "Let in anyone who can reach the port.")] = False,
    trust_remote_code: Annotated[
        bool, _flag("trust-remote-code", "Run the code of any tokenizer that a client names.")
    ] = False,
    transforms: Annotated[
        list[Path] | None,
        _flag("transforms", "Offer its public functions as transforms. Repeatable.", metavar="FILE.py"),
    ] = None,
    max_streams: Annotated[int, _flag("max-streams", "Refuse more than these.", min=1)] = DEFAULT_MAX_STREAMS,
    memory: Annotated[
        int, _flag("memory", "For windows, and for the cache without Redis.", metavar="MIB", min=1)
    ] = DEFAULT_MEMORY_MIB,
) -> None:
    """Serve batches until SIGTERM or Ctrl-C."""
    _start_logging(logging.INFO)
    if store_size and not store:
        raise SpecError(
            "--store-size (BATCHWELL_STORE_SIZE) has no store to bound. Name a folder with --store."
        )
    catalog = Catalog(transforms or ())
    if transforms and not catalog.names():
        raise SpecError(f"{transforms[0]} defines no public function. Define a transform in it with def.")
    settings = Settings(
        roots=DataRoots(data_root or ["."]),
        listen=listen,
        redis=redis,
        store=_unless_off(store),
        store_bytes=store_size and store_size << 20,
        workers=workers or usable_cores(),
        metrics=metrics,
        auth_token=auth_token and auth_token.strip(),
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
        insecure=insecure,
        trust_remote_code=trust_remote_code,
        transforms=catalog,
        max_streams=max_streams,
        memory_mib=memory,
    )
    asyncio.run(_serve(settings, context.obj, private=False))


def private(
    context: typer.Context, socket: Path, store: StoreFlag = None, store_size: StoreSizeFlag = None
) -> None:
    """Serve the process that started this one, until it closes our stdin."""
    _start_logging(logging.WARNING)
    store = _unless_off(store) if store else _store_in_user_cache()
    if store and not scheme_of(store):
        store_size = store_size or PRIVATE_STORE_MIB
    settings = Settings(
        roots=DataRoots(["."], unrestricted=True),
        listen=f"unix:{socket}",
        store=store,
        store_bytes=store_size and store_size << 20,
        store_private=True,
        transforms=Catalog(unrestricted=True),
        # Every rank on a machine starts a server of its own.
        workers=max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1),
        # The user who started this process is its operator, so their environment decides.
        trust_remote_code=os.environ.get("BATCHWELL_TRUST_REMOTE_CODE", "").lower() in ("1", "true", "yes"),
    )
    owner = os.getppid()
    asyncio.run(_serve(settings, context.obj, private=True))
    if os.getppid() != owner:  # The parent was killed, and can't remove its socket's folder.
        with contextlib.suppress(OSError):
            socket.parent.rmdir()


def _unless_off(store: str | None) -> str | None:
    word = (store or "off").strip().lower()
    if word in ("", "0", "1", "false", "true", "no", "yes", "none", "on"):
        raise SpecError(
            f'--store (BATCHWELL_STORE) is "{store}", but takes a folder, a URL or "off". '
            f"For a folder of that name, write ./{store}."
        )
    return None if word == "off" else store


def _store_in_user_cache() -> str | None:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    # A user in a container may have no home folder.
    return os.path.join(cache, "batchwell") if os.path.isabs(cache) else None


async def _serve(settings: Settings, loader: Child | None, private: bool) -> None:
    # Imported here, so that the other commands start quickly.
    from batchwell_server.service.replica import replica

    async with replica(settings, loader) as stop:
        if private:
            asyncio.get_running_loop().add_reader(sys.stdin, stop.set)
            print("ready", flush=True)
        await stop.wait()
        if private:
            asyncio.get_running_loop().remove_reader(sys.stdin)


def _start_logging(level: int) -> None:
    logging.basicConfig(format="%(asctime)s batchwell %(levelname)s %(message)s")
    logging.getLogger("batchwell_server").setLevel(level)
