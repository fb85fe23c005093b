"""Go on from a saved position, under the fingerprint that a spec and its data have now."""

from collections.abc import Mapping

from msgspec.structs import replace

from batchwell.errors import DataError, SpecError
from batchwell.v1.service_pb2 import Resume
from batchwell_server.core.spec import SOURCE_KEYWORDS, Spec
from batchwell_server.jobs.fingerprint import changed_entries, describe_changes, entry_of, source_names
from batchwell_server.orders.order import WindowId
from batchwell_server.steps.position import Position, dump_position, load_position, start_of

# What changes which records a window holds, as a source's own keywords do.
_ORDER_ENTRIES = {"order", "order version", "seed", "shuffle", "shuffle_window"}
# What leaves every row of a window as it was. Any other entry may change them.
_HARMLESS_ENTRIES = {
    "dense_mask",
    "isolate",
    "last_step",
    "pad_to_multiple_of",
    "pad_token_id",
    "padding_side",
    "position_offset",
    "repeat",
}


def check_unchanged(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """For a stream that goes on from an earlier one."""
    if changed := set(changed_entries(old, new)):
        in_data = changed <= {entry_of("data", name) for name in source_names(new)}
        raise (DataError if in_data else SpecError)(
            f"Something changed during the run: {describe_changes(old, new)}.\nChange it back, or make a new "
            "BatchDataset and go on with load_state_dict(state, strict=False)."
        )


def carry_over(resume: Resume, spec: Spec, new: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The position to go on from, and a warning for each source that loses some of its own."""
    old = resume.fingerprint
    changed = set(changed_entries(old, new))
    if changed and not resume.allow_changes:
        raise SpecError(
            f"The state is from another spec or other data: {describe_changes(old, new)}.\nChange it back, "
            "or pass strict=False to load_state_dict to keep the position of every source that is unchanged."
        )
    if not resume.position:
        return b"", []
    position = load_position(resume.position, len(source_names(old)))
    if not resume.allow_changes:
        return resume.position, []
    position, warnings = _adapt(position, spec, old, new)
    return dump_position(position, spec), warnings


def _adapt(
    position: Position, spec: Spec, old: Mapping[str, str], new: Mapping[str, str]
) -> tuple[Position, list[str]]:
    changed, old_names, names = set(changed_entries(old, new)), source_names(old), source_names(new)
    weights = {entry_of("weight", name) for name in (*old_names, *names)}
    of_sources = {entry_of(keyword, name) for keyword in SOURCE_KEYWORDS for name in (*old_names, *names)}
    new_rows = changed - _HARMLESS_ENTRIES - weights - of_sources
    unclaimed = dict(zip(old_names, position.cursors, strict=True))
    cursors, warnings = [], []
    for name, fresh in zip(names, start_of(0, spec).cursors, strict=True):
        # A source that is read as before under another name has only been renamed.
        twins = (was for was in unclaimed if was not in names and not _differences(old, was, new, name))
        if (was := name if name in unclaimed else next(twins, None)) is None:
            cursors.append(fresh)
            continue
        cursor = unclaimed.pop(was)
        if causes := (changed & _ORDER_ENTRIES) | _differences(old, was, new, name):
            warnings.append(f'The source "{name}" starts its epoch again: {_list(causes)} changed.')
            cursor = fresh.at_start_of(WindowId(cursor.epoch))
        elif new_rows:
            warnings.append(f'The source "{name}" starts its window again: {_list(new_rows)} changed.')
            cursor = cursor.at_start_of(cursor.at)
        cursors.append(replace(cursor, digest=0))
    warnings += [f'The source "{name}" is gone, and its position with it.' for name in unclaimed]
    # New shares count from here, so that no source has arrears to make up.
    draws = position.draws if names == old_names and not changed & weights else (0,) * len(names)
    return Position(position.step, tuple(cursors), draws), warnings


def _differences(old: Mapping[str, str], was: str, new: Mapping[str, str], name: str) -> set[str]:
    """The keywords in which the old source `was` differs from the new source `name`."""
    return {key for key in SOURCE_KEYWORDS if old.get(entry_of(key, was)) != new.get(entry_of(key, name))}


def _list(entries: set[str]) -> str:
    return ", ".join(sorted(entries))
