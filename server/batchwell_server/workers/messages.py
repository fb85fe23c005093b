"""What a server and its workers send each other: a header, and a pickle. No other process can reach them."""

import struct
from typing import NamedTuple

# To a worker: the call's id, a number for its job, and the size of the pickled function and arguments.
# A size of 0 tells the worker that nobody waits for that call any more.
TO_WORKER = struct.Struct("<qqQ")
# From a worker: the call's id, and the size of its pickled result and error.
FROM_WORKER = struct.Struct("<qQ")

# The call id of the first answer, which says that the preload is done.
PRELOAD = 0
# In place of a call id: the pickle is a `Report`.
REPORT = -1


class Read(NamedTuple):
    file: str
    seconds: float


class Report(NamedTuple):
    # By call id, the calls that spend their time waiting for files, and the read that each has open.
    slow_readers: dict[int, Read | None]
    # Whether some call is computing. If none is, using no CPU time doesn't mean that the worker is frozen.
    computes: bool
