"""Which replica to ask next."""

import math
import os
import random
import re
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from batchwell._connect.private_server import PrivateServer
from batchwell.errors import SpecError

_HOST_AND_PORT = re.compile(r"(?:dns:///)?(?P<host>\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})")
_SHUN_SECONDS = 60


class Replica(NamedTuple):
    target: str  # What gRPC dials.
    name: str  # The address that led to it, which its certificate must match.

    def __str__(self) -> str:
        return self.name if self.name == self.target else f"{self.name} ({self.target})"


class Replicas:
    """The servers behind some addresses: those given, else BATCHWELL_ADDRESS, else a private one."""

    def __init__(self, address: str | Sequence[str] | None) -> None:
        if address is None:
            address = os.environ.get("BATCHWELL_ADDRESS") or None
        self.addresses = [] if address is None else _read_addresses(address)
        self.private = None if self.addresses else PrivateServer()
        self._failed_at: dict[Replica, float] = {}

    def __str__(self) -> str:
        return ", ".join(self.addresses) or "a private server"

    def in_order(self, rank: int) -> list[Replica]:
        """The rank's own replica, then the others at random so that they share a lost one's ranks.

        Those that failed lately come last. Names are looked up each time, which finds new replicas.
        """
        if self.private:
            address = self.private.address()
            return [Replica(address, address)]
        own, others = self._own_and_others(rank)
        random.SystemRandom().shuffle(others)  # The trainer's own random state is left alone.
        long_ago = time.monotonic() - _SHUN_SECONDS
        return sorted([own, *others], key=lambda one: max(self._failed_at.get(one, -math.inf), long_ago))

    def shun(self, replica: Replica) -> None:
        self._failed_at[replica] = time.monotonic()

    def is_shunned(self, replica: Replica) -> bool:
        return time.monotonic() < self._failed_at.get(replica, -math.inf) + _SHUN_SECONDS

    def own(self, rank: int) -> Replica:
        return self._own_and_others(rank)[0]

    def _own_and_others(self, rank: int) -> tuple[Replica, list[Replica]]:
        turn, first = divmod(rank, len(self.addresses))
        groups = [_look_up(address) for address in self.addresses]
        own = groups[first][turn % len(groups[first])]
        return own, [replica for group in groups for replica in group if replica != own]


def _read_addresses(given: str | Sequence[str]) -> list[str]:
    listed = given.split(",") if isinstance(given, str) else given
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(one, str) for one in listed):
        raise SpecError(
            'The address must be "HOST:PORT" or a list of those. Name the files with data=, '
            "and leave the address out for a private local server."
        )
    addresses = [address.strip() for address in listed]
    for address in addresses:
        match = _HOST_AND_PORT.fullmatch(address)
        if not (address.startswith("unix:") or (match and 0 < int(match["port"]) < 1 << 16)):
            raise SpecError(
                f'"{address.rpartition("@")[2]}" is no address. Pass "HOST:PORT" with no scheme, such as '
                '"localhost:50051", or "unix:PATH". Files are named with data=.'
            )
    return addresses


def _look_up(address: str) -> list[Replica]:
    """One replica for each IP address of the name, in the same order on every rank."""
    match = _HOST_AND_PORT.fullmatch(address)
    if not match or address.startswith("unix:"):
        return [Replica(address, address)]
    name = f"{match['host']}:{match['port']}"
    try:
        found = socket.getaddrinfo(match["host"].strip("[]"), match["port"], type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return [Replica(name, name)]  # Calling it fails with the reason, and is tried again.
    hosts = {(family, str(where[0])) for family, _, _, _, where in found}
    return [
        Replica(f"[{host}]:{match['port']}" if ":" in host else f"{host}:{match['port']}", name)
        for _, host in sorted(hosts)
    ]
