"""A flag for each keyword of `spec.proto`, and how flags override a spec file."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any

import typer
from google.protobuf.descriptor import FieldDescriptor

from batchwell.errors import SpecError
from batchwell.v1.spec_pb2 import Spec, Stage, Task, Transform

DEFAULT_BATCH_SIZE = 8

# The help texts are here because a protobuf descriptor keeps no comments.
_HELP = {
    "data": "A path, folder, glob (in quotes) or URL, as the server sees it. Repeatable.",
    "columns": "A role's column, such as prompt=question. Repeatable.",
    "format": "Default: detected, file by file.",
    "encoding": "Default: UTF-8.",
    "split": "train or validation.",
    "validation_share": "The share of records that validation gets.",
    "exclude": "A name or glob of files to leave out. Repeatable.",
    "ignore": "A column, or a key such as messages.name, to leave out with no warning. Repeatable.",
    "keep": "A column that travels with each example. Repeatable.",
    "where": "Keep the records for which this is true, such as 'score >= 3'.",
    "transform": 'A function that records go through: its name, or {"name": {options}} as JSON.',
    "loss_weight": "A number or an expression that multiplies a record's loss.",
    "mixture": "A source's keyword, such as web.weight=3. Repeatable.",
    "tokenizer": "A hub name, or a folder that the server may read.",
    "added_tokens": "A token to add. Repeatable.",
    "pad_token_id": "Default: the tokenizer's pad token, else its eos.",
    "task": "Such as sft, causal or mlm.",
    "option": "An option of the task, such as train_on=last. Repeatable.",
    "max_length": "The longest row, in tokens.",
    "overlong": "truncate, truncate_left, split or drop.",
    "layout": "Such as pad (default), bucket, pack or concat.",
    "isolate": "Keep the examples of a row apart (default).",
    "dense_mask": "The float type of an additive 4D mask.",
    "position_offset": "The first position.",
    "batch_size": f"Rows per rank in each step. Default: {DEFAULT_BATCH_SIZE}.",
    "padding_side": "right or left.",
    "pad_to_multiple_of": "Round each batch's width up.",
    "shift_labels": "Add labels that are shifted already, for context parallelism.",
    "align_examples": "Pad each example of a packed row to a multiple of this.",
    "flatten": "Give each batch as one row.",
    "keys": "transformers (default) or megatron.",
    "shuffle": "Shuffle (default), or keep the order of the files.",
    "seed": "Of the order, and of a task's noise.",
    "shuffle_window": "Bytes of source that are shuffled together.",
    "repeat": "Go on without end, as a mixture with weights must.",
    "weight_by": "What weights are shares of: rows (default) or tokens.",
    "stages": 'A stage as JSON: {"after_tokens": 1e9, "weights": {"web": 1}}. Repeatable.',
    "max_tokens": "End with the step that reaches this many tokens.",
    "last_step": "fill (default) or drop a short last step.",
    "on_error": "raise (default) or skip a record that can't be read.",
    "processor": "Read images: true, or the processor's options as JSON.",
    "order": "streaming (default), global or legacy.",
}
_SCALARS = {
    FieldDescriptor.CPPTYPE_STRING: (str, "TEXT"),
    FieldDescriptor.CPPTYPE_BOOL: (bool, None),
    FieldDescriptor.CPPTYPE_DOUBLE: (float, "NUMBER"),
}
_FIELDS = Spec.DESCRIPTOR.fields_by_name


def spec_flags() -> Iterator[Parameter]:
    """Yield a parameter for each flag. Its value is None if the flag is not passed."""
    for name, field in _FIELDS.items():
        if field.message_type is Task.DESCRIPTOR:
            yield _flag(name, str, "NAME")
            yield _flag("option", list[str], "KEY=VALUE")
        elif field.message_type is Transform.DESCRIPTOR:
            yield _flag(name, str, "NAME")
        elif name == "processor":
            yield _flag(name, str, "true|JSON")
        elif field.message_type is Stage.DESCRIPTOR:
            yield _flag(name, list[str], "JSON")
        elif field.message_type:
            yield _flag(name, list[str], "KEY=VALUE")
        elif isinstance(getattr(Spec(), name), str | int | float):
            yield _flag(name, *_SCALARS.get(field.cpp_type, (int, "N")))
        else:
            yield _flag(name, list[str], "TEXT")


def override(keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag replaces its keyword, but KEY=VALUE replaces only that entry of it.

    >>> override({"seed": 1, "task": {"mlm": {"mask_prob": 0.3}}}, {"seed": 2, "option": ["patterns.span=1"]})
    {'seed': 2, 'task': {'mlm': {'mask_prob': 0.3, 'patterns': {'span': 1}}}}
    """
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    task, options = given.pop("task", None), given.pop("option", [])
    result = dict(keywords)
    for name in given.keys() & {"transform", "processor"}:
        result[name] = _read_value(given.pop(name))
    if stages := given.pop("stages", None):
        result["stages"] = list(map(_read_value, stages))
    for name, value in given.items():
        result[name] = _assign(result.get(name), value, name) if _FIELDS[name].message_type else value

    filed = keywords.get("task") or {}
    filed = {filed: None} if isinstance(filed, str) else filed
    if task := task or next(iter(filed), None):
        # The file's options belong to the file's task.
        result["task"] = {task: _assign(filed.get(task), options, "option")}
    return result


def _flag(name: str, kind: Any, metavar: str | None) -> Parameter:
    option = typer.Option(help=_HELP.get(name), metavar=metavar, show_default=False, rich_help_panel="Spec")
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


def _assign(entries: Any, pairs: Sequence[str], flag: str) -> Any:
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and all(key.split("."))):
            raise SpecError(f'--{flag} got "{pair}", which is not KEY=VALUE. {_HELP[flag]}')
        entries = _with_entry(entries, key.split("."), _read_value(text))
    return entries


def _with_entry(entries: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    entries = entries if isinstance(entries, dict) else {}
    return entries | {keys[0]: _with_entry(entries.get(keys[0]), keys[1:], value)}


def _read_value(text: str) -> Any:
    """Parse the text as JSON, or else keep it as it is, so that a token or a template needs no extra quotes.

    >>> [_read_value(text) for text in ("0.5", "False", "[1, 2]", "[gMASK]", "summarize: ", '"7"', "NaN")]
    [0.5, False, [1, 2], '[gMASK]', 'summarize: ', '7', 'NaN']
    """
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
    return text if isinstance(value, float) and not math.isfinite(value) else value
