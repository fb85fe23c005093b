"""The `batchwell` command, which lives in the server's package and needs its dependencies."""

import sys
from importlib import import_module


def main() -> None:
    try:
        import_module("batchwell_server.__main__").main()
    except ModuleNotFoundError as error:
        sys.exit(
            f"batchwell: the command needs {error.name}. Install the server extra: "
            'pip install "PATH_TO_BATCHWELL[server]".'
        )
