"""What became of the records of one iteration, and warnings when much is lost."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwell.v1.run_pb2 import Step

_MUCH = 0.05
_GROUPS = ("dropped", "skipped", "cut", "noted")

_log = logging.getLogger("batchwell")


@dataclass
class Tally:
    warns: bool = False
    warned: set[str] = field(default_factory=set)  # The kinds of loss that the log already has.
    counters: Counter[str] = field(default_factory=Counter)
    delivered: int = 0
    tokens: int = 0
    batches: int = 0
    waited_seconds: float = 0.0

    def add_counters(self, counters: Mapping[str, int]) -> None:
        if counters:
            # A window's losses come before its records, so shares are fair only just before the next.
            if self.batches:
                self.warn()
            self.counters.update(dict(counters))

    def add_step(self, step: Step) -> None:
        self.batches += 1
        self.delivered += step.records
        self.tokens += step.tokens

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

    def warn(self) -> None:
        for kind, message in self._findings() if self.warns else ():
            if kind not in self.warned:
                self.warned.add(kind)
                _log.warning("%s Run `batchwell stats` on this spec for details and advice.", message)

    def _findings(self) -> Iterator[tuple[str, str]]:
        report = self.report()
        wanted = report["read"] - report["skipped"].pop("other_split", 0)
        for group in ("dropped", "skipped"):
            if (lost := sum(report[group].values())) > _MUCH * wanted:
                reasons = ", ".join(f"{reason}: {count:,}" for reason, count in report[group].items())
                yield group, f"{_share(lost, wanted)} records were {group} ({reasons})."
        if (cut := report["cut"].get("tokens", 0)) > _MUCH * (self.tokens + cut):
            yield "cut", f"{_share(cut, self.tokens + cut)} tokens were cut from examples that are too long."
        if quoting := report["noted"].get("quoted_special"):
            yield "quoted", f"{quoting:,} records quote a special token in their text."


def _share(part: int, whole: int) -> str:
    return f"{part:,} ({part / whole:.0%}) of {whole:,}"
