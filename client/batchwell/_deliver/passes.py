"""A line in the trainer's log when a source starts another pass."""

import logging
import math

from batchwell._deliver.accounts import Ledger
from batchwell.v1.service_pb2 import StreamBatchesRequest

# After this many passes, a source is logged only when its number of passes has doubled.
_EVERY_PASS_UP_TO = 10

_log = logging.getLogger("batchwell")


class PassLog:
    """Logs on rank 0 only. It warns under `repeat`. Otherwise `epochs` asked for the pass, so it is info."""

    def __init__(self, request: StreamBatchesRequest, start: Ledger) -> None:
        self._is_on = request.rank == 0
        self._level = logging.WARNING if request.spec.repeat else logging.INFO
        self._logged = {name: math.ceil(account.passes) for name, account in start.present.items()}

    def note(self, ledger: Ledger) -> None:
        for name, account in ledger.present.items() if self._is_on else ():
            number, last = math.ceil(account.passes), max(self._logged.get(name, 1), 1)
            if number > last and (last < _EVERY_PASS_UP_TO or number >= 2 * last):
                self._logged[name] = number
                message = 'The source "%s" has started pass %d over its data, and has given %s tokens so far.'
                _log.log(self._level, message, name, number, f"{account.tokens:,}")
