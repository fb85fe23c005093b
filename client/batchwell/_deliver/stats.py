"""Count what became of an iteration's records, and warn if much is lost or a field is unused."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwell._deliver.findings import (
    MUCH,
    Finding,
    count,
    find_no_images,
    find_notes,
    find_restart,
    find_suspects,
)
from batchwell._deliver.waiting import Waiting

_GROUPS = ("dropped", "skipped", "cut", "noted", "unused")
# These counters only trigger warnings, and appear in no report.
_HIDDEN_GROUPS = ("suspect", "corrected", "restarted")
# Reasons that don't count as lost data, because the spec or the data itself asks to leave the record out.
NO_LOSS = ("filtered", "other_split", "not_sampled", "zero_weight", "undesirable", "repeated_header")
# Limits the counters for fields, so that data whose keys never repeat can't fill the trainer's memory.
_MAX_COUNTERS = 2000
_ADVICE = "Run `batchwell stats` on this spec for advice."

_log = logging.getLogger("batchwell")


def group_counters(counters: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """
    >>> group_counters({"cut.tokens": 7, "read": 3})
    {'dropped': {}, 'skipped': {}, 'cut': {'tokens': 7}, 'noted': {}, 'unused': {}}
    """
    groups: dict[str, dict[str, int]] = {group: {} for group in _GROUPS}
    for key, number in sorted(counters.items()):
        group, _, name = key.partition(".")
        if name and number and group not in _HIDDEN_GROUPS:
            groups.setdefault(group, {})[name] = number
    return groups


@dataclass
class Tally:
    warns: bool = False
    warned: set[str] = field(default_factory=set)  # The kinds of loss that the log already has.
    counters: Counter[str] = field(default_factory=Counter)
    # For each counter, the location of the first record that it counted.
    firsts: dict[str, str] = field(default_factory=dict)
    delivered: int = 0
    batches: int = 0
    waiting: Waiting = field(default_factory=Waiting)

    def add_counters(self, counters: Mapping[str, int], firsts: Mapping[str, str] | None = None) -> None:
        for key, number in counters.items():
            is_field = key.startswith(("unused.", "suspect."))
            if not is_field or key in self.counters or len(self.counters) < _MAX_COUNTERS:
                self.counters[key] += number
                if firsts and key in firsts:
                    self.firsts.setdefault(key, firsts[key])
        for key, problem, remedy in self._findings() if self.warns else self._own_findings():
            if key not in self.warned:
                self.warned.add(key)
                first = f" (first: {self.firsts[key]})" if key in self.firsts else ""
                _log.warning("So far, %s%s. %s", problem, first, remedy)

    def report(self) -> dict[str, Any]:
        groups = group_counters(self.counters)
        return {
            "read": self.delivered + sum(groups["dropped"].values()) + sum(groups["skipped"].values()),
            "delivered": self.delivered,
            **groups,
            "batches": self.batches,
            "waited_seconds": self.waiting.seconds,
        }

    def _own_findings(self) -> Iterator[Finding]:
        """The warnings of ranks other than 0. Only the rank that gets an image sees it fail to decode."""
        own = {key: self.counters[key] for key in self.counters.keys() & {"noted.undecodable_image"}}
        return find_notes(own, self.counters["read"])

    def _findings(self) -> Iterator[Finding]:
        # The counters "read" and "tokens" cover the same windows as the counters of lost data, including
        # records that are not delivered yet.
        report, tokens = self.report(), self.counters["tokens"]
        wanted = self.counters["read"] - sum(report["skipped"].pop(reason, 0) for reason in NO_LOSS)
        for group in ("dropped", "skipped"):
            # A sample is drawn from the readable records, so skipped ones are compared with the whole.
            among = wanted + self.counters["skipped.not_sampled"] * (group == "skipped")
            if (lost := sum(report[group].values())) > MUCH * among > 0:
                reasons = ", ".join(f"{reason}: {number:,}" for reason, number in report[group].items())
                yield Finding(group, f"{_share(lost, among, 'record')} {group} ({reasons})", _ADVICE)
        if (cut := report["cut"].get("tokens", 0)) > MUCH * (tokens + cut):
            yield Finding(
                "cut", f"{_share(cut, tokens + cut, 'token')} cut from examples that are too long", _ADVICE
            )
        yield from find_restart(self.counters)
        yield from find_notes(self.counters, wanted)
        yield from find_suspects(self.counters)
        yield from find_no_images(self.counters)


def _share(part: int, whole: int, noun: str) -> str:
    return f"{part:,} ({part / whole:.0%}) of {count(whole, noun)} {'was' if part == 1 else 'were'}"
