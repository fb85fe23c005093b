"""Ports for servers that can't choose their own."""

import socket

_given = set()


def free_port():
    """Never the same one twice: the server of an earlier one may not have started yet, or may start again."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _given:
            _given.add(port)
            return port
