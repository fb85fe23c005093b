"""What the chat tasks share: a record's context, and counting the fields that its rendered text lacks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import msgspec

from batchwell_server.chat import omissions
from batchwell_server.chat.chat import Chat, Rendered
from batchwell_server.chat.checks import is_printed
from batchwell_server.chat.omissions import Omission
from batchwell_server.chat.searching import searchable
from batchwell_server.chat.template import ChatTemplate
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


class RecordNotes:
    """Counts the notes of a chunk's records, and the fields that are missing from their rendered text."""

    def __init__(self, chunk: Chunk, chat: Chat, *, weighs: bool = False) -> None:
        """`weighs` is whether the task applies weights other than 0 and 1."""
        self._chunk, self._chat, self._weighs = chunk, chat, weighs
        # The indices of the records, by (column, omission) and by note.
        self._omitted: dict[tuple[str, Omission], set[int]] = defaultdict(set)
        self._noted: dict[str, set[int]] = defaultdict(set)
        self._of_tools: dict[bytes, list[Omission]] = {}

    def add(self, rendered: dict[int, Rendered], tokenizer: Tokenizer) -> None:
        """Count the findings of these records.

        `rendered` maps a record's index to its text. If a record has several texts, pass them joined.
        """
        if rendered and self._chat.has_corrected_spans:
            self._chunk.counts["corrected.spans"] += 1
        if rendered and self._chat.stops_in_pieces(tokenizer):
            self._noted["stop_in_pieces"].update(rendered)
        self._find(rendered)
        self._count()

    def add_prompts(self, rendered: dict[int, Rendered], references: dict[int, str]) -> None:
        """Like `add`, for prompts to generate from.

        Text in a reference counts as used. Prompts have no loss, so unused weights and reasoning get no
        warning.
        """
        self._find(
            {at: Rendered(f"{one.text}\0{references[at]}", [], [], one.notes) for at, one in rendered.items()}
        )
        for column, omission in list(self._omitted):
            if omission.kind == "weight" or omission.note == "reasoning_unprinted":
                indices = self._omitted.pop((column, omission))
                self._omitted[column, Omission(omission.path, "")] |= indices
        self._count()

    def _find(self, rendered: dict[int, Rendered]) -> None:
        for index in compress(rendered, map(attrgetter("notes"), rendered.values())):
            for note in rendered[index].notes:
                self._noted[note].add(index)
        if self._chat.joins or not rendered:
            return
        for name in self._chat.unread_arguments():
            self._omitted["template_args", Omission(f".{name}", "argument")].update(rendered)
        columns = self._chunk.columns
        # Most messages have only a role and content, and rendering has already checked those.
        roles = [role for role in _TURN_ROLES if role in columns and has_other_keys(columns[role])]
        roles += [role for role in (*CONTEXT_ROLES, *TEMPLATE_ROLES, "reasoning") if role in columns]
        if not roles:
            return
        _, tools, arguments = contexts_of(self._chunk)
        usual = cache(self._chat.template)
        templates = {
            index: self._chat.template(tools[index], arguments[index])
            if tools[index] or arguments[index]
            else usual()
            for index in rendered
        }
        for role in roles:
            (self._find_in_turns if role in _TURN_ROLES else self._find_in_context)(role, rendered, templates)

    def _find_in_turns(
        self, role: str, rendered: dict[int, Rendered], templates: dict[int, ChatTemplate]
    ) -> None:
        values, name, trains_all = self._chunk.columns[role], self._chunk.names[role], self._chat.trains_all
        for index, template in templates.items():
            text, known = searchable(rendered[index].text), defaultdict[str, set[Omission]](set)
            for message in values[index] if type(values[index]) is list else ():
                if len(message) > 2:
                    column = message.column if type(message) is MovedMessage else name
                    for one in omissions.omitted_of_message(
                        template, text, message, trains_all, self._weighs, known[column]
                    ):
                        known[column].add(one)
                        self._omitted[column, one].add(index)

    def _find_in_context(
        self, role: str, rendered: dict[int, Rendered], templates: dict[int, ChatTemplate]
    ) -> None:
        values, name = self._chunk.columns[role], self._chunk.names[role]
        for index, template in templates.items():
            if not (value := values[index]):
                continue
            text = rendered[index].text
            found: Iterable[Omission]
            if role == "system":  # The conversation may have a system message of its own.
                found = () if is_printed(value, text) else [Omission("", "content")]
            elif role == "tools":
                found = chain.from_iterable(self._omitted_of_tool(template, text, tool) for tool in value)
            elif role == "reasoning":
                found = omissions.omitted_reasoning(template, text, value)
            elif role == "documents":
                found = omissions.omitted_of_documents(template, text, value)
            else:
                found = omissions.omitted_arguments(template, text, value)
            for one in found:
                self._omitted[name, one].add(index)

    def _count(self) -> None:
        findings, records = self._chunk.findings, self._chunk.records
        by_field: dict[str, set[int]] = defaultdict(set)
        for (column, (path, kind, note)), indices in self._omitted.items():
            by_field[column + path] |= indices
            findings.add_suspect(column + path, int(records[min(indices)]), kind)
            if note:
                self._noted[note] |= indices
        for field, indices in by_field.items():
            findings.add_unused(field, int(records[min(indices)]), len(indices))
        for note, indices in self._noted.items():
            if "." in note:
                findings.add(note, int(records[min(indices)]), len(indices))
            else:
                findings.add_note(f"noted.{note}", records[sorted(indices)].tolist())

    def _omitted_of_tool(self, template: ChatTemplate, text: str, tool: dict[str, Any]) -> list[Omission]:
        """Return what the template omits of a tool.

        The result is cached, since a chunk's records mostly share their tools, which always render the same
        way.
        """
        key = msgspec.json.encode(tool, enc_hook=str)
        if key not in self._of_tools:
            self._of_tools[key] = omissions.omitted_of_tool(template, text, tool)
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


def has_other_keys(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if list not in kinds:
        return False
    conversations = values if len(kinds) == 1 else [one for one in values if type(one) is list]
    # Each message has a role and a content.
    return sum(map(len, chain.from_iterable(conversations))) > 2 * sum(map(len, conversations))
