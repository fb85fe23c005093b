"""Adapts a saved position to the current spec and data, whose fingerprint may differ from the saved one."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from batchwell.errors import SpecError
from batchwell.v1.service_pb2 import Resume
from batchwell_server.core.digests import digest
from batchwell_server.core.spec import MAX_SOURCES, SOURCE_KEYWORDS, Source, Spec
from batchwell_server.jobs.changes import check_allowed
from batchwell_server.jobs.fingerprint import entry_of, source_names, split_entry, stage_start
from batchwell_server.orders.order import WindowId
from batchwell_server.orders.passes import PASSES_PER_EPOCH, epoch_time, sample_of
from batchwell_server.sources.differences import Differences
from batchwell_server.sources.pin import EarlierPass
from batchwell_server.steps.position import (
    Balance,
    Parked,
    Position,
    SourceCursor,
    damaged_position,
    load_position,
    start_of,
)
from batchwell_server.steps.schedule import period_at
from batchwell_server.windows.leftover import MOST_CHANGES, Cutting, Given, dump_given, load_given

# The entries that change which records a window holds. A source's own keywords do that too.
_ORDER_ENTRIES = {"order", "order version", "seed", "shuffle", "shuffle_window"}
# The keywords that change the shares of a mixture.
_SHARE_KEYWORDS = {"weight", "epochs", "weight_by"}
# The entries that leave every row of a window unchanged. Any other entry may change the rows.
_HARMLESS_ENTRIES = {
    "dense_mask",
    "isolate",
    "last_step",
    "max_tokens",
    "pad_to_multiple_of",
    "pad_token_id",
    "padding_side",
    "position_offset",
    "repeat",
}


@dataclass(frozen=True)
class FileNews:
    """How a source's present files compare with those in its pin."""

    differences: Differences
    # The current pass, if it began before the files changed.
    earlier: EarlierPass | None
    # Whether the source can continue from its saved position.
    can_go_on: bool = True

    @property
    def may_differ(self) -> bool:
        return bool(self.differences or self.differences.doubtful)


@dataclass(frozen=True)
class Carried:
    # None for the start of an epoch.
    position: Position | None
    # One warning for each source that can't fully keep its position.
    warnings: list[str]
    # The sources that continue their current pass, as a map from the new name to the old one.
    continued: dict[str, str]
    # Whether the user has allowed the tokens of the current windows to differ from the saved state's.
    trusts_data: bool = False


def carry_over(resume: Resume, spec: Spec, new: Mapping[str, str], news: Mapping[str, FileNews]) -> Carried:
    """Check that all changes since the state was saved are allowed, and adapt its position to them.

    If a source's files may differ, its cursor still refers to the old version of its window.
    """
    old = resume.fingerprint
    of_files = {entry_of("data", name): str(one.differences) for name, one in news.items() if one.differences}
    if not resume.position:
        check_allowed(resume, new, 0, of_files)
        return Carried(None, [], {})
    position = load_position(resume.position, len(source_names(old)))
    changed = check_allowed(resume, new, position.tokens, of_files)
    _check_numbers(resume, position)
    if not (changed or resume.allow_changes or resume.allow):
        return Carried(position, [], {name: name for name in source_names(new)})
    trusts_data = resume.allow_changes or bool({"files", "data", "ignore"}.intersection(resume.allow))
    # From here on, a source's files count as changed only if the source can't continue with them.
    going_on = {entry_of("data", name) for name, one in news.items() if one.can_go_on}
    files = {entry: new[entry] if entry in going_on else "other files" for entry in of_files}
    adapter = _Adapter(spec, {**old, **files}, new, changed, trusts_data, news)
    return Carried(adapter.adapt(position), adapter.warnings, adapter.continued, trusts_data)


def _check_numbers(resume: Resume, position: Position) -> None:
    """Refuse a state whose "step" or "epoch" disagrees with its position. They are only copies."""
    if resume.HasField("step") and resume.step != position.step:
        raise SpecError(
            f'The state\'s "step" is {resume.step:,}, but its position is before step {position.step:,}. '
            f"Load it as it was saved, and then call dataset.seek({resume.step})."
        )
    epoch = position.epoch(_has_epochs(resume.fingerprint))
    if resume.HasField("epoch") and resume.epoch != epoch and "repeat" not in resume.fingerprint:
        raise SpecError(
            f'The state\'s "epoch" is {resume.epoch:,}, but its position is in epoch {epoch:,}. '
            f"Load it as it was saved, and then call dataset.set_epoch({resume.epoch})."
        )


