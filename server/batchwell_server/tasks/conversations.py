"""What `sft` and `preference` share: a record's context, and the account of what its text lacks."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec

from batchwell_server.chat import omissions
from batchwell_server.chat.chat import Chat, Rendered
from batchwell_server.chat.checks import is_printed
from batchwell_server.chat.omissions import Omission
from batchwell_server.sources.chunk import Chunk
from batchwell_server.sources.columns import as_messages
from batchwell_server.sources.messages import MovedMessage
from batchwell_server.tokenizer.tokenizer import Tokenizer

# The roles that a record may have beside its conversation, as `Shape.optional` and as `Shape.extras`.
CONTEXT_ROLES = ("system", "tools")
TEMPLATE_ROLES = ("documents", "template_args")
_TURN_ROLES = ("messages", "prompt", "response", "chosen", "rejected")


def contexts_of(chunk: Chunk) -> list[Sequence[Any]]:
    """Each record's system message, tools and further variables of the template, as three columns."""
    absent = [None] * len(chunk)
    system, tools, documents, arguments = (
        chunk.columns.get(role, absent) for role in (*CONTEXT_ROLES, *TEMPLATE_ROLES)
    )
    if documents is not absent:
        arguments = [
            {**(own or {}), "documents": given} if given else own
            for given, own in zip(documents, arguments, strict=True)
        ]
    return [system, tools, arguments]


class Account:
    """Counts the notes of a chunk's records, and whatever of them is not in their text."""

    def __init__(self, chunk: Chunk, chat: Chat) -> None:
        self._chunk, self._chat = chunk, chat
        # Most chunks hold nothing but roles and words, which every rendering checks.
        self._turns = [role for role in _TURN_ROLES if _has_other_keys(chunk.columns.get(role, ()))]
        self._others = [
            role for role in (*CONTEXT_ROLES, *TEMPLATE_ROLES, "reasoning") if role in chunk.columns
        ]
        self._trained = True
        self._of_tools: dict[bytes, list[Omission]] = {}

    def add(self, rendered: dict[int, Rendered], tokenizer: Tokenizer) -> None:
        """By the index of its record. Where a record has several texts, pass them joined."""
        self._add_all(rendered)
        if rendered and self._chat.has_corrected_spans:
            self._chunk.counts["corrected.spans"] += 1
        if rendered and self._chat.stops_in_pieces(tokenizer):
            for index in rendered:
                self._chunk.count(index, "noted.stop_in_pieces")

    def add_prompts(self, rendered: dict[int, Rendered], references: dict[int, str]) -> None:
        """What stands in a reference is used. Prompts have no loss, so no weight or reasoning is missed."""
        self._trained = False
        self._add_all(
            {
                index: Rendered(f"{one.text}\0{references[index]}", [], [], one.notes)
                for index, one in rendered.items()
            }
        )

    def _add_all(self, rendered: dict[int, Rendered]) -> None:
        chunk = self._chunk
        is_plain = self._chat.joins or not (self._turns or self._others)
        for index in (
            [index for index, one in rendered.items() if one.notes] if is_plain else sorted(rendered)
        ):
            self._add(
                index, rendered[index], () if is_plain else self._omissions(index, rendered[index].text)
            )
        for name in self._chat.unread_arguments() if rendered else ():
            field, first = f"template_args.{name}", int(chunk.records[min(rendered)])
            chunk.findings.add_suspect(field, "argument", first)
            chunk.findings.add_unused(field, first, len(rendered))

    def _add(self, index: int, rendered: Rendered, found: Iterable[tuple[str, Omission]]) -> None:
        chunk, notes = self._chunk, dict.fromkeys(rendered.notes)
        kinds: dict[str, str | None] = {}
        for column, (path, kind, note) in found:
            field = column + path
            if kinds.get(field, "") == "":
                kinds[field] = kind
            if note:
                notes[note] = None
        for field, kind in kinds.items():
            chunk.leave_unused(index, field, kind)
        for note in notes:
            chunk.count(index, note if "." in note else f"noted.{note}")

    def _omissions(self, index: int, text: str) -> Iterable[tuple[str, Omission]]:
        """Each with its column."""
        columns, names, chat = self._chunk.columns, self._chunk.names, self._chat
        values = {role: value for role in self._others if (value := columns[role][index])}
        template = chat.template(values.get("tools"), values.get("template_args"))
        for role in self._turns:
            turns = columns[role][index]
            for message in [one for one in turns if len(one) > 2] if isinstance(turns, list) else ():
                column = message.column if isinstance(message, MovedMessage) else names[role]
                for one in omissions.omitted_of_message(template, text, message, chat.trains_all):
                    yield (
                        column,
                        one if self._trained or one.kind in (None, "content") else Omission(one.path, ""),
                    )
        for role, value in values.items():
            found: Iterable[Omission] = ()
            if role == "system" and not is_printed(value, text):
                found = [Omission("", "content")]  # The conversation has a system message of its own.
            elif role == "tools":
                found = chain.from_iterable(self._omitted_of_tool(text, tool) for tool in value)
            elif role == "reasoning":
                found = omissions.omitted_reasoning(template, text, value)
            elif role == "documents":
                found = omissions.omitted_of_documents(template, text, value)
            elif role == "template_args":
                found = omissions.omitted_arguments(template, text, value)
            for one in found:
                yield names[role], one

    def _omitted_of_tool(self, text: str, tool: dict[str, Any]) -> list[Omission]:
        """The records of a chunk mostly share their tools, which a template prints alike each time."""
        key = msgspec.json.encode(tool, enc_hook=str)
        if key not in self._of_tools:
            self._of_tools[key] = omissions.omitted_of_tool(self._chat.template([tool]), text, tool)
        return self._of_tools[key]


def with_reasoning(chunk: Chunk, responses: Sequence[Any]) -> Sequence[Any]:
    """Put the role `reasoning` into each response's last message."""
    if "reasoning" not in chunk.columns:
        return responses
    joined = []
    for response, reasoning in zip(responses, chunk.columns["reasoning"], strict=True):
        if reasoning:
            *earlier, last = as_messages(response, "assistant")
            joined.append([*earlier, {**last, "reasoning_content": reasoning}])
        else:
            joined.append(response)
    return joined


def _has_other_keys(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if list not in kinds:
        return False
    conversations = values if len(kinds) == 1 else [one for one in values if type(one) is list]
    return max(map(len, chain.from_iterable(conversations)), default=0) > 2
