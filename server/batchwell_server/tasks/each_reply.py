"""`sft` with `train_on="each"`: an example for each reply, which starts with the ids of its prompt."""

from collections.abc import Sequence

import numpy as np

from batchwell_server.chat.chat import Chat, Conversation
from batchwell_server.chat.inference import AnsweredPrompt
from batchwell_server.chat.messages import Rejected
from batchwell_server.chat.spans import Rendered, Span
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens, concatenate, join, shared_start
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks.conversations import RecordNotes
from batchwell_server.tokenizer.tokenizer import Tokenizer

# This many characters are rendered before they are tokenized. It bounds memory, since every example of a chat
# repeats its history.
_CHARACTERS_AT_ONCE = 4 << 20


def encode_each(
    chunk: Chunk, records: Sequence[Conversation], chat: Chat, tokenizer: Tokenizer, max_replies: int
) -> Examples:
    groups, kept, weights = [], [], []
    waiting: dict[int, list[AnsweredPrompt]] = {}
    characters = 0
    for index, record in enumerate(records):
        try:
            waiting[index] = chat.render_each(*record, max_replies=max_replies)
        except Rejected as fault:
            chunk.reject(index, fault.reason, fault.cause)
        else:
            kept += [index] * len(waiting[index])
            weights += [one.weight for one in waiting[index]]
            characters += sum(len(one.whole.text) for one in waiting[index])
        if characters > _CHARACTERS_AT_ONCE or index == len(records) - 1:
            groups.append(
                encode_pairs([pair for pairs in waiting.values() for pair in pairs], chat, tokenizer)
            )
            joined = {at: _joined(pairs) for at, pairs in waiting.items()}
            RecordNotes(chunk, chat, weighs=True).add(joined, tokenizer)
            waiting, characters = {}, 0
    tokens = concatenate(groups)
    if set(weights) - {1}:
        tokens = tokens.with_columns(weights=np.array(weights, np.float32).repeat(tokens.lengths))
    return Examples((tokens,), chunk.records[kept])


def _joined(pairs: list[AnsweredPrompt]) -> Rendered:
    notes = dict.fromkeys(note for one in pairs for note in one.whole.notes)
    return Rendered("\0".join(one.whole.text for one in pairs), [], [], list(notes))


def encode_pairs(pairs: list[AnsweredPrompt], chat: Chat, tokenizer: Tokenizer) -> Tokens:
    """Tokenize each prompt with its reply.

    If a token would span the end of the prompt, the two are tokenized separately, as they are at inference.
    """
    tokens = chat.encode([one.whole for one in pairs], tokenizer)
    prompts = chat.encode([one.prompt for one in pairs], tokenizer, prompts=True)
    straddling = np.flatnonzero(shared_start(prompts, tokens) < prompts.lengths)
    if not len(straddling):
        return tokens
    replies = _encode_rest([(len(pairs[at].prompt.text), pairs[at].whole) for at in straddling], tokenizer)
    starts = prompts.take(straddling)
    starts = starts.with_columns(trained=np.zeros(starts.lengths.sum(), bool))
    order = np.arange(len(tokens))
    order[straddling] = len(tokens) + np.arange(len(straddling))
    return concatenate([tokens, join(starts, replies)]).take(order).compact()


def _encode_rest(cuts: list[tuple[int, Rendered]], tokenizer: Tokenizer) -> Tokens:
    """Tokenize each text from its cut on.

    Many tokenizers add a space at the start of a text. To avoid that, the rest is put after a character that
    doesn't merge with it, and that character's tokens are then removed.
    """

    def encode(leads: list[str]) -> Tokens:
        def moved(spans: list[Span], cut: int, lead: str) -> list[Span]:
            return [
                (max(low, cut) - cut + len(lead), high - cut + len(lead)) for low, high in spans if high > cut
            ]

        rests = [(lead, cut, whole) for lead, (cut, whole) in zip(leads, cuts, strict=True)]
        return tokenizer.encode_spans(
            [lead + whole.text[cut:] for lead, cut, whole in rests],
            [moved(whole.spans, cut, lead) for lead, cut, whole in rests],
            [moved(whole.literal, cut, lead) for lead, cut, whole in rests],
        )

    leads = ["a" if whole.text[cut : cut + 1].isspace() else "\n" for cut, whole in cuts]
    tokens, led = encode(leads), tokenizer.encode(leads)
    apart = shared_start(led, tokens) == led.lengths
    if not apart.all():
        tokens = encode([lead * is_apart for lead, is_apart in zip(leads, apart.tolist(), strict=True)])
    return tokens.narrow(led.lengths * apart, tokens.lengths - led.lengths * apart)
