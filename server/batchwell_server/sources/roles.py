"""The roles: the columns that usually hold each, and how a column's value becomes the role's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from batchwell_server.sources.faults import Fault, kind_of
from batchwell_server.sources.label_values import read_label, read_passages, read_tags, read_words
from batchwell_server.sources.messages import Message, read_messages
from batchwell_server.sources.parts import REASONING_FIELDS
from batchwell_server.sources.remarks import Remarks
from batchwell_server.sources.tools import read_tools
from batchwell_server.sources.values import parsed


class _PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str


_Plain = Annotated[list[_PlainMessage], msgspec.Meta(min_length=1)]
_Ids = list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]]
_Labels = list[Annotated[int, msgspec.Meta(ge=-100, lt=1 << 31)]]
_Flags = list[Annotated[int, msgspec.Meta(ge=0, le=1)] | bool]


@dataclass(frozen=True)
class Role:
    # Raises a Fault for a value that can't fill the role.
    read: Callable[[Any, Remarks], Any]
    # The type of a column whose values need no reading, which msgspec checks in one call.
    ready: Any
    # `names` always mean this role. `aliases` are also used for other things.
    names: tuple[str, ...]
    aliases: tuple[str | int, ...] = ()
    # A column whose zeros mark the padding in the role's values, which is left out.
    mask: tuple[str, ...] = ()

    @cached_property
    def _column(self) -> Any:
        # msgspec caches its analysis of a Struct type, but repeats it at every call for other types.
        return msgspec.defstruct("Column", [("values", self.ready)], array_like=True)

    def is_ready(self, values: list[Any]) -> bool:
        try:
            msgspec.convert([values], self._column)
        except msgspec.ValidationError:
            return False
        return True


def _read_text(value: Any, _: Remarks) -> str:
    if not isinstance(value, str):
        raise Fault(f"the text is {kind_of(value)}, not a string")
    return value


def _read_system(value: Any, remarks: Remarks) -> str | None:
    return _read_text(value, remarks) or None


def _read_turns(value: Any, remarks: Remarks) -> str | list[Message]:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and math.isnan(value):
        raise Fault("a prompt or a response is NaN, which stands for a missing value")
    if isinstance(value, int | float | Decimal):
        return str(value).lower()
    if isinstance(value, list) and value and isinstance(value[0], str):
        raise Fault(
            "a prompt, its context or a response is a list of strings, not a string or a list of messages "
            '(columns can name one item, as in "answer.0")'
        )
    return read_messages([value] if isinstance(value, dict) else value, remarks)


def _integers(kind: Any, what: str, items: str = "token ids") -> Callable[[Any, Remarks], Any]:
    def read(value: Any, _: Remarks) -> Any:
        try:
            return msgspec.convert(parsed(value, what), kind)
        except msgspec.ValidationError as error:
            raise Fault(f"{what} is not a list of {items} ({error})") from None

    return read


_TURNS = list[str | _Plain]
_MASK = ("attention_mask",)

# Their names count as known in any file, whatever the task.
COMMON_ROLES = {
    "text": Role(
        _read_text, list[str], ("text",), ("content", "document", "raw_content", "sentence", "code", 0)
    ),
    "messages": Role(
        read_messages, list[_Plain], ("messages",), ("conversations", "conversation", "dialogue", "chat", 0)
    ),
    "tools": Role(read_tools, list[None], ("tools", "functions"), ("input.tools",)),
    "system": Role(_read_system, list[None], ("system", "system_prompt", "system_message")),
    "prompt": Role(
        _read_turns,
        _TURNS,
        ("prompt",),
        ("instruction", "question", "query", "problem", "input", "inputs", "user", "input.messages"),
    ),
    "response": Role(
        _read_turns,
        _TURNS,
        ("response", "completion"),
        ("output", "answer", "solution", "canonical_solution", "target", "targets", "assistant"),
    ),
    "chosen": Role(_read_turns, _TURNS, ("chosen",), ("chosen_response", "preferred_output")),
    "rejected": Role(_read_turns, _TURNS, ("rejected",), ("rejected_response", "non_preferred_output")),
    "input_ids": Role(_integers(_Ids, "input_ids"), list[_Ids], ("input_ids",), mask=_MASK),
    "labels": Role(_integers(_Labels, "labels"), list[_Labels | None], ("labels",), mask=_MASK),
    "loss_mask": Role(
        _integers(_Flags, "the loss mask", "zeros and ones"),
        list[_Flags | None],
        ("loss_mask", "completion_mask", "assistant_masks"),
        mask=_MASK,
    ),
}

# Hard negatives often have a column each.
NUMBERED_NEGATIVES = tuple(f"negative_{number}" for number in range(101))
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\s\[](.*\S)?\Z")]
_PASSAGES = list[list[str]]

ROLES = COMMON_ROLES | {
    "label": Role(read_label, list[_Name], ("label",), ("kto_tag",)),
    "text_pair": Role(_read_text, list[str], ("text_pair",)),
    "words": Role(read_words, list[list[str]], ("words", "tokens")),
    "tags": Role(read_tags, list[list[_Name]], ("tags", "ner_tags"), ("labels", "pos_tags", "upos")),
    "anchor": Role(_read_text, list[str], ("anchor",), ("query", "question", "sentence1")),
    "positive": Role(
        read_passages,
        _PASSAGES,
        ("positive",),
        ("pos", "positives", "answer", "passage", "document", "sentence2"),
    ),
    "negative": Role(
        read_passages, list[None], ("negative", "negatives"), ("neg", "hard_negative", "hard_negatives")
    ),
    **{name: Role(read_passages, list[None], (name,)) for name in NUMBERED_NEGATIVES},
    "score": Role(read_label, list[None], ("score",), ("label",)),
}

# A record's numbers for the loss, as TRL names them.
NUMBER_ROLES = ("margin", "ref_chosen_logps", "ref_rejected_logps", "ref_logps")

# Optional roles that don't affect the shape, with their usual columns. `extras.py` reads them.
EXTRA_ROLES = {
    "reasoning": REASONING_FIELDS,
    "documents": ("documents",),
    "template_args": ("chat_template_kwargs",),
    **{role: (role,) for role in NUMBER_ROLES},
}
