"""What can be wrong with a record or a file, and the messages for it."""

import json
from collections.abc import Iterable

from batchwell.errors import DataError
from batchwell_server.sources.limits import MAX_NESTING, MAX_RECORD_BYTES


class Fault(Exception):
    """A record can't be used. Its reason is the name under which on_error="skip" counts it."""

    def __init__(self, cause: str, reason: str = "wrong_shape") -> None:
        super().__init__(cause)
        self.cause, self.reason = cause, reason


def unreadable(cause: str) -> Fault:
    return Fault(cause, "unreadable")


def too_large() -> Fault:
    return Fault(f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB", "too_large")


def too_deep() -> Fault:
    return Fault(f"the record is nested deeper than the limit of {MAX_NESTING} levels", "too_large")


def bad_encoding() -> Fault:
    return unreadable(
        "the text is not valid UTF-8, or not in the encoding that was passed "
        '(for a file in another one, pass it, such as encoding="cp1252")'
    )


def oversized(place: str) -> DataError:
    return DataError(f"{place}: {too_large().cause}. Split the record, or check the file's format.")


def damaged(name: str, cause: str) -> DataError:
    names = json.dumps([name], ensure_ascii=False)
    return DataError(
        f"{name}: {cause}. Copy or download it again, or go on without it: pass exclude={names}. "
        'To resume after either, pass allow=["files"].'
    )


def changed(name: str) -> DataError:
    return DataError(
        f"{name} changed or was removed while it was being read. Put it back, or go on from a checkpoint "
        'with load_state_dict(state, allow=["files"]).'
    )


def quoted(names: Iterable[object], most: int = 30) -> str:
    """Names for a message, which stays short whatever they are.

    >>> quoted(["a", 0, "b"], most=2)
    '"a", 0, ...'
    """
    words = [f'"{name[:50]}"' if isinstance(name, str) else str(name) for name in names]
    text = ", ".join(words[:most] + ["..."] * (len(words) > most)) or "none"
    return text.encode(errors="replace").decode()


def kind_of(value: object) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
    return (
        "a number"
        if type(value) in (int, float)
        else kinds.get(type(value), f"of the type {type(value).__name__}")
    )
