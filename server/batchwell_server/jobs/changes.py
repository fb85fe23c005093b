"""What differs between a state's fingerprint and its job's, and whether the user has allowed that."""

from collections.abc import Collection, Mapping

from batchwell.errors import DataError, SpecError
from batchwell.v1 import spec_pb2
from batchwell.v1.service_pb2 import Resume
from batchwell_server.core.spec import check_choice
from batchwell_server.jobs.fingerprint import (
    PROCESSOR_SETTINGS,
    changed_entries,
    describe_changes,
    entry_of,
    source_names,
    split_entry,
    stage_start,
)

_KEYWORDS = {*spec_pb2.Spec.DESCRIPTOR.fields_by_name, *spec_pb2.Source.DESCRIPTOR.fields_by_name}
_ALLOWABLE = sorted(_KEYWORDS | {"files", "sources"})
_SAME_AS = {"data": "files", "mixture": "sources"}


def check_unchanged(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Raise if the fingerprint has changed since the earlier stream that this one continues."""
    if changed := changed_entries(old, new):
        in_data = set(changed) <= {entry_of("data", name) for name in source_names(new)}
        raise (DataError if in_data else SpecError)(
            f"Something changed during the run: {describe_changes(old, new, changed, {})}.\n"
            f"Change it back, or make a new BatchDataset and go on with {_remedy(changed, old, new)}"
        )


def check_allowed(
    resume: Resume, new: Mapping[str, str], tokens: int, of_files: Mapping[str, str]
) -> set[str]:
    """Return the entries that differ, and raise if the user has not allowed one of the changes.

    Stages that the run has not reached after `tokens` tokens are ignored. `of_files` describes how the files
    differ, for each "data" entry whose pin shows a difference.
    """
    for name in resume.allow:
        check_choice("name in allow", name, _ALLOWABLE)
    old, allowed = resume.fingerprint, {_SAME_AS.get(name, name) for name in resume.allow}
    changed = [
        entry
        for entry in sorted({*changed_entries(old, new), *of_files})
        if (start := stage_start(entry)) is None or start < tokens
    ]
    refused = [entry for entry in changed if _name_to_allow(entry, old, new) not in allowed]
    if refused and not resume.allow_changes:
        changes = describe_changes(old, new, refused, of_files)
        raise SpecError(
            f"The state is from another spec or other data: {changes}.\n"
            f"Change it back, or go on with {_remedy(changed, old, new)}"
        )
    return set(changed)


def _remedy(changed: Collection[str], old: Mapping[str, str], new: Mapping[str, str]) -> str:
    names = ", ".join(sorted({f'"{_name_to_allow(entry, old, new)}"' for entry in changed}))
    return f"load_state_dict(state, allow=[{names}]). strict=False allows any change."


def _name_to_allow(entry: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    keyword, source = split_entry(entry)
    if entry == PROCESSOR_SETTINGS:
        return "processor"
    if keyword not in _KEYWORDS:
        # The rest are a task's options, and the texts that it depends on.
        return (
            "stages" if stage_start(entry) is not None else "order" if keyword == "order version" else "task"
        )
    if keyword in spec_pb2.Source.DESCRIPTOR.fields_by_name and not all(
        entry_of("data", source) in one for one in (old, new)
    ):
        return "sources"
    return _SAME_AS.get(keyword, keyword)
