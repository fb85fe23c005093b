"""Render all conversations that share an outline at once. Spans are found and checked only once, on its plan.

The checks give the same result for placeholders as for any real texts. So if a plan passes them without a
note, it is valid for all of its conversations, except those in which a text could move the edge of a reply.
`plans.py` defines outlines and plans.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

from batchwell_server.chat.loss import find_loss
from batchwell_server.chat.messages import Message, Rejected
from batchwell_server.chat.placeholders import Stencil
from batchwell_server.chat.plans import Outline, RenderPlan, take_apart
from batchwell_server.chat.spans import Span
from batchwell_server.chat.template import ChatTemplate


class _PlannedLoss(NamedTuple):
    # The plan's text, with its trained spans.
    stencil: Stencil
    # The spans are not valid for a text that starts with a character of the first set, or ends with one of
    # the second.
    decisive_ends: tuple[set[str], set[str]]


def render_in_bulk(
    template: ChatTemplate, train_on: str, conversations: Iterable[tuple[int, list[Message], int]]
) -> Iterator[tuple[int, str, list[Span]]]:
    """Yield the number, text and trained spans of each conversation for which a plan is valid.

    Each item of `conversations` is a number, the messages, and the index of the response's first message.
    """
    groups: dict[tuple[Outline, int], list[tuple[int, list[Message], list[str]]]] = defaultdict(list)
    for number, messages, first in conversations:
        outline, texts = take_apart(messages)
        groups[outline, first].append((number, messages, texts))
    for (outline, first), group in groups.items():
        numbers, (messages, *others), fillings = zip(*group, strict=True)
        plan = template.planner.plan(outline, messages) if others else None
        if plan and not plan.json_texts and (loss := _plan_loss(template, plan, train_on, first)):
            filled = zip(numbers, *loss.stencil.fill_all(fillings), strict=True)
            yield from compress(filled, _holds_for(plan, loss, fillings))


@lru_cache(maxsize=1024)
def _plan_loss(template: ChatTemplate, plan: RenderPlan, train_on: str, first: int) -> _PlannedLoss | None:
    # The text that a weight excludes is found by comparing two renderings, and a plan has only one.
    if train_on == "all" and any("weight" in message for message in plan.messages):
        return None
    try:
        spans, notes = find_loss(template, plan.trace, plan.messages, _no_rendering, train_on, first)
    except Rejected:
        return None
    ends = (set[str](), set[str]()) if train_on == "all" else template.edges.decisive_ends(plan.trace)
    return _PlannedLoss(Stencil(plan.trace.text, spans), ends) if ends and not notes else None


def _no_rendering(_: list[Message]) -> str:
    raise Rejected("untraceable", "a plan has only one text")


def _holds_for(plan: RenderPlan, loss: _PlannedLoss, fillings: Sequence[list[str]]) -> list[bool]:
    """Whether the plan and its spans are valid for each filling, which is the texts of one conversation."""
    holds = [True] * len(fillings)
    firsts, lasts = loss.decisive_ends
    for column in zip(*fillings, strict=True):
        holds = [
            held and text[0] not in firsts and text[-1] not in lasts
            for held, text in zip(holds, column, strict=True)
        ]
    for searched, sought, found in plan.guards:
        texts, _ = searched.fill_all(fillings)
        holds = [held and text.count(sought) == found for held, text in zip(holds, texts, strict=True)]
    return holds
