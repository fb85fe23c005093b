"""How data says what is to be trained: on a record, a message, a part of its content or a tool call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchwell_server.core.spec import MAX_LOSS_WEIGHT
from batchwell_server.sources.parts import REASONING_FIELDS

# The words of OpenAI, Axolotl, LLaMA-Factory, ms-swift and others.
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "train", "training", "trainable", "loss", "masked")
# Those that may hold any number from 0 up on a message. The first that it has counts.
_FACTOR_KEYS = ("weight", "loss_weight", "loss_scale")
# The remark for a message's `weight` that is neither 0 nor 1, which the first release refused.
GRADED = "corrected.graded_weights"
# Under this key, a message of which only a piece is trained has an `Untrained`.
UNTRAINED = "untrained pieces"


@dataclass(frozen=True)
class Untrained:
    """The pieces of a message that have no loss."""

    # Sorted ranges of its characters.
    content: tuple[tuple[int, int], ...] = ()
    reasoning: bool = False
    # Indices of its tool calls.
    calls: tuple[int, ...] = ()


def stated_weights(given: Mapping[str, Any]) -> dict[str, int]:
    """0 or 1 for each key that says either. A key with any other value is not understood.

    >>> stated_weights({"masked": True, "loss_weight": 1.0, "loss": 2.3})
    {'loss_weight': 1, 'masked': 0}
    """
    return {
        key: int(given[key] != (key == "masked"))
        for key in WEIGHT_KEYS
        if key in given and given[key] in (0, 1)
    }


def is_factor(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value <= MAX_LOSS_WEIGHT


def factor_key(message: Mapping[str, Any]) -> str | None:
    return next((key for key in _FACTOR_KEYS if is_factor(message.get(key))), None)


def factor_of(message: Mapping[str, Any]) -> float:
    """What the loss of the message's trained tokens is multiplied by.

    >>> factor_of({"loss_scale": 2.5}), factor_of({"weight": 0, "loss_scale": 2}), factor_of({"loss": 2.3})
    (2.5, 1, 1)
    """
    return (message[key] or 1) if (key := factor_key(message)) else 1


def untrained_of(message: dict[str, Any]) -> Untrained:
    if message.get("weight") == 0:
        return _all_of(message)
    untrained: Untrained = message.get(UNTRAINED, Untrained())
    return untrained


def set_untrained(message: dict[str, Any], untrained: Untrained) -> None:
    """A weight of 0 stays the only way to say that nothing of a message is trained."""
    message.pop(UNTRAINED, None)
    if untrained == _all_of(message):
        message["weight"] = 0
        return
    if message.get("weight") == 0:
        del message["weight"]
    if untrained != Untrained():
        message[UNTRAINED] = untrained


def _all_of(message: dict[str, Any]) -> Untrained:
    length, calls = len(message["content"]), len(message.get("tool_calls", ()))
    has_reasoning = any(map(message.get, REASONING_FIELDS))
    return Untrained(((0, length),) if length else (), has_reasoning, tuple(range(calls)))
