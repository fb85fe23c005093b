"""The commands for a Redis hash of many numbered values.

The client's own `hset` copies each value four times, and its `hmget` takes longer to encode a field's name
than Redis takes to send the value. So these are encoded here, and sent on one of the client's connections.
If a cluster answers that the key has moved, the client's own commands follow it, and learn the new place.
"""

from collections.abc import Sequence
from typing import Any

import hiredis
from redis import RedisCluster
from redis.exceptions import AskError

from batchwell_server.cache.connection import Client
from batchwell_server.store.framing import numbered_headers


def set_fields(
    client: Client, name: str, first: int, values: Sequence[bytes | memoryview], milliseconds: int
) -> None:
    """Store the values with their checksums under the numbers from `first` on, and set the time to live."""
    key, numbers = name.encode(), range(first, first + len(values))
    start = b"*%d\r\n$4\r\nHSET\r\n$%d\r\n%b" % (2 + 2 * len(values), len(key), key)
    pieces: list[bytes | memoryview] = [start]
    headers = numbered_headers(name, numbers, values)
    for number, header, value in zip(numbers, headers, values, strict=True):
        field, size = b"%d" % number, len(header) + len(value)
        pieces += b"\r\n$%d\r\n%b\r\n$%d\r\n%b" % (len(field), field, size, header), value
    try:
        _send(client, name, b"".join([*pieces, b"\r\n"]), _pack("PEXPIRE", name, milliseconds))
    except AskError:
        for number, header, value in zip(numbers, headers, values, strict=True):
            client.hset(name, str(number), header + value)
        client.pexpire(name, milliseconds)


def get_fields(client: Client, name: str, numbers: Sequence[int]) -> list[Any]:
    """Each value as it is stored, or None where it is missing."""
    try:
        stored: list[Any] = _send(client, name, _pack("HMGET", name, *numbers))[0]
    except AskError:
        stored = client.hmget(name, numbers)
    return stored


def _pack(*words: str | int) -> bytes:
    packed: bytes = hiredis.pack_command(words)  # type: ignore[arg-type]  # Its stub allows only one word.
    return packed


def _send(client: Client, name: str, *commands: bytes) -> list[Any]:
    node: Any = client
    if isinstance(client, RedisCluster):
        node = client.get_redis_connection(client.get_node_from_key(name))
    connection = node.connection_pool.get_connection()
    try:
        connection.send_packed_command(commands)
        return [connection.read_response() for _ in commands]
    except BaseException:
        connection.disconnect()  # Or its next user would get the answers that are still unread.
        raise
    finally:
        node.connection_pool.release(connection)