class _Adapter:
    """Adapts a position to a changed spec. Each source keeps as much of its position as is still valid."""

    def __init__(
        self,
        spec: Spec,
        old: Mapping[str, str],
        new: Mapping[str, str],
        changed: set[str],
        trusts_data: bool,
        news: Mapping[str, FileNews],
    ) -> None:
        self.warnings: list[str] = []
        self.continued: dict[str, str] = {}
        self._news = news
        self._spec, self._old, self._new, self._trusts_data = spec, old, new, trusts_data
        of_shares = {
            entry
            for entry in changed
            if split_entry(entry)[0] in _SHARE_KEYWORDS or stage_start(entry) is not None
        }
        of_sources = {entry for entry in changed if split_entry(entry)[0] in SOURCE_KEYWORDS}
        self._has_new_shares = bool(of_shares) or source_names(old) != source_names(new)
        self._new_order = changed & _ORDER_ENTRIES
        self._new_rows = changed - _HARMLESS_ENTRIES - of_shares - of_sources

    def adapt(self, position: Position) -> Position:
        spec, old_names, names = self._spec, source_names(self._old), source_names(self._new)
        known = {one.name: one for one in position.parked} | {
            name: Parked(name, _digest(self._old, name), _epochs(self._old, name), cursor)
            for name, cursor in zip(old_names, position.cursors, strict=True)
        }
        epoch = position.epoch(_has_epochs(self._old))
        if "repeat" in self._old and not _has_epochs(self._old):
            epoch = 0  # The saved epoch only counted the passes of the slowest source.
        cursors = []
        for source, fresh in zip(spec.sources, start_of(epoch * spec.has_epochs, spec).cursors, strict=True):
            # A source that is read as before under another name has only been renamed.
            own = _digest(self._new, source.name)
            twins = (one.name for one in known.values() if one.name not in names and one.digest == own)
            was = source.name if source.name in known else next(twins, None)
            cursors.append(fresh if was is None else self._go_on(known.pop(was), source, fresh, epoch))
        for name in (name for name in old_names if name in known):
            kept = "and its position with it" if spec.is_legacy else "but the state keeps its position"
            self.warnings.append(f'The source "{name}" is gone, {kept}.')
        parked = list(map(self._park, known.values()))
        position = replace(
            position,
            cursors=tuple(cursors),
            parked=tuple(parked[-MAX_SOURCES:]),
            other_tokens=position.tokens - sum(cursor.tokens for cursor in cursors),
        )
        return self._with_new_shares(position) if self._has_new_shares else position

    def _park(self, source: Parked) -> Parked:
        """Return what the state keeps of a source that was removed from the mixture.

        The source's pin is not kept. So if its pass began on earlier files, its digest is cleared, and its
        data counts as changed when it comes back.
        """
        is_lost = source.name in self._news and self._news[source.name].earlier
        cursor = self._keep_up(source, source.epochs)[0]
        return replace(source, cursor=cursor, digest="" if is_lost else source.digest)

    def _with_new_shares(self, position: Position) -> Position:
        """Start counting the shares from this position, so that no source has to catch up."""
        credits = tuple(
            epoch_time(cursor.epoch, cursor.reached, source.epochs)
            for cursor, source in zip(position.cursors, self._spec.sources, strict=True)
            if source.epochs
        )
        balance = Balance(period_at(self._spec, position.tokens).start, credits)
        return replace(position, draws=(0,) * len(position.cursors), balance=balance)

    def _go_on(self, was: Parked, source: Source, fresh: SourceCursor, epoch: int) -> SourceCursor:
        causes, start = set(self._new_order), was.cursor.epoch
        if was.digest != _digest(self._new, source.name):
            causes |= _differences(self._old, was.name, self._new, source.name)
        # With `epochs`, passes are numbered in another way.
        numbering = PASSES_PER_EPOCH if source.epochs else 1
        if (was.epochs is None) != (source.epochs is None) and start:
            causes, start = causes | {"epochs"}, epoch * numbering
        elif source.epochs and start // numbering < epoch:
            return _restart(was, fresh, epoch * numbering)
        if causes:
            self.warnings.append(
                f'The source "{source.name}" starts its epoch again: {_list(causes)} changed.'
            )
            return _restart(was, fresh, start)
        self.continued[source.name] = was.name
        cursor, causes = self._keep_up(was, source.epochs)
        if causes:
            self.warnings.append(
                f'The source "{source.name}" starts its window again: {_list(causes)} changed.'
            )
        return cursor

    def _keep_up(self, was: Parked, epochs: float | None) -> tuple[SourceCursor, set[str]]:
        """Return the cursor adapted to the new spec, and the keywords that force its window to restart."""
        cursor = was.cursor
        if self._new_order:
            return _restart(was, cursor, cursor.epoch), set()
        given = load_given(cursor.given)
        if self._trusts_data and not (was.name in self._news and self._news[was.name].may_differ):
            given = [replace(one, digest=0) for one in given]
            cursor = replace(cursor, digest=0, given=dump_given(given))
        sample, new_sample = sample_of(cursor.epoch, was.epochs), sample_of(cursor.epoch, epochs)
        causes = self._new_rows
        if sample != new_sample:
            causes = causes | {"epochs"}
            # From now on the whole current pass is counted at its new share, so correct for that.
            cursor = replace(cursor, passes=cursor.passes + cursor.reached * (sample - new_sample))
        if not causes:
            return cursor, set()
        start = cursor.at_start_of(cursor.at)
        if (
            self._spec.is_legacy
            or causes - {"epochs", *Cutting.__struct_fields__}
            or len(given) == MOST_CHANGES
        ):
            return replace(start, given=b"", reached=cursor.entered), causes
        if cursor.row:
            cutting = read_cutting(self._old)
            given.append(Given(cutting, sample, cursor.row, cursor.digest, cursor.lead, cursor.step_rows))
        return replace(start, given=dump_given(given), entered=cursor.reached), set()


