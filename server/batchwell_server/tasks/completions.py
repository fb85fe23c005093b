"""What `preference` and `kto` share: a prompt and its answers, as TRL's trainers tokenize them."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from batchwell_server.chat.chat import Chat, Rendered, Turns
from batchwell_server.chat.checks import is_printed
from batchwell_server.chat.messages import Arguments, Rejected, Tools
from batchwell_server.chat.spans import Span
from batchwell_server.core.arrays import Bools, Ints, restart_positions
from batchwell_server.core.tokens import Tokens
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks.conversations import CONTEXT_ROLES, TEMPLATE_ROLES, RecordNotes, contexts_of
from batchwell_server.tasks.special_tokens import enclose
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tokenizer.tokenizer import Tokenizer


class CompletionOptions(Options, frozen=True):
    # None: messages go through the tokenizer's template, and strings are joined as they are. Otherwise, and
    # for the other options, as in `sft`.
    chat_template: str | bool | None = None
    system: str = ""
    template_args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)


CompletionOptionsT = TypeVar("CompletionOptionsT", bound=CompletionOptions)


class Completions(Task[CompletionOptionsT]):
    def configure(self) -> None:
        options = self.options
        template = options.chat_template
        self.wraps_strings = bool(template or options.system or options.template_args or self.images)
        if template is None:
            template = self.wraps_strings or "default" in self.vocabulary.chat_templates
        self.chat = None
        if template is not False or self.wraps_strings:
            # "all" doesn't need the spans of the replies, so any template works.
            self.chat = Chat(
                self.vocabulary,
                chat_template=template,
                template_args=options.template_args,
                system=options.system,
                train_on="all",
            )

    def check(self) -> None:
        if self.chat:
            self.chat.check(spans=False)

    def token_settings(self) -> Any:
        return self.options, self.fingerprint()

    def fingerprint(self) -> dict[str, str]:
        return self.chat.fingerprint if self.chat else {}

    def encode_answers(
        self, chunk: Chunk, tokenizer: Tokenizer, roles: Sequence[str]
    ) -> tuple[list[int], Tokens, list[Tokens]]:
        """Return the usable records' indices, their prompts, and per role each prompt with that answer."""
        prompts = chunk.columns.get("prompt", [None] * len(chunk))
        answered = zip(*(chunk.columns[role] for role in roles), strict=True)
        kept, plain = [], []
        texts: list[str] = []
        # `chats` has each record's rendered answers, joined. `weighted` has the trained spans of the texts
        # that are only partly trained, by their index in `texts`.
        chats: dict[int, Rendered] = {}
        weighted: dict[int, list[Span]] = {}
        records = zip(prompts, answered, *contexts_of(chunk), strict=True)
        for index, (prompt, answers, system, tools, arguments) in enumerate(records):
            strings = list not in map(type, (prompt, *answers))
            try:
                if joined := strings and not self.wraps_strings:
                    texts += self._join(prompt, answers, bool(system or tools))
                    if not all(map(str.strip, answers)):
                        chunk.count(index, "noted.empty_reply")
                else:
                    asked, *wholes = self._render(prompt, answers, system, tools, arguments)
                    texts.append(asked.text)
                    for one in wholes:
                        if one.spans != [(0, len(one.text))]:
                            weighted[len(texts)] = one.spans
                        texts.append(one.text)
                    text = "\0".join(one.text for one in wholes)
                    chats[index] = Rendered(
                        text, [], [], [note for one in (asked, *wholes) for note in one.notes]
                    )
                    if isinstance(prompt, str) and not is_printed(prompt, text):
                        chunk.leave_unused(index, chunk.names["prompt"], "content")
            except Rejected as fault:
                chunk.reject(index, fault.reason, fault.cause)
            else:
                kept.append(index)
                plain.append(joined)
        self._count_unused_of_strings(chunk, list(compress(kept, plain)))
        if self.chat:
            RecordNotes(chunk, self.chat).add(chats, tokenizer)

        each = 1 + len(roles)
        tokens = self._add_special_tokens(tokenizer.encode(texts), np.repeat(np.array(plain, bool), each))
        if weighted:
            tokens = _apply_weights(tokens, texts, weighted, tokenizer)
        bare, *others = (tokens.take(np.arange(first, len(tokens), each)) for first in range(each))
        return kept, bare, others

    def _join(self, prompt: str | None, answers: Sequence[str], has_context: bool) -> list[str]:
        """Return the prompt alone, and then the prompt followed by each answer and an eos."""
        if has_context and self.options.chat_template is None:
            raise Rejected(
                "needs_template",
                "it has a system message or tools, for which plain strings have no place (the option "
                "chat_template=True makes a chat of it, and False leaves them out)",
            )
        if prompt is None:
            shared = _shared_length(*answers)
            shared -= answers[0][:shared].endswith(" ")
            prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
        eos = self.vocabulary.special_tokens.get("eos_token", "")
        return [prompt, *(prompt + answer.removesuffix(eos) + eos for answer in answers)]

    def _count_unused_of_strings(self, chunk: Chunk, indices: list[int]) -> None:
        for role in (role for role in (*CONTEXT_ROLES, *TEMPLATE_ROLES) if role in chunk.columns):
            for index in (index for index in indices if chunk.columns[role][index]):
                chunk.leave_unused(index, chunk.names[role], "content")
        if not (self.vocabulary.special_tokens.get("eos_token") or self.vocabulary.suffix):
            for index in indices:
                chunk.count(index, "noted.no_stop_token")

    def _render(
        self,
        prompt: Turns | None,
        answers: Sequence[Turns],
        system: str | None,
        tools: Tools,
        arguments: Arguments,
    ) -> list[Rendered]:
        """Render the prompt with the template's generation prompt, and then once with each answer."""
        if not self.chat:
            raise Rejected("needs_template", "it holds messages, which need the option chat_template")
        if [] in answers:
            raise Rejected("no_messages", "one of its answers is an empty list")
        notes: list[str] = []
        if len(answers) == 2:
            prompt, answers, notes = _split_off_prompt(prompt, *answers)
        if prompt is None or prompt == []:
            cause = 'it has no prompt (columns={"prompt": ...} names one)'
            raise Rejected("no_messages", cause + ", and its answers start differently" * (len(answers) == 2))
        wholes = [self.chat.render_completion(prompt, one, system, tools, arguments) for one in answers]
        asked = self.chat.render_prompt(prompt, system, tools, arguments)
        return [Rendered(asked.text, [], [], asked.notes + notes), *wholes]

    def _add_special_tokens(self, tokens: Tokens, plain: Bools) -> Tokens:
        """Add the tokenizer's special tokens to plain strings. A chat template writes them itself."""
        enclosed = enclose(self.vocabulary.prefix, tokens, self.vocabulary.suffix)
        skip = len(self.vocabulary.prefix) * ~plain
        return enclosed.narrow(skip, np.where(plain, enclosed.lengths, tokens.lengths))


