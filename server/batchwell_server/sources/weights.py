"""How data says what is to be trained: on a record, a message, a part of its content or a tool call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchwell_server.core.spec import MAX_LOSS_WEIGHT
from batchwell_server.sources.parts import REASONING_FIELDS

# The keys that OpenAI, Axolotl, LLaMA-Factory, ms-swift and others use.
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "train", "training", "trainable", "loss", "masked")
# The keys that may hold any non-negative number. The first that a message has is used.
_FACTOR_KEYS = ("weight", "loss_weight", "loss_scale")
# The remark for a message's `weight` that is neither 0 nor 1, which the first release refused.
GRADED = "corrected.graded_weights"
# The key that holds an `Untrained`, in a message that is only partly trained.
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
    """The weight, 0 or 1, that each weight key states. Keys with any other value are left out.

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
    """Store the message's untrained pieces. If that is all of it, it gets the weight 0 instead."""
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
