"""The bearer token and the TLS files, and what to say when a handshake fails."""

import contextlib
import os
import re
import socket
import ssl
from collections.abc import Mapping
from pathlib import Path

import grpc

from batchwell.errors import SpecError

File = str | os.PathLike[str]
Tls = bool | File | Mapping[str, File | None] | None

_PROBE_SECONDS = 1
_HUNG_UP = re.compile("failed to connect.*(closed|reset|end of|broken pipe|alert)", re.IGNORECASE)
_OTHER_NAME = "Its certificate is for another name. Use that name in the address."
_TLS_FAILURES = {
    "CERTIFICATE_VERIFY_FAILED": 'Its certificate is expired or not trusted. Pass its CA: tls="ca.pem".',
    "Hostname Verification": _OTHER_NAME,
    "is not in peer certificate": _OTHER_NAME,
    "WRONG_VERSION_NUMBER": "It does not speak TLS. Leave tls out, or give the server a certificate.",
}


class Credentials:
    def __init__(self, auth_token: str | None, tls: Tls) -> None:
        self.metadata = _read_token(auth_token)
        self._files = _read_tls(tls)

    def open_channel(self, target: str, options: list[tuple[str, str | int]]) -> grpc.Channel:
        if self._files is None:
            return grpc.insecure_channel(target, options)
        # Read for each connection, as certificates are renewed while a job runs.
        pem = {kind: path.read_bytes() for kind, path in self._files.items()}
        credentials = grpc.ssl_channel_credentials(pem.get("ca"), pem.get("key"), pem.get("cert"))
        return grpc.secure_channel(target, credentials, options)

    def explain(self, target: str, details: str) -> str | None:
        """The cause and remedy, if the connection failed over TLS, which no retry mends."""
        for sign, explanation in _TLS_FAILURES.items():
            if sign in details:
                return explanation
        return self._probe(target) if _HUNG_UP.search(details) else None

    def _probe(self, target: str) -> str | None:
        """gRPC says only "Socket closed" of a server that wants TLS, or another client certificate."""
        host, _, port = target.rpartition(":")
        try:
            context = _context(self._files or {})
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Nothing is sent.
            context.set_alpn_protocols(["h2"])
            with (
                socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS) as plain,
                context.wrap_socket(plain) as secured,
            ):
                if self._files is None:
                    return (
                        'It speaks TLS. Pass tls=True, or the CA that signed its certificate: tls="ca.pem".'
                    )
                with contextlib.suppress(ssl.SSLError, ConnectionError):
                    if secured.recv(1):  # A server that accepts us speaks first.
                        return None
        except (OSError, ValueError):
            return None
        refused = "this client certificate" if "cert" in self._files else "clients with no certificate"
        return (
            f"It refuses {refused}. "
            'Pass one that its client CA signed: tls={"ca": ..., "cert": ..., "key": ...}.'
        )


def _read_token(token: str | None) -> tuple[tuple[str, str], ...]:
    if token is None:
        token = os.environ.get("BATCHWELL_AUTH_TOKEN", "")
    if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
        raise SpecError("The auth token must be a string of printable ASCII on one line. Copy it again.")
    return (("authorization", f"Bearer {token.strip()}"),) if token.strip() else ()


def _read_tls(tls: Tls) -> dict[str, Path] | None:
    if tls is None or isinstance(tls, bool):
        return {} if tls else None
    given = dict(tls) if isinstance(tls, Mapping) else {"ca": tls}
    named = {kind: path for kind, path in given.items() if path is not None}
    if not set(named) <= {"ca", "cert", "key"} or ("cert" in named) != ("key" in named):
        raise SpecError(
            'tls takes True, a CA file, or {"ca": ..., "cert": ..., "key": ...} with cert and key together.'
        )
    for kind, path in named.items():
        if not isinstance(path, str | os.PathLike) or "-----" in str(path):
            raise SpecError(f"The {kind} of tls is not a path. Pass the path of a PEM file.")
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise SpecError(f'The {kind} of tls, "{path}", is not a readable file. Pass a PEM file.')
    files = {kind: Path(path).absolute() for kind, path in named.items()}
    try:
        _context(files)  # gRPC would only fail to connect, without a reason.
    except ssl.SSLError as error:
        raise SpecError(
            f"The files of tls can't be used ({error}). Pass PEM files, and the cert's own, unencrypted key."
        ) from None
    return files


def _context(files: Mapping[str, Path]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if "ca" in files:
        context.load_verify_locations(files["ca"])
    if "cert" in files:
        context.load_cert_chain(files["cert"], files["key"], password="")
    return context
