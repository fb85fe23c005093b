"""Go on from a saved position, under the fingerprint that a spec and its data have now."""

from collections.abc import Mapping

from msgspec.structs import replace

from batchwell.errors import DataError, SpecError
from batchwell.v1.service_pb2 import Resume
from batchwell_server.jobs.fingerprint import changed_entries, describe_changes, entry_of, source_names
from batchwell_server.steps.position import Cursor, Position, dump_position, load_position

# What changes which records a window holds: for every source, and for one.
_ORDER_ENTRIES = {"order version", "seed", "shuffle", "shuffle_window"}
_SOURCE_KEYWORDS = ("data", "columns", "format", "encoding", "split", "validation_share")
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


def carry_over(resume: Resume, new: Mapping[str, str]) -> tuple[bytes, list[str]]:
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
    old_names, names = source_names(old), source_names(new)
    position = load_position(resume.position, len(old_names))
    if not resume.allow_changes:
        return resume.position, []

    weights = {entry_of("weight", name) for name in (*old_names, *names)}
    by_source = {name: {entry_of(word, name) for word in _SOURCE_KEYWORDS} for name in (*old_names, *names)}
    new_rows = changed.difference(_HARMLESS_ENTRIES, weights, *by_source.values())
    old_cursors = dict(zip(old_names, position.cursors, strict=True))
    cursors, warnings = [], []
    for name in names:
        cursor = old_cursors.get(name)
        if cursor is None:
            cursor = Cursor()
        elif causes := changed & (_ORDER_ENTRIES | by_source[name]):
            warnings.append(f'The source "{name}" starts its epoch again: {_list(causes)} changed.')
            cursor = Cursor(cursor.epoch)
        elif new_rows:
            warnings.append(f'The source "{name}" starts its window again: {_list(new_rows)} changed.')
            cursor = Cursor(cursor.epoch, cursor.group, cursor.window)
        cursors.append(replace(cursor, digest=0))
    # New shares count from here, so that no source has arrears to make up.
    draws = position.draws if names == old_names and not changed & weights else (0,) * len(names)
    return dump_position(Position(position.step, tuple(cursors), draws)), warnings


def _list(entries: set[str]) -> str:
    return ", ".join(sorted(entries))
