"""Finds the tokens of messages that have a weight other than 0 and 1.

A weight applies to exactly the spans that would no longer be trained if the message had the weight 0. They
are found by rendering the conversation that way, so they are right whenever the template's trained spans are.
"""

from collections.abc import Sequence

import numpy as np

from batchwell_server.chat.chat import Chat, Conversation, Rendered, Turns
from batchwell_server.chat.messages import Rejected
from batchwell_server.chat.spans import Span, without
from batchwell_server.core.arrays import indices_of, starts_of
from batchwell_server.core.tokens import Tokens
from batchwell_server.sources.chunk import Chunk
from batchwell_server.sources.weights import UNTRAINED, factor_of
from batchwell_server.tasks.conversations import has_other_keys
from batchwell_server.tokenizer.tokenizer import Tokenizer

# The character spans for each (record index, weight).
WeightedSpans = dict[tuple[int, float], list[Span]]


def find_weighted_spans(
    chunk: Chunk, records: Sequence[Conversation], rendered: dict[int, Rendered], chat: Chat
) -> WeightedSpans:
    """Find each weight's spans. A record for which that fails is rejected, and removed from `rendered`."""
    found: WeightedSpans = {}
    if not any(has_other_keys(chunk.columns.get(role, ())) for role in ("messages", "prompt", "response")):
        return found
    for index in sorted(rendered):
        try:
            by_weight = _spans_by_weight(records[index], rendered[index], chat)
        except Rejected as fault:
            chunk.reject(index, fault.reason, fault.cause)
            del rendered[index]
        else:
            found |= {(index, weight): spans for weight, spans in by_weight.items() if spans}
    return found


def with_message_weights(
    tokens: Tokens, rendered: dict[int, Rendered], weighted: WeightedSpans, tokenizer: Tokenizer
) -> Tokens:
    """Add a `weights` column if any message needs it. `tokens` are those of the records, in order."""
    if not weighted:
        return tokens
    indices, factors = zip(*weighted, strict=True)
    texts = [rendered[index] for index in indices]
    marked = tokenizer.encode_spans(
        [one.text for one in texts], list(weighted.values()), [one.literal for one in texts]
    )
    places = indices_of(starts_of(tokens.lengths)[np.searchsorted(sorted(rendered), indices)], marked.lengths)
    weights, chosen = np.ones(tokens.lengths.sum(), np.float32), marked.flat("trained")
    weights[places[chosen]] = np.repeat(factors, marked.lengths)[chosen]
    return tokens.with_columns(weights=weights)


def _spans_by_weight(record: Conversation, whole: Rendered, chat: Chat) -> dict[float, list[Span]]:
    prompt, response, system, tools, arguments = record
    messages = [one for turns in (prompt, response) if isinstance(turns, list) for one in turns]
    found = {}
    for weight in sorted({factor_of(one) for one in messages if len(one) > 2} - {1}):
        rest = chat.render(
            _with_weight_zero(prompt, weight), _with_weight_zero(response, weight), system, tools, arguments
        )
        if rest.text != whole.text:
            raise Rejected("untraceable", "the chat template's text depends on the weight of a message")
        found[weight] = without(whole.spans, rest.spans)
    return found


def _with_weight_zero(turns: Turns, weight: float) -> Turns:
    """A copy in which the messages of this weight have the weight 0."""
    if isinstance(turns, str):
        return turns
    return [
        {key: value for key, value in one.items() if key != UNTRAINED} | {"weight": 0}
        if factor_of(one) == weight
        else one
        for one in turns
    ]
