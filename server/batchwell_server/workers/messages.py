"""What a server and its workers send each other: a header, and a pickle. No other process can reach them."""

import struct
from typing import NamedTuple

# To a worker: a call's ticket, a number for its job, and the size of the pickled function and arguments.
# A size of 0 tells the worker that nobody waits for that call any more.
TO_WORKER = struct.Struct("<qqQ")
# From a worker: a call's ticket, and the size of its pickled result and error.
FROM_WORKER = struct.Struct("<qQ")

# The ticket of the first answer, which says that the preload is done.
PRELOAD = 0
# In place of a ticket: the pickle is a `Report`.
REPORT = -1


class Read(NamedTuple):
    file: str
    seconds: float


class Report(NamedTuple):
    # By ticket, the calls that spend their time waiting for files, and the read that each has open.
    slow_readers: dict[int, Read | None]
    # Whether some call is computing. If none is, the worker is right to use no processor time.
    computes: bool
