"""`sft`: conversations in the model's chat template, with loss on what the assistant writes."""

import json
from typing import Any

import numpy as np

from batchwell_server.chat.chat import Chat, Rendered, Turns
from batchwell_server.chat.messages import Message, Rejected, functions_of
from batchwell_server.core.examples import Examples
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks.pretokenized import PRETOKENIZED, pass_through
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tokenizer.tokenizer import Tokenizer

_CONTEXT = ("system", "tools")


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
        context = () if self.chat.joins else _CONTEXT
        self.shapes = (
            *([] if self.chat.joins else [Shape(("messages",), context)]),
            Shape(("prompt", "response"), context),
            Shape(("prompt",), context) if self.generate else PRETOKENIZED,
        )

    def check(self, tokenizer: Tokenizer) -> None:
        # Data that is tokenized already needs no template, and only `encode` sees the data.
        if self.chat.sources:
            self.chat.check(spans=not self.generate)

    def token_settings(self) -> Any:
        return self.options, self.chat.sources

    def fingerprint(self) -> dict[str, str]:
        return {f"{name} chat template": source for name, source in self.chat.sources.items()}

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        if "input_ids" in chunk.columns:
            return pass_through(chunk, self.vocabulary)
        absent = [None] * len(chunk)
        roles = ("messages", "prompt", "response", *_CONTEXT)
        columns = [chunk.columns.get(role, absent) for role in roles]
        kept: list[int] = []
        rendered: list[Rendered] = []
        references: list[str] = []
        for index, (messages, prompt, response, system, tools) in enumerate(zip(*columns, strict=True)):
            try:
                if self.generate:
                    prompt, response = (prompt, response) if messages is None else _without_answer(messages)
                    rendered.append(self.chat.render_prompt(prompt, system, tools))
                    references.append(_reference(response or ""))
                elif messages is None:
                    rendered.append(self.chat.render(prompt, response, system, tools))
                else:
                    rendered.append(self.chat.render([], messages, system, tools))
            except Rejected as fault:
                chunk.reject(index, fault.reason, fault.cause)
            else:
                kept.append(index)
        tokens = self.chat.encode(rendered, tokenizer, chunk.counts, prompts=self.generate)
        answers = np.array(references, object) if self.generate else None
        return Examples((tokens,), chunk.records[kept], references=answers)


def _without_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """A conversation up to its final reply, and that reply if it has one."""
    answered = bool(messages) and messages[-1]["role"] == "assistant"
    return (messages[:-1], messages[-1:]) if answered else (messages, [])


def _reference(response: Turns) -> str:
    """The words of the answer or, where it only calls tools, the calls as JSON."""
    if isinstance(response, str):
        return response
    reply = response[0]
    if reply["content"] or not (calls := functions_of(reply)):
        return str(reply["content"])
    return json.dumps(calls, ensure_ascii=False)
