"""How much data each source has supplied since the training run began."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from batchwell.v1 import run_pb2


class Account(NamedTuple):
    tokens: int = 0
    examples: int = 0
    passes: float = 0.0


@dataclass(frozen=True)
class Ledger:
    """An account per source name. A server knows only the current epoch, so the client sums earlier ones."""

    earlier: Mapping[str, Account] = field(default_factory=dict)
    present: Mapping[str, Account] = field(default_factory=dict)

    def opened(self, sources: Iterable[str]) -> Self:
        """Start the current epoch, with an empty account for each source in the server's order."""
        return replace(self, present=dict.fromkeys(sources, Account()))

    def at(self, accounts: run_pb2.Accounts) -> Self:
        """Take the server's accounts for this epoch. Call `opened` first. The legacy order sends none."""
        numbers = map(Account, accounts.tokens, accounts.examples, accounts.passes)
        return replace(self, present=dict(zip(self.present, numbers, strict=False)))

    def closed(self) -> "Ledger":
        """Return the ledger for a later epoch, in which all accounts so far count as earlier."""
        return Ledger({name: account for name, account in self.totals().items() if account.examples})

    def totals(self) -> dict[str, Account]:
        totals = dict(self.earlier)
        for name, new in self.present.items():
            old = totals.get(name, Account())
            totals[name] = Account(
                old.tokens + new.tokens, old.examples + new.examples, old.passes + new.passes
            )
        return totals

    def report(self) -> dict[str, dict[str, Any]]:
        return {name: account._asdict() for name, account in sorted(self.totals().items())}

    def dump(self) -> bytes:
        """
        >>> Ledger.load(Ledger(present={"web": Account(90, 2, 0.5)}).dump()).report()
        {'web': {'tokens': 90, 'examples': 2, 'passes': 0.5}}
        """
        parts = [self.earlier, self.present]
        return json.dumps(parts, separators=(",", ":")).encode() if any(parts) else b""

    @classmethod
    def load(cls, data: bytes) -> Self:
        """Parse the output of `dump`. Raises ValueError for anything else."""
        try:
            earlier, present = (
                {name: Account(int(one[0]), int(one[1]), float(one[2])) for name, one in part.items()}
                for part in json.loads(data or b"[{},{}]")
            )
        except (AttributeError, LookupError, OverflowError, TypeError) as error:
            raise ValueError(error) from error
        return cls(earlier, present)
