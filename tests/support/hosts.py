"""A web server and an S3-compatible store on loopback, for remote sources."""

import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.session
import pytest
import requests
from botocore.config import Config

from tests.support.data import ROOT
from tests.support.ports import free_port
from tests.support.waiting import wait_until


class _Handler(SimpleHTTPRequestHandler):
    """Python's own file server, which ignores ranges, with ranges and faults to switch on."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        host, path = self.server, Path(self.translate_path(self.path))
        host.requests.append((self.path, dict(self.headers)))
        fault = host.faults.pop(0) if host.faults else None
        if host.read_fault and self.headers.get("Range") != "bytes=0-0":
            fault = host.read_fault()
        if target := host.redirects.get(self.path.partition("?")[0]):
            return self._answer(302, b"", {"Location": target})
        if isinstance(fault, int):
            return self._answer(fault, b"", {})
        if not path.is_file() or host.mode == "no ranges":
            return super().do_GET()
        data = path.read_bytes()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if host.mode == "no version":
            return self._answer(200, data, {}, fault)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, len(data))
        if start >= len(data):
            return self._answer(416, b"", {"Content-Range": f"bytes */{len(data)}"})
        stop = min(stop, start + 500) if host.mode == "short ranges" else stop
        headers = {"ETag": f'"{hash(data)}"', "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        self._answer(206, data[start:stop], headers, fault)

    def do_HEAD(self):
        """Only S3 clients ask so, and only to meet a fault."""
        self.do_GET()

    def _answer(self, status, data, headers, fault=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault else data)
        self.server.sent += len(data)
        self.close_connection = bool(fault)


class WebHost(ThreadingHTTPServer):
    """Each request uses up one of `faults`: None, an HTTP status, or "drop" for half of the body."""

    request_queue_size = 64

    def __init__(self, folder, mode="ranges"):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.mode, self.faults, self.redirects, self.requests, self.sent = mode, [], {}, [], 0
        self.read_fault = None

    @contextmanager
    def failing_reads(self, fault):
        """Files can still be listed, but reads get this HTTP status, or "hang" until the block ends."""
        over = threading.Event()
        self.read_fault = (lambda: over.wait() and None) if fault == "hang" else lambda: fault
        try:
            yield
        finally:
            self.read_fault = None
            over.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client hangs up once it has what it needs."""


@contextmanager
def minio(folder):
    """Gives a client with a bucket "corpus", and the variables with which batchwell reaches it."""
    program = shutil.which("minio", path=f"{os.environ['PATH']}:{ROOT}/.tools/bin")
    if not program:
        pytest.skip("minio is not installed; `make test` installs it")
    address, user, secret = f"127.0.0.1:{free_port()}", "tester", "dummy-secret"
    process = subprocess.Popen(
        [
            program,
            "server",
            "--quiet",
            "--address",
            address,
            "--certs-dir",
            folder / "certs",
            folder / "data",
        ],
        env={
            "HOME": str(folder),
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": secret,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        },
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    variables = {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ENDPOINT_URL_S3": f"http://{address}",
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }

    def is_ready():
        with socket.socket() as probe:
            listening = not probe.connect_ex(("127.0.0.1", int(address.partition(":")[2])))
        return listening and requests.get(f"http://{address}/minio/health/cluster", timeout=10).ok

    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            wait_until(is_ready)
            config = Config(retries={"max_attempts": 8})
            client = botocore.session.get_session().create_client(
                "s3", endpoint_url=f"http://{address}", config=config
            )
            client.create_bucket(Bucket="corpus")
            yield client, variables
    finally:
        process.kill()
        process.wait()
