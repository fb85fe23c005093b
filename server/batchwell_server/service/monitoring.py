"""The HTTP port for `/metrics`, and for the probes `/healthz` and `/readyz`, which need no gRPC or TLS."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from prometheus_client import MetricsHandler

from batchwell.errors import SpecError
from batchwell_server.service.access import split_address


@contextmanager
def monitoring(address: str, probes: Mapping[str, Callable[[], bool]]) -> Iterator[str]:
    """Serve from a thread, and yield the address with the port that was bound."""
    host, port = split_address("--metrics", address)

    class Handler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path not in probes:
                return super().do_GET()
            self.send_response(200 if probes[self.path]() else 503)
            return self.end_headers()

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise SpecError(
            f"Can't serve metrics on {address}: {error.strerror}. Pass another address with --metrics."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"{address.rpartition(':')[0]}:{server.server_port}"
        finally:
            server.shutdown()
