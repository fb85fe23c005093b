"""`sft`: conversations in the model's chat template, with loss on what the assistant writes."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchwell_server.chat.chat import CONTEXT_ROLES, Chat, Turns
from batchwell_server.chat.messages import Message, Rejected, functions_of
from batchwell_server.core.examples import Examples
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks.pretokenized import PRETOKENIZED, pass_through
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tokenizer.tokenizer import Tokenizer


class SftOptions(Options, frozen=True, kw_only=True):
    # "assistant", "last" or "all".
    train_on: str = "assistant"
    # For conversations that have no system message.
    system: str = ""
    # Jinja text, or the name of a template of the tokenizer. False joins prompt and response as they are.
    chat_template: str | bool = True
    template_args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    escape_special_tokens: bool = False
    generate: bool = False


class Sft(Task[SftOptions]):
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
        context = () if self.chat.joins else CONTEXT_ROLES
        self.shapes = (
            *([] if self.chat.joins else [Shape(("messages",), context)]),
            Shape(("prompt", "response"), context),
            Shape(("prompt",), context) if self.generate else PRETOKENIZED,
        )

    def check(self, tokenizer: Tokenizer) -> None:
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
        context = [chunk.columns.get(role, [None] * len(chunk)) for role in CONTEXT_ROLES]
        records = list(zip(*self._prompts_and_responses(chunk), *context, strict=True))
        rendered = {} if self.generate else self.chat.render_most(records)
        for index, (prompt, response, system, tools) in enumerate(records):
            try:
                if self.generate:
                    rendered[index] = self.chat.render_prompt(prompt, system, tools)
                elif index not in rendered:
                    rendered[index] = self.chat.render(prompt, response, system, tools)
            except Rejected as fault:
                chunk.reject(index, fault.reason, fault.cause)
        kept = sorted(rendered)
        in_order = [rendered[index] for index in kept]
        tokens = self.chat.encode(in_order, tokenizer, chunk.counts, prompts=self.generate)
        if not self.generate:
            return Examples((tokens,), chunk.records[kept])
        references = np.array([_reference(records[index][1]) for index in kept], object)
        return Examples((tokens,), chunk.records[kept], references=references)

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
    """The words of the answer or, where it only calls tools, the calls as JSON."""
    if not response:
        return ""
    if isinstance(response, str):
        return response
    reply = response[0]
    if reply["content"] or not (calls := functions_of(reply)):
        return str(reply["content"])
    return json.dumps(calls, ensure_ascii=False)
