"""Functions for worker processes to run. Workers can't import a test module."""

import os
import time
from pathlib import Path

from batchwell.errors import DataError
from batchwell_server.core.reads import reading


class PickyError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail(kind):
    raise {"data": DataError("line 3"), "key": KeyError("name"), "picky": PickyError(1, 2)}[kind]


def crash_once(marker):
    if not marker.exists():
        marker.touch()
        os._exit(3)
    return "mended"


def crash():
    os._exit(3)


def grow():
    hoard = []
    while len(hoard) < 200:
        hoard.append(b"x" * (10 << 20))
        time.sleep(0.01)


def hold(marker):
    """Create the marker, and run until it is removed."""
    Path(marker).touch()
    while Path(marker).exists():
        time.sleep(0.01)


def mark():
    os.environ["PRELOADED"] = "yes"


def read_while(marker, remote=True):
    """One read, which lasts until the marker is removed."""
    with reading("slow.jsonl", remote=remote):
        hold(marker)
    return time.monotonic()


def read_for_ever(marker):
    Path(marker).touch()
    while True:
        with reading("long.jsonl", remote=False):
            time.sleep(0.01)


def spin(marker):
    Path(marker).touch()
    while True:
        pass