def _split_off_prompt(
    prompt: Turns | None, chosen: Turns, rejected: Turns
) -> tuple[Turns | None, list[Turns], list[str]]:
    """Return the prompt, the two answers without the prompt, and the notes to count for the record."""
    is_reply = isinstance(rejected, str) or rejected[0]["role"] == "assistant"
    if is_reply and _is_conversation(chosen) and not isinstance(prompt, list):
        # In ms-swift's format, the rejected answer replaces the conversation's last reply.
        return chosen[:-1], [chosen[-1:], rejected], ["corrected.pairs"]
    if isinstance(chosen, list) and isinstance(rejected, list):
        # Many datasets have two whole conversations, and repeat the prompt's text in its own column.
        repeated = isinstance(prompt, str) and chosen[0]["role"] != "assistant"
        if prompt is None or repeated:
            shared = _shared_length(chosen, rejected)
            return chosen[:shared], [chosen[shared:], rejected[shared:]], []
    return prompt, [chosen, rejected], []


def _is_conversation(turns: Turns) -> bool:
    """Whether the turns start with a prompt and end with a reply."""
    return isinstance(turns, list) and turns[0]["role"] != "assistant" and turns[-1]["role"] == "assistant"


def _shared_length(chosen: Turns, rejected: Turns) -> int:
    """Return how many leading characters or messages the two share. At least one of each is left over."""
    limit = max(min(len(chosen), len(rejected)) - 1, 0)
    return next((index for index in range(limit) if chosen[index] != rejected[index]), limit)


def _apply_weights(
    tokens: Tokens, texts: list[str], weighted: dict[int, list[Span]], tokenizer: Tokenizer
) -> Tokens:
    """Add a `trained` column. `weighted` has the trained spans of the texts that are only partly trained."""
    marked = tokenizer.encode_spans([texts[index] for index in weighted], list(weighted.values()))
    trained = np.ones(tokens.lengths.sum(), bool)
    trained[np.repeat(np.isin(np.arange(len(tokens)), list(weighted)), tokens.lengths)] = marked.flat(
        "trained"
    )
    return tokens.with_columns(trained=trained)


def train_after(tokens: Tokens, skip: Ints) -> Tokens:
    trained = restart_positions(tokens.lengths) >= np.repeat(skip, tokens.lengths)
    if "trained" in tokens.columns:
        trained &= tokens.flat("trained")
    return tokens.with_columns(trained=trained)
