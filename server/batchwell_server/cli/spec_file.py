"""Spec files: the keywords of `BatchDataset` in YAML.

Users keep these files, so what a value means is fixed here and not by a library. PyYAML's own rules would
make `no` a bool, `010` an 8, `1:30` a 90 and `2024-01-01` a date, and leave `1e-3` a string.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from batchwell._describe.spec import to_spec
from batchwell.errors import SpecError
from batchwell_server.core.spec import MAX_SPEC_BYTES

_TAG = "tag:yaml.org,2002:"
_WHOLE = r"[-+]?(0|[1-9](_?[0-9])*)"
# The types that an unquoted value can have, in the order they are tried. Any other value is a string.
_TYPES: dict[str, tuple[re.Pattern[str], Callable[[str], Any]]] = {
    f"{_TAG}{name}": (re.compile(rf"({pattern})\Z"), convert)
    for name, pattern, convert in (
        ("null", "|~|null|Null|NULL", lambda _: None),
        ("bool", "true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
        ("int", _WHOLE, int),
        ("float", rf"({_WHOLE}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?", float),
    )
}
# Limits the expansion of YAML aliases, with which a small file can stand for any number of values.
_MAX_VALUES = 200_000


class _Loader(yaml.BaseLoader):
    pass


for _tag, (_pattern, _) in _TYPES.items():
    _Loader.add_implicit_resolver(_tag, _pattern, None)


def read_spec_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the file's keywords, with names and types checked. Required keywords may still be missing."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise SpecError(f"The spec file {path} can't be read: {error.strerror}. Check its path.") from error
    try:
        keywords = _parse(content)
        to_spec(keywords)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise SpecError(
            f"{path}, line {mark.line + 1 if mark else 1}: {cause}. "
            'Fix the YAML. Text needs quotes if it starts with a mark such as * or {, or holds ": ".'
        ) from error
    except yaml.YAMLError as error:
        raise SpecError(f"{path} is not plain text. Save it as UTF-8, with no control characters.") from error
    except RecursionError as error:
        raise SpecError(f"{path} is nested too deeply, or a value holds itself. Write it out.") from error
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from error
    return keywords


def _parse(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_SPEC_BYTES:
        raise SpecError(f"A spec file has at most {MAX_SPEC_BYTES:,} bytes. If this is data, pass --data.")
    root = yaml.compose(content, _Loader)
    if not isinstance(root, yaml.MappingNode):
        raise SpecError('It holds no keywords. Write one per line, such as "max_length: 2048".')
    return _Reader().mapping(root)


class _Reader:
    def __init__(self) -> None:
        self._values = 0

    def mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        """Read a mapping. Keys are always strings, and `<<: *name` adds another's entries as defaults."""
        entries: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be a name")
            if key.value in entries:
                raise _fault(key, f'"{key.value}" is given twice')
            entries[key.value] = self._value(value)
        if not isinstance(merged := entries.pop("<<", {}), dict):
            raise _fault(node, "<< takes one mapping")
        return merged | entries

    def _value(self, node: yaml.Node) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise _fault(node, f"the file stands for more than {_MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
            return self.mapping(node)
        if isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG}seq":
            return [self._value(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and node.tag == f"{_TAG}str":
            return node.value
        if isinstance(node, yaml.ScalarNode) and node.tag in _TYPES:
            pattern, convert = _TYPES[node.tag]
            if pattern.match(node.value):
                return convert(node.value)
        raise _fault(node, f"the tag {node.tag.replace(_TAG, '!!')} can't be used here")


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
