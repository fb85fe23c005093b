"""What the imitations of remote services share: an HTTP server on loopback that counts what it sends."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, data=b"", headers=None):
        body = b"" if self.command == "HEAD" else data
        with self.server.counting:
            self.server.sent += len(body)
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def answer_range(self, data, headers):
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer(200, data, headers)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, len(data))
        self.answer(
            206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        )


class Host(ThreadingHTTPServer):
    """A context manager. `sent` counts the bytes of its answers' bodies."""

    request_queue_size = 64

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url, self.sent, self.counting = f"http://127.0.0.1:{self.server_port}", 0, threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client hangs up once it has what it needs."""
