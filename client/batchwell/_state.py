"""A place in a stream, and the dict that stands for it in a checkpoint."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from batchwell._deliver.accounts import Ledger
from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Accounts
from batchwell.v1.service_pb2 import Resolution

# Version 1 is of the legacy order, which was the only one at first. Version 2 is of the other orders.
VERSION = 2

_TYPES = {"version": int, "epoch": int, "step": int, "position": str, "fingerprint": str}
_REMEDY = "Pass what state_dict() or batch.info.state gave, unchanged."


@dataclass(frozen=True)
class State:
    epoch: int = 0
    step: int = 0  # The number of the next step.
    position: bytes = b""  # Empty at the start of the epoch.
    fingerprint: Mapping[str, str] = field(default_factory=dict)  # Empty before the first batch ever.
    # Whether it is of the legacy order, while it has no fingerprint to say so.
    starts_legacy: bool = False
    # It is saved inside "position", since torch.distributed.checkpoint refuses a state with an extra key.
    ledger: Ledger = field(default_factory=Ledger)
    # As the server last said. It is not saved.
    skipped_files: Sequence[str] = field(default=(), compare=False)

    @property
    def is_legacy(self) -> bool:
        return "order" not in self.fingerprint if self.fingerprint else self.starts_legacy

    def at_start_of(self, epoch: int) -> "State":
        ledger = Ledger(self.ledger.earlier) if epoch == self.epoch else Ledger()
        if epoch > self.epoch:
            ledger = self.ledger.closed()
        return State(epoch, fingerprint=self.fingerprint, starts_legacy=self.starts_legacy, ledger=ledger)

    def resolved(self, resolution: Resolution) -> "State":
        """With what the server says of the job, which `at` needs."""
        ledger = self.ledger.opened(resolution.sources)
        fingerprint, skipped = dict(resolution.fingerprint), tuple(resolution.skipped_files)
        return replace(
            self, fingerprint=fingerprint, starts_legacy=False, ledger=ledger, skipped_files=skipped
        )

    def at(self, epoch: int, step: int, position: bytes, accounts: Accounts) -> "State":
        return State(
            epoch, step, position, self.fingerprint, False, self.ledger.at(accounts), self.skipped_files
        )

    def to_dict(self) -> dict[str, Any]:
        """
        >>> State(1, 7, b"abc", {"seed": "0"}).to_dict()
        {'version': 1, 'epoch': 1, 'step': 7, 'position': 'YWJj', 'fingerprint': '{"seed":"0"}'}
        """
        ledger = b"" if self.is_legacy else self.ledger.dump()
        return {
            "version": 1 if self.is_legacy else VERSION,
            "epoch": self.epoch,
            "step": self.step,
            "position": b".".join(map(base64.b64encode, [self.position, ledger])).decode().removesuffix("."),
            "fingerprint": json.dumps(dict(self.fingerprint), sort_keys=True, separators=(",", ":")),
        }

    @classmethod
    def from_dict(cls, saved: Any) -> Self:
        if not isinstance(saved, Mapping):
            raise SpecError(f"The state is a {type(saved).__name__}, not a dict. {_REMEDY}")
        if isinstance(version := saved.get("version"), int) and version > VERSION:
            raise SpecError(
                f"The state has version {version}, and this batchwell reads up to {VERSION}. "
                "Upgrade batchwell to the release that saved it."
            )
        for key, kind in _TYPES.items():
            if key not in saved:
                raise SpecError(f'The state has no "{key}". {_REMEDY}')
            if type(saved[key]) is not kind or (kind is int and not 0 <= saved[key] < 1 << 64):
                raise _damaged(key)
        try:
            position, accounts = (
                base64.b64decode(part, validate=True) for part in saved["position"].partition(".")[::2]
            )
            ledger = Ledger.load(accounts)
        except ValueError:
            raise _damaged("position") from None
        if saved["step"] and not position:
            raise _damaged("position")
        try:
            fingerprint = json.loads(saved["fingerprint"])
        except ValueError:
            raise _damaged("fingerprint") from None
        is_flat = isinstance(fingerprint, dict) and all(isinstance(one, str) for one in fingerprint.values())
        if not is_flat or (position and not fingerprint):
            raise _damaged("fingerprint")
        return cls(
            saved["epoch"], saved["step"], position, fingerprint, not fingerprint and version == 1, ledger
        )


def _damaged(key: str) -> SpecError:
    return SpecError(f'The state\'s "{key}" is damaged. {_REMEDY}')
