"""A proxy whose backend has failed may end a call without a gRPC status. The trainer must go on."""

import socketserver
import struct
import threading
from contextlib import contextmanager, suppress

import pytest

from batchwell import BatchDataset, BatchwellError, UnavailableError
from batchwell._connect.status import CHECKS_FIELDS
from tests.support.scripted import RESOLUTION, Scripted, counting, numbered_packet, numbers

# HTTP/2's types of frames, and their flags.
DATA, HEADERS, RST_STREAM, SETTINGS = 0, 1, 3, 4
END_STREAM, ACK, END_HEADERS = 1, 1, 4
PREFACE_BYTES = 24


def frame(kind, flags, payload=b"", stream=1):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def headers(fields, flags=0):
    block = b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in fields.items())
    return frame(HEADERS, END_HEADERS | flags, block)


def message(response):
    body = response.SerializeToString()
    return struct.pack(">BI", 0, len(body)) + body


BEGUN = headers({b":status": b"200", b"content-type": b"application/grpc", CHECKS_FIELDS.encode(): b"1"})
ONE_BATCH = BEGUN + frame(DATA, 0, message(RESOLUTION) + message(numbered_packet([0])))
ANSWERS = {
    "no message": BEGUN + frame(DATA, END_STREAM),
    "after a message": ONE_BATCH + frame(DATA, END_STREAM),
    "inside a message": ONE_BATCH + frame(DATA, END_STREAM, message(numbered_packet([7]))[:-3]),
    "empty trailers": ONE_BATCH + headers({b"server": b"proxy"}, END_STREAM),
    "a reset": ONE_BATCH + frame(RST_STREAM, 0, (2).to_bytes(4)),
    "an error page": headers({b":status": b"504", b"content-type": b"text/html"})
    + frame(DATA, END_STREAM, b"<html>Gateway Time-out</html>"),
}


@contextmanager
def proxy(answer):
    """Its address. It gives every connection's first call these frames."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                self.rfile.read(PREFACE_BYTES)
                self.wfile.write(frame(SETTINGS, 0, stream=0) + frame(SETTINGS, ACK, stream=0))
                while head := self.rfile.read(9):
                    self.rfile.read(int.from_bytes(head[:3]))
                    if head[3] == DATA and head[4] & END_STREAM:
                        self.wfile.write(answer)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("ending", ANSWERS)
def test_a_call_that_ends_without_a_status_goes_on_at_another_replica(ending):
    with proxy(ANSWERS[ending]) as broken, Scripted(counting(3)) as sound:
        for rank in (0, 1):  # One of them starts at the proxy.
            assert numbers(BatchDataset([broken, sound.address], rank=rank, world_size=2)) == [0, 1, 2]


def test_a_proxy_that_never_gives_a_status_is_tried_until_the_timeout():
    with proxy(ANSWERS["no message"]) as broken, pytest.raises(UnavailableError, match=r"for 0\.2 s"):
        list(BatchDataset(broken, timeout=0.2))


def test_an_exception_in_a_server_is_not_taken_for_a_proxy():
    def script(request, context):
        yield RESOLUTION
        raise ValueError("a bug")

    with Scripted(script) as server, pytest.raises(BatchwellError, match="failed with UNKNOWN"):
        list(BatchDataset(server.address))
    assert len(server.requests) == 1
