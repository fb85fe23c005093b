"""The fingerprint lists everything that decides a stream's batches, except their shape, by keyword.

Users keep fingerprints in checkpoints, so no later release may spell an entry differently. A keyword at its
default has no entry, which lets a release add new keywords.

Some keywords never have an entry. `batch_size` has none, because a state loads under any batch size.
`on_error` has none, so that a run that stopped at a bad record can continue by skipping it. `ignore` has
none, so that a warning can be silenced in the middle of a run. If it changes tokens, the window's digest
reveals that. `keep` changes no tensor, and the effect of `exclude` shows in the "data" entry.

Except under the legacy order, each source also has the entry "listing", which holds its pin. Pins are never
compared as text.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from batchwell_server.core.digests import digest
from batchwell_server.core.randomness import ORDER_VERSION
from batchwell_server.core.shares import Stage
from batchwell_server.core.spec import SOLE_SOURCE, Source, Spec
from batchwell_server.sources.extents import Listing
from batchwell_server.tasks.task import Task

# These keywords change no example or label of a step, so a run may resume with a different parallelism.
_SHAPE_KEYWORDS = ("batch_size", "shift_labels", "flatten")
_LONGEST_SHOWN = 48
_NAMED_FILES = 4
PIN = "listing"
PROCESSOR_SETTINGS = "processor's settings"
_OF_SOURCE = " of source "
_STAGE = re.compile(r"stage after (\d[\d,]{0,30}) tokens")


def take_fingerprint(task: Task[Any], listings: Sequence[Listing]) -> dict[str, str]:
    spec = dataclasses.replace(task.spec, overlong=task.overlong, padding_side=task.padding_side)
    values = {
        "order version": ORDER_VERSION,
        **dict(_given(spec, but=("sources", "options", "on_error", "stages", *_SHAPE_KEYWORDS))),
        **{f"option {name}": value for name, value in msgspec.to_builtins(task.options).items()},
        **task.fingerprint(),
        **{f"stage after {stage.after_tokens:,} tokens": _describe(stage, spec) for stage in spec.stages},
    }
    fingerprint = {name: _show(value) for name, value in values.items()}
    # The tokenizer is identified by its behaviour and not its name, so that a run can resume with a copy.
    fingerprint["tokenizer"] = f"#{task.vocabulary.behaviour_digest[:12]}"
    if processor := task.vocabulary.processor:
        fingerprint[PROCESSOR_SETTINGS] = f"#{processor.behaviour_digest[:12]}"
    for source, listing in zip(spec.sources, listings, strict=True):
        for keyword, value in _given(source, but=("name", "data", "exclude", "ignore", "keep", "transform")):
            fingerprint[entry_of(keyword, source.name)] = _show(value)
        if transform := source.transform:
            options = f" {_show(json.loads(transform.options))}" * (transform.options != "{}")
            fingerprint[entry_of("transform", source.name)] = (
                f"{transform.name}{options} #{transform.version}"
            )
        fingerprint[entry_of("data", source.name)] = _show_files(listing)
    return fingerprint


def entry_of(keyword: str, source: str) -> str:
    return keyword if source == SOLE_SOURCE else f"{keyword}{_OF_SOURCE}{source}"


def split_entry(entry: str) -> tuple[str, str]:
    """Return the keyword and the source of an entry. This is the inverse of `entry_of`."""
    keyword, parted, source = entry.partition(_OF_SOURCE)
    return keyword, source if parted else SOLE_SOURCE


def stage_start(entry: str) -> int | None:
    """Return the `after_tokens` of a stage's entry, or None for any other entry."""
    return int(found[1].replace(",", "")) if (found := _STAGE.fullmatch(entry)) else None


def source_names(fingerprint: Mapping[str, str]) -> list[str]:
    """Return the names of the sources, in the order of a position's cursors."""
    return sorted(source for keyword, source in map(split_entry, fingerprint) if keyword == "data")


def changed_entries(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    compared = (entry for entry in {*old, *new} if split_entry(entry)[0] != PIN)
    return sorted(entry for entry in compared if old.get(entry) != new.get(entry))


def pins_in(fingerprint: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each pin, by the name of its source."""
    entries = {source: entry_of(PIN, source) for source in source_names(fingerprint)}
    return {source: fingerprint[entry] for source, entry in entries.items() if entry in fingerprint}


def describe_changes(
    old: Mapping[str, str], new: Mapping[str, str], entries: Sequence[str], of_files: Mapping[str, str]
) -> str:
    """Describe how these entries changed. Where `of_files` has a description of an entry, that is used."""

    def show(fingerprint: Mapping[str, str], entry: str) -> str:
        return fingerprint.get(entry, '"legacy"' if entry == "order" else "not set")

    return "; ".join(
        f"{entry} has other files ({of_files[entry]})"
        if entry in of_files
        else f"{entry} was {show(old, entry)} and is now {show(new, entry)}"
        for entry in entries
    )


def _given(settings: Spec | Source, but: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name not in but and value not in (field.default, {}):
            yield field.name, value


def _describe(stage: Stage, spec: Spec) -> list[object]:
    """Return a stage's weights and ramp. Weights of 0 are omitted, so a new source changes no past stage."""
    weights = zip(spec.sources, stage.weights, strict=True)
    return [{source.name: weight for source, weight in weights if weight}, stage.ramp_tokens]


def _show(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= _LONGEST_SHOWN else f"#{digest(text)[:12]}"


def _show_files(listing: Listing) -> str:
    files = [(file.name, file.size) for file in listing.files]
    if len(files) <= _NAMED_FILES:
        return ", ".join(f"{name} ({size:,} bytes)" for name, size in files)
    return f"{len(files):,} files ({sum(size for _, size in files):,} bytes, #{digest(files)[:12]})"
