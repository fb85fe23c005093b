"""Convert keywords to a `Spec`. The proto defines the names and types, and the server checks the values."""

import math
import numbers
import os
import re
import reprlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from batchwell._describe.suggestions import hint_for
from batchwell.errors import SpecError
from batchwell.v1.spec_pb2 import Spec, Task, Transform

_INTEGER_RANGES = {
    FieldDescriptor.CPPTYPE_UINT32: range(1 << 32),
    FieldDescriptor.CPPTYPE_UINT64: range(1 << 64),
    FieldDescriptor.CPPTYPE_INT64: range(-(1 << 63), 1 << 63),
}
_LARGEST_EXACT_FLOAT = 1 << 53
_TEMPLATE_FILE = re.compile(r"[^{\n\0]+\.(jinja2?|j2)", re.IGNORECASE)


def to_spec(keywords: Mapping[str, Any], *, other_keywords: Iterable[str] = ()) -> Spec:
    """A keyword that is None stays unset. `other_keywords` are the caller's, and are suggested for typos.

    >>> to_spec({"data": "a.jsonl", "task": {"sft": {"train_on": "last"}}}).task.options["train_on"]
    'last'
    """
    spec = Spec()
    _fill(spec, keywords, "", other_keywords)
    return spec


def _fill(message: Message, keywords: Any, owner: str, other_keywords: Iterable[str] = ()) -> None:
    fields = message.DESCRIPTOR.fields_by_name
    for name, value in _mapping(keywords, owner or "The spec").items():
        if name not in fields:
            known = [*fields, *other_keywords]
            raise SpecError(
                f'Unknown keyword "{name}"{f" in {owner}" if owner else ""}.'
                f"{hint_for('keyword', name, known)} Choose from: {', '.join(known)}."
            )
        if value is not None:
            _set(message, fields[name], value, f'{owner}["{name}"]' if owner else name)


def _set(message: Message, field: Any, value: Any, where: str) -> None:
    target = getattr(message, field.name)
    if isinstance(target, Task):
        _set_task(target, value)
    elif isinstance(target, Transform):
        _set_transform(target, value, where)
    elif field.name == "processor":
        if not isinstance(value, bool | Mapping):
            raise _wrong(where, value, 'True, or options: {"max_pixels": 200704}')
        if value is not False:
            target.SetInParent()
            target.update({} if value is True else _json(value, where))
    elif isinstance(target, Struct):
        target.update(_json(_mapping(value, where), where))
    elif field.name == "loss_weight" and not isinstance(value, str):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise _wrong(where, value, "a number or an expression")
        setattr(message, field.name, repr(float(value)))
    elif field.message_type and field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name["value"]
        for name, item in _mapping(value, where).items():
            if entry.message_type:
                _fill(target[name], item, f'{where}["{name}"]')
            else:
                target[name] = _scalar(entry, item, f'{where}["{name}"]')
    elif field.name == "stages":
        if not isinstance(value, Sequence) or isinstance(value, str | bytes):
            raise _wrong(where, value, 'a list: [{"after_tokens": 1000, "weights": {"web": 1}}]')
        for index, keywords in enumerate(value):
            _fill(target.add(), keywords, f"{where}[{index}]")
    elif isinstance(target, str | int | float):
        setattr(message, field.name, _scalar(field, value, where))
    elif isinstance(value, str | os.PathLike):
        target.append(_scalar(field, value, where))
    elif isinstance(value, Sequence) and not isinstance(value, bytes):
        target.extend(_scalar(field, item, f"{where}[{index}]") for index, item in enumerate(value))
    else:
        raise _wrong(where, value, "a string, or a list of strings")


def _set_task(task: Task, value: Any) -> None:
    named = {value: None} if isinstance(value, str) else value
    if not isinstance(named, Mapping) or len(named) != 1:
        raise _wrong("task", value, 'a name, or one name with its options: {"sft": {"train_on": "last"}}')
    [(task.name, options)] = _mapping(named, "task").items()
    if options is not None:
        where = f'task["{task.name}"]'
        given = _json(_mapping(options, where), where)
        if isinstance(template := given.get("chat_template"), str) and _TEMPLATE_FILE.fullmatch(template):
            given["chat_template"] = _read_template(template)
        task.options.update(given)


def _set_transform(transform: Transform, value: Any, where: str) -> None:
    named = list(value.items()) if isinstance(value, Mapping) else [(value, None)]
    if len(named) != 1 or not (isinstance(named[0][0], str) or callable(named[0][0])):
        raise _wrong(where, value, 'a name or a function, or one with its options: {"clean": {"limit": 3}}')
    [(name, options)] = named
    transform.SetInParent()
    transform.name = _text(name, where) if isinstance(name, str) else _name_of_function(name, where)
    if options is not None:
        transform.options.update(_json(_mapping(options, f"The options of {where}"), where))


def _name_of_function(function: Any, where: str) -> str:
    """Return "file:name", from which a private server imports the function."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    file = getattr(module, "__file__", None) or ""
    if not (module and module.__name__ != "__main__" and file.endswith(".py")) or (
        getattr(module, name, None) is not function
    ):
        raise SpecError(
            f"{where} is {reprlib.repr(function)}, which the server's processes can't import. Define it with "
            "def at the top of a module other than the script or notebook that is running, and import it "
            "from there. Pass its options as {function: {...}}."
        )
    return f"{os.path.abspath(file)}:{name}"


def _read_template(path: str) -> str:
    """The text travels in the spec, so the server needs no copy and a resume notices an edit."""
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SpecError(
            f"The chat template {path} can't be read: {error.strerror}. Check its path, which is on this "
            "machine and not on the server."
        ) from error
    except UnicodeDecodeError as error:
        raise SpecError(f"The chat template {path} is not UTF-8. Save it as that.") from error


def _scalar(field: Any, value: Any, where: str) -> str | bool | int | float:
    if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        return _text(value, where)
    is_bool = isinstance(value, bool | np.bool_)
    if field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
        if not is_bool:
            raise _wrong(where, value, "True or False")
        return bool(value)
    if field.cpp_type == FieldDescriptor.CPPTYPE_DOUBLE:
        if is_bool or not isinstance(value, numbers.Real):
            raise _wrong(where, value, "a number")
        return float(value)
    if field.name.endswith("_tokens") and isinstance(value, float) and value.is_integer():
        value = int(value)  # Such as 2e12.
    if is_bool or not isinstance(value, numbers.Integral):
        raise _wrong(where, value, "an integer")
    allowed = _INTEGER_RANGES[field.cpp_type]
    if int(value) not in allowed:
        raise _wrong(where, value, f"an integer from {allowed[0]:,} to {allowed[-1]:,}")
    return int(value)


def _text(value: Any, where: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise _wrong(where, value, "a string")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _wrong(where, value, "valid Unicode") from None
    return text


def _json(value: Any, where: str) -> Any:
    """The value in the plain types that a Struct takes."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return _text(value, where)
    if isinstance(value, Mapping):
        return {key: _json(item, f'{where}["{key}"]') for key, item in _mapping(value, where).items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_json(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int) and abs(value) <= _LARGEST_EXACT_FLOAT:
        return value
    raise _wrong(where, value, "a string, a finite number up to 2**53, a bool, or a list or dict of those")


def _mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise _wrong(where, value, "a dict whose keys are strings")
    return value


def _wrong(where: str, value: Any, wanted: str) -> SpecError:
    return SpecError(f"{where} is {reprlib.repr(value)} ({type(value).__name__}). Pass {wanted}.")