def _restart(was: Parked, fresh: SourceCursor, epoch: int) -> SourceCursor:
    """Return a cursor at the start of a pass. It keeps the counts of tokens, examples and passes."""
    old = was.cursor
    passes = old.passes + old.reached * sample_of(old.epoch, was.epochs)
    start = fresh.at_start_of(WindowId(epoch))
    return replace(start, tokens=old.tokens, examples=old.examples, passes=passes, entered=0.0, reached=0.0)


def read_cutting(fingerprint: Mapping[str, str]) -> Cutting:
    try:
        entries = {
            key: json.loads(fingerprint[key]) for key in Cutting.__struct_fields__ if key in fingerprint
        }
        return msgspec.convert(entries, Cutting)
    except ValueError as error:
        raise damaged_position() from error


def _epochs(fingerprint: Mapping[str, str], source: str) -> float | None:
    entry = fingerprint.get(entry_of("epochs", source))
    try:
        return None if entry is None else float(entry)
    except ValueError as error:
        raise damaged_position() from error


def _has_epochs(fingerprint: Mapping[str, str]) -> bool:
    return any(split_entry(entry)[0] == "epochs" for entry in fingerprint)


def _digest(fingerprint: Mapping[str, str], source: str) -> str:
    return digest(list(_reading(fingerprint, source).items()))[:12]


def _reading(fingerprint: Mapping[str, str], source: str) -> dict[str, str]:
    """Return the entries that decide which records a source yields.

    A constant, nonzero `loss_weight` doesn't affect that, so it is left out.
    """
    entries = ((key, fingerprint.get(entry_of(key, source))) for key in sorted(SOURCE_KEYWORDS))
    reading = {key: value for key, value in entries if value is not None}
    with suppress(KeyError, ValueError):
        if float(reading["loss_weight"].strip('"')):
            del reading["loss_weight"]
    return reading


def _differences(old: Mapping[str, str], was: str, new: Mapping[str, str], name: str) -> set[str]:
    """The keywords in which the old source `was` differs from the new source `name`."""
    if entry_of("data", was) not in old:
        return {"its data or how that is read"}
    return {key for key, _ in _reading(old, was).items() ^ _reading(new, name).items()}


def _list(entries: set[str]) -> str:
    return ", ".join(sorted(entries))
