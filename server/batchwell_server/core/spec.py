"""The spec with its defaults filled in, checked as far as that needs no file, tokenizer or task."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from google.protobuf import json_format, struct_pb2
from google.protobuf.unknown_fields import UnknownFieldSet

from batchwell._describe.suggestions import hint_for
from batchwell.errors import SpecError
from batchwell.v1 import spec_pb2
from batchwell_server.core.shares import Stage, check_shares, read_stages
from batchwell_server.core.transform import Transform

SOLE_SOURCE = "data"

MAX_SPEC_BYTES = 1 << 20
# Embedded images count towards a window's bytes, and each window ends in a packed row that is partly empty.
_WINDOW_WITH_IMAGES = 64 << 20
MAX_SOURCES = 256
MAX_EXCLUDED = 1000
MAX_LENGTH = 1 << 24
MAX_BATCH_SLOTS = 1 << 26
MAX_MASK_BYTES = 16 << 30
MAX_SHUFFLE_WINDOW = 1 << 30
MIN_SHUFFLE_WINDOW = 1 << 10
MAX_LOSS_WEIGHT = 1_000_000

SOURCE_KEYWORDS = (
    "data",
    "exclude",
    "columns",
    "format",
    "encoding",
    "split",
    "validation_share",
    "ignore",
    "keep",
    "where",
    "transform",
    "loss_weight",
)


@dataclass(frozen=True, kw_only=True)
class Source:
    """Files, and how to read them. An empty `columns`, `format` or `encoding` is detected."""

    name: str = SOLE_SOURCE
    data: tuple[str, ...]
    exclude: tuple[str, ...] = ()
    columns: Mapping[str, str | int] = field(default_factory=dict)
    format: str = ""
    encoding: str = ""
    split: str = ""
    validation_share: float = 0.0
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    where: str = ""
    transform: Transform | None = None
    # An expression, which may be just a number.
    loss_weight: str = ""
    weight: float = 1.0
    epochs: float | None = None


@dataclass(frozen=True, kw_only=True)
class Spec:
    """See `spec.proto`. An empty string or None means that the task or the tokenizer decides."""

    sources: tuple[Source, ...]
    tokenizer: str
    added_tokens: tuple[str, ...] = ()
    pad_token_id: int | None = None
    task: str
    options: Mapping[str, Any] = field(default_factory=dict)
    max_length: int
    overlong: str = ""
    layout: str = "pad"
    isolate: bool = True
    dense_mask: str = ""
    position_offset: int | None = None
    batch_size: int
    padding_side: str = ""
    pad_to_multiple_of: int = 1
    shift_labels: bool = False
    align_examples: int = 1
    flatten: bool = False
    keys: str = "transformers"
    shuffle: bool = True
    seed: int = 0
    shuffle_window: int = 32 << 20
    repeat: bool = False
    last_step: str = "fill"
    on_error: str = "raise"
    # The value for a spec that leaves the field unset. Current clients always send their own default.
    order: str = "legacy"
    weight_by: str = "rows"
    stages: tuple[Stage, ...] = ()
    # 0: no limit.
    max_tokens: int = 0
    # The options of the model's processor, as JSON. Empty: no images.
    processor: str = ""

    @property
    def is_legacy(self) -> bool:
        """Whether the batches must equal those of the first release, byte for byte."""
        return self.order == "legacy"

    @property
    def has_epochs(self) -> bool:
        """Whether the mixture is given as `epochs` per source, and not as weights."""
        return self.sources[0].epochs is not None


def read_spec(message: spec_pb2.Spec) -> Spec:
    if message.ByteSize() > MAX_SPEC_BYTES:
        raise SpecError(
            f"The spec takes {message.ByteSize():,} bytes and the limit is {MAX_SPEC_BYTES:,}. "
            "Name many files by their folder or a glob."
        )
    parts = (message, message.task, *message.mixture.values(), *message.stages)
    if any(len(UnknownFieldSet(part)) for part in parts):
        raise SpecError(
            "The spec has a keyword that this server doesn't know, so the client is of a newer release. "
            "Upgrade the server, or leave the new keywords out."
        )
    given = {described.name: value for described, value in message.ListFields()}
    for keyword, example in (
        ("tokenizer", '"openai-community/gpt2"'),
        ("task", '"sft"'),
        ("max_length", "2048"),
        ("batch_size", "8"),
    ):
        if keyword not in given:
            raise SpecError(f"The spec has no {keyword}. Pass one, such as {keyword}={example}.")
    read_separately = (*SOURCE_KEYWORDS, "mixture", "task", "added_tokens", "stages", "processor")
    if message.HasField("processor"):
        given.setdefault("shuffle_window", _WINDOW_WITH_IMAGES)
    sources = _read_sources(message, given)
    check_shares(message)
    spec = Spec(
        sources=sources,
        stages=read_stages(message),
        processor=json.dumps(_read_struct(message.processor)) if message.HasField("processor") else "",
        task=message.task.name,
        options=_read_struct(message.task.options),
        added_tokens=tuple(message.added_tokens),
        **{keyword: value for keyword, value in given.items() if keyword not in read_separately},
    )
    _check(spec)
    return spec


def check_choice(keyword: str, value: str, choices: Collection[str]) -> None:
    """Refuse a value that is not among the choices, and suggest the closest one."""
    if value not in choices:
        hint = hint_for(keyword, value, choices)
        raise SpecError(f'Unknown {keyword} "{value[:100]}".{hint} Choose from: {", ".join(choices)}.')


def check_range(keyword: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise SpecError(f"{keyword} is {value}. Pass a value from {low:,} to {high:,}.")


def _check(spec: Spec) -> None:
    for keyword, choices in (
        ("overlong", ("truncate", "truncate_left", "split", "drop")),
        ("dense_mask", ("float32", "bfloat16", "float16", "float64", "bool")),
        ("keys", ("transformers", "megatron")),
        ("padding_side", ("right", "left")),
        ("last_step", ("fill", "drop")),
        ("weight_by", ("rows", "tokens")),
        ("on_error", ("raise", "skip")),
        ("order", ("streaming", "global", "legacy")),
    ):
        if value := getattr(spec, keyword):
            check_choice(keyword, value, choices)
    check_range("max_length", spec.max_length, 2, MAX_LENGTH)
    check_range("batch_size", spec.batch_size, 1, MAX_BATCH_SLOTS // spec.max_length)
    check_range("pad_to_multiple_of", spec.pad_to_multiple_of, 1, spec.max_length)
    check_range("align_examples", spec.align_examples, 1, spec.max_length)
    check_range("shuffle_window (in bytes)", spec.shuffle_window, MIN_SHUFFLE_WINDOW, MAX_SHUFFLE_WINDOW)
    if spare := spec.max_length % spec.pad_to_multiple_of:
        raise SpecError(
            f"max_length={spec.max_length} is no multiple of pad_to_multiple_of={spec.pad_to_multiple_of}, "
            f"so padding would make rows too long. Pass max_length={spec.max_length - spare}."
        )


def _read_sources(message: spec_pb2.Spec, given: Collection[str]) -> tuple[Source, ...]:
    if not message.mixture:
        return (_read_source(SOLE_SOURCE, message),)
    if misplaced := [keyword for keyword in SOURCE_KEYWORDS if keyword in given]:
        raise SpecError(f"With a mixture, {misplaced[0]} belongs to each source. Move it into the mixture.")
    check_range("The number of sources", len(message.mixture), 1, MAX_SOURCES)
    return tuple(
        replace(_read_source(name, source), epochs=source.epochs)
        if source.HasField("epochs")
        else replace(_read_source(name, source), weight=source.weight)
        for name, source in sorted(message.mixture.items())
    )


def _read_source(name: str, message: spec_pb2.Spec | spec_pb2.Source) -> Source:
    if not message.data or not all(message.data):
        owner = "The spec" if isinstance(message, spec_pb2.Spec) else f'The source "{name}"'
        raise SpecError(f'{owner} has no data. Pass a path, folder, glob or URL: data="chats/*.jsonl".')
    check_range("The length of exclude", len(message.exclude), 0, MAX_EXCLUDED)
    if message.split:
        check_choice("split", message.split, ("train", "validation"))
    if (message.split or message.HasField("validation_share")) and not (
        message.split and 0 < message.validation_share < 1
    ):
        raise SpecError(
            "split and validation_share go together, with a share between 0 and 1: "
            'split="train", validation_share=0.01.'
        )
    columns = _read_struct(message.columns)
    for role, column in columns.items():
        if not (isinstance(column, str) or (type(column) is int and column >= 0)):
            raise SpecError(f'columns["{role}"] is {column!r}. Pass a column\'s name, or its number from 0.')
    for role, column in columns.items():
        if column in message.ignore:
            raise SpecError(f'"{column}" is in ignore, and in columns as the {role}. Take it out of one.')
    return Source(
        name=name,
        data=tuple(message.data),
        exclude=tuple(message.exclude),
        columns=columns,
        format=message.format,
        encoding=message.encoding,
        split=message.split,
        validation_share=message.validation_share,
        ignore=tuple(sorted(set(message.ignore))),
        keep=tuple(dict.fromkeys(message.keep)),
        where=message.where.strip(),
        loss_weight=_read_loss_weight(message.loss_weight),
        transform=_read_transform(message.transform) if message.HasField("transform") else None,
    )


def _read_loss_weight(text: str) -> str:
    """Normalize a number's spelling, so that "2" and "2.0" are the same spec. An expression is kept."""
    try:
        number = float(text)
    except ValueError:
        return text.strip()
    check_range("loss_weight", number, 0, MAX_LOSS_WEIGHT)
    return repr(number)


def _read_transform(message: spec_pb2.Transform) -> Transform:
    return Transform(name=message.name, options=json.dumps(_read_struct(message.options)))


def _read_struct(struct: struct_pb2.Struct) -> dict[str, Any]:
    """Convert to a dict. A Struct has no integers and no key order, so restore integers and sort the keys."""

    def normalize(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: normalize(value[key]) for key in sorted(value)}
        if isinstance(value, list):
            return [normalize(item) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    try:
        normalized: dict[str, Any] = normalize(json_format.MessageToDict(struct))
    except ValueError as error:
        raise SpecError(f"An option is not a finite number ({error}). Pass a finite one.") from error
    return normalized
