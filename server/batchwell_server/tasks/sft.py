"""`sft`: conversations in the model's chat template, with loss on what the assistant writes."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from batchwell.errors import SpecError
from batchwell_server.chat.chat import Chat, Turns
from batchwell_server.chat.messages import Message, Rejected, functions_of
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks import overlong
from batchwell_server.tasks.conversations import (
    CONTEXT_ROLES,
    TEMPLATE_ROLES,
    RecordNotes,
    contexts_of,
    with_reasoning,
)
from batchwell_server.tasks.each_reply import encode_each
from batchwell_server.tasks.message_weights import find_weighted_spans, with_message_weights
from batchwell_server.tasks.pretokenized import PRETOKENIZED, pass_through
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tokenizer.tokenizer import Tokenizer


class SftOptions(Options, frozen=True, kw_only=True):
    # "assistant", "last", "each" or "all".
    train_on: str = "assistant"
    # Under "each", at most this many of a chat's replies get an example. That bounds the cost of a chat.
    max_replies: Annotated[int, Meta(ge=1, le=1024)] = 32
    # The system message for conversations that have none.
    system: str = ""
    # Jinja text, or the name of a template of the tokenizer. False joins prompt and response as they are.
    chat_template: str | bool = True
    template_args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    escape_special_tokens: bool = False
    generate: bool = False


class Sft(Task[SftOptions]):
    weighs_labels = True

    def configure(self) -> None:
        options = self.options
        self.chat = Chat(
            self.vocabulary,
            chat_template=options.chat_template,
            template_args=options.template_args,
            system=options.system,
            train_on=options.train_on,
            escape_special_tokens=options.escape_special_tokens,
        )
        if "max_replies" in self.spec.options and options.train_on != "each":
            raise SpecError('max_replies acts only under train_on="each". Pass that too, or leave it out.')
        joins, trained = self.chat.joins, not self.generate
        context = () if joins else CONTEXT_ROLES
        extras = () if joins else (*TEMPLATE_ROLES, *["reasoning"] * trained)
        self.shapes = (
            *([] if joins else [Shape(("messages",), context, ("response", *extras), trained)]),
            Shape(("prompt", "response"), context, extras, trained),
            PRETOKENIZED if trained else Shape(("prompt",), context, extras, trained),
        )

    def check(self) -> None:
        # Data that is tokenized already needs no template, and only `encode` sees the data.
        if self.chat.fingerprint:
            self.chat.check(spans=not self.generate)

    def token_settings(self) -> Any:
        return self.options, self.chat.fingerprint

    def fingerprint(self) -> dict[str, str]:
        return self.chat.fingerprint

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        if "input_ids" in chunk.columns:
            return pass_through(chunk, self.vocabulary)
        prompts, responses = self._prompts_and_responses(chunk)
        records = list(zip(prompts, with_reasoning(chunk, responses), *contexts_of(chunk), strict=True))
        if self.options.train_on == "each" and not self.generate:
            return encode_each(chunk, records, self.chat, tokenizer, self.options.max_replies)
        rendered = {} if self.generate else self.chat.render_most(records)
        for index in sorted(set(range(len(records))).difference(rendered)):
            prompt, response, system, tools, arguments = records[index]
            try:
                if self.generate:
                    rendered[index] = self.chat.render_prompt(prompt, system, tools, arguments)
                else:
                    rendered[index] = self.chat.render(prompt, response, system, tools, arguments)
            except Rejected as fault:
                chunk.reject(index, fault.reason, fault.cause)
        weighted = {} if self.generate else find_weighted_spans(chunk, records, rendered, self.chat)
        kept = sorted(rendered)
        in_order = list(map(rendered.__getitem__, kept))
        tokens = self.chat.encode(in_order, tokenizer, prompts=self.generate)
        if not self.generate:
            RecordNotes(chunk, self.chat, weighs=True).add(rendered, tokenizer)
            tokens = with_message_weights(tokens, rendered, weighted, tokenizer)
            return Examples((tokens,), chunk.records[kept])
        references = {index: _reference(records[index][1]) for index in kept}
        RecordNotes(chunk, self.chat).add_prompts(rendered, references)
        for index in (
            index for index in kept if len(responses[index] or "") > 1 and type(responses[index]) is list
        ):
            # The reference holds only the response's first message.
            chunk.leave_unused(index, chunk.names["response"], "")
        return Examples(
            (tokens,), chunk.records[kept], references=np.array(list(references.values()), object)
        )

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        fitted = super().fit(examples, counts)
        if self.overlong == "truncate" and not self.generate:
            overlong.count_lost_stops(examples, fitted, counts)
        return fitted

    def _prompts_and_responses(self, chunk: Chunk) -> Iterable[Sequence[Any]]:
        if "messages" not in chunk.columns:
            return chunk.columns["prompt"], chunk.columns.get("response", [None] * len(chunk))
        if self.generate:
            return zip(*map(_without_answer, chunk.columns["messages"]), strict=True)
        return [[]] * len(chunk), chunk.columns["messages"]


def _without_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """A conversation up to its final reply, and that reply if it has one."""
    answered = bool(messages) and messages[-1]["role"] == "assistant"
    return (messages[:-1], messages[-1:]) if answered else (messages, [])


def _reference(response: Turns | None) -> str:
    """Return the text of the answer. If the answer only calls tools, return the calls as JSON."""
    if not response:
        return ""
    if isinstance(response, str):
        return response
    reply = response[0]
    if reply["content"] or not (calls := functions_of(reply)):
        return str(reply["content"])
    return json.dumps(calls, ensure_ascii=False)
