"""Who can reach a replica, and who may call it."""

import hmac
import ipaddress
import socket
import ssl
from collections.abc import Iterable

import grpc

from batchwell.errors import SpecError
from batchwell_server.service.settings import Settings


def split_address(flag: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise SpecError(f'{flag} is "{address}". Pass HOST:PORT, such as 127.0.0.1:50051.')
    return host.strip("[]"), int(port)


def bind(server: grpc.aio.Server, settings: Settings) -> str:
    """Open the port, unless a public one would have no authentication. Returns the address with its port."""
    if settings.listen.startswith("unix:"):
        server.add_insecure_port(settings.listen)
        return settings.listen
    host, _ = split_address("--listen", settings.listen)
    credentials = _tls_credentials(settings)
    if not (settings.auth_token or settings.tls_client_ca or settings.insecure or _is_loopback(host)):
        raise SpecError(
            f"Anyone who can reach {settings.listen} could read every file under the data roots. Set "
            "BATCHWELL_AUTH_TOKEN, or ask for client certificates with --tls-client-ca, or pass --insecure."
        )
    try:
        if credentials:
            port = server.add_secure_port(settings.listen, credentials)
        else:
            port = server.add_insecure_port(settings.listen)
    except RuntimeError as error:
        raise SpecError(
            f"Can't listen on {settings.listen}: the port is taken, or the host is not this machine. "
            "Stop what uses the port, or pass another address with --listen."
        ) from error
    return f"{settings.listen.rpartition(':')[0]}:{port}"


def has_token(metadata: Iterable[tuple[str, str | bytes]], token: str) -> bool:
    expected = f"Bearer {token}".encode()
    offered = (str(value).encode() for key, value in metadata if key == "authorization")
    return any(hmac.compare_digest(value, expected) for value in offered)


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None)
    except socket.gaierror as error:
        raise SpecError(
            f'--listen names the unknown host "{host}". Pass an address of this machine.'
        ) from error
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)


def _tls_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    certificate, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (certificate or key or client_ca):
        return None
    if not (certificate and key):
        raise SpecError("TLS needs the server's certificate and its key. Pass --tls-cert and --tls-key.")
    try:
        # Load the files here for a clear error. gRPC would only say that it failed to bind.
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trial.load_cert_chain(certificate, key, password=b"")
        if client_ca:
            trial.load_verify_locations(client_ca)
    except OSError as error:
        raise SpecError(
            f"The TLS files can't be used ({error}). Pass PEM files: the certificate chain, its key with no "
            "passphrase, and the authority that signs the clients' certificates."
        ) from error
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), certificate.read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=client_ca is not None,
    )
