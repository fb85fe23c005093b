"""What became of the records of one iteration, and warnings when much is lost."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_MUCH = 0.05
_GROUPS = ("dropped", "skipped", "cut", "noted")
# The notes that are worth a warning: above what share of the records, and what they say of a record.
_NOTES = {
    "quoted_special": (0, "quote a special token in their text"),
    "reply_shortened": (_MUCH, "lose a part of a trained reply, such as its reasoning, in the chat template"),
    "no_stop_token": (_MUCH, "end in a reply with no stop token, so they don't teach the model to stop"),
}

_log = logging.getLogger("batchwell")


def group_counters(counters: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """
    >>> group_counters({"cut.tokens": 7, "read": 3})
    {'dropped': {}, 'skipped': {}, 'cut': {'tokens': 7}, 'noted': {}}
    """
    groups: dict[str, dict[str, int]] = {group: {} for group in _GROUPS}
    for key, count in sorted(counters.items()):
        group, _, name = key.partition(".")
        if name and count:
            groups.setdefault(group, {})[name] = count
    return groups


@dataclass
class Tally:
    warns: bool = False
    warned: set[str] = field(default_factory=set)  # The kinds of loss that the log already has.
    counters: Counter[str] = field(default_factory=Counter)
    delivered: int = 0
    batches: int = 0
    waited_seconds: float = 0.0

    def add_counters(self, counters: Mapping[str, int]) -> None:
        self.counters.update(dict(counters))
        for kind, message in self._findings() if self.warns else ():
            if kind not in self.warned:
                self.warned.add(kind)
                _log.warning("So far, %s. Run `batchwell stats` on this spec for advice.", message)

    def report(self) -> dict[str, Any]:
        groups = group_counters(self.counters)
        return {
            "read": self.delivered + sum(groups["dropped"].values()) + sum(groups["skipped"].values()),
            "delivered": self.delivered,
            **groups,
            "batches": self.batches,
            "waited_seconds": self.waited_seconds,
        }

    def _findings(self) -> Iterator[tuple[str, str]]:
        # The plain counters "read" and "tokens" cover the same windows as the losses, delivered or not.
        report, tokens = self.report(), self.counters["tokens"]
        wanted = self.counters["read"] - report["skipped"].pop("other_split", 0)
        for group in ("dropped", "skipped"):
            if (lost := sum(report[group].values())) > _MUCH * wanted > 0:
                reasons = ", ".join(f"{reason}: {count:,}" for reason, count in report[group].items())
                yield group, f"{_share(lost, wanted)} records were {group} ({reasons})"
        if (cut := report["cut"].get("tokens", 0)) > _MUCH * (tokens + cut):
            yield "cut", f"{_share(cut, tokens + cut)} tokens were cut from examples that are too long"
        for note, (share, meaning) in _NOTES.items():
            if (count := report["noted"].get(note, 0)) > share * wanted:
                yield note, f"{count:,} records {meaning}"


def _share(part: int, whole: int) -> str:
    return f"{part:,} ({part / whole:.0%}) of {whole:,}"
