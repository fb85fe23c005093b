"""What became of the records of one iteration, and warnings when much is lost."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

MUCH = 0.05

_GROUPS = ("dropped", "skipped", "cut", "noted")
_ADVICE = "`batchwell stats` shows what is lost, and which setting would keep it."

_log = logging.getLogger("batchwell")


@dataclass
class Tally:
    counters: Counter[str] = field(default_factory=Counter)
    delivered: int = 0
    tokens: int = 0
    batches: int = 0
    waited_seconds: float = 0.0

    def report(self) -> dict[str, Any]:
        groups: dict[str, dict[str, int]] = {group: {} for group in _GROUPS}
        for key, count in sorted(self.counters.items()):
            group, _, name = key.partition(".")
            if name and count:
                groups.setdefault(group, {})[name] = count
        return {
            "read": self.delivered + sum(groups["dropped"].values()) + sum(groups["skipped"].values()),
            "delivered": self.delivered,
            **groups,
            "batches": self.batches,
            "waited_seconds": self.waited_seconds,
        }

    def warn(self, warned: set[str]) -> None:
        """Log each kind of loss that is large and not yet in `warned`."""
        for kind, message in self._findings():
            if kind not in warned:
                warned.add(kind)
                _log.warning("%s %s", message, _ADVICE)

    def _findings(self) -> Iterator[tuple[str, str]]:
        report = self.report()
        wanted = report["read"] - report["skipped"].pop("other_split", 0)
        for group in ("dropped", "skipped"):
            if (lost := sum(report[group].values())) > MUCH * wanted:
                yield group, f"{_share(lost, wanted)} records were {group} ({_listed(report[group])})."
        if (cut := report["cut"].get("tokens", 0)) > MUCH * (self.tokens + cut):
            yield "cut", f"{_share(cut, self.tokens + cut)} tokens were cut from examples that are too long."
        if report["noted"]:
            yield "noted", f"Some records deserve a look ({_listed(report['noted'])})."


def _share(part: int, whole: int) -> str:
    return f"{part:,} ({part / whole:.0%}) of {whole:,}"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())
