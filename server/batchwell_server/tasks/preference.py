"""`preference`: a chosen and a rejected answer to one prompt, as TRL's DPO trainer tokenizes them."""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.chat.chat import Chat, Rendered, Turns
from batchwell_server.chat.checks import is_printed
from batchwell_server.chat.messages import Arguments, Rejected, Tools
from batchwell_server.chat.spans import Span
from batchwell_server.core.arrays import Bools, Ints, restart_positions, starts_of
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens, concatenate
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks import overlong
from batchwell_server.tasks.bare_texts import enclose
from batchwell_server.tasks.conversations import CONTEXT_ROLES, TEMPLATE_ROLES, Account, contexts_of
from batchwell_server.tasks.task import Options, Task
from batchwell_server.tensors.frame import Frame
from batchwell_server.tokenizer.tokenizer import Tokenizer


class PreferenceOptions(Options, frozen=True):
    # None: messages go through the tokenizer's template, and strings are joined as they are. Otherwise, and
    # for the other options, as in `sft`.
    chat_template: str | bool | None = None
    system: str = ""
    template_args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)


class Preference(Task[PreferenceOptions]):
    """An example has two parts. In both, the completion starts where either departs from the bare prompt."""

    shapes = (
        Shape(("prompt", "chosen", "rejected"), CONTEXT_ROLES, TEMPLATE_ROLES),
        Shape(("chosen", "rejected"), CONTEXT_ROLES, TEMPLATE_ROLES),
    )
    overlong_choices = ("truncate", "truncate_left", "drop")
    why_not_packed = "trainers find a pair's two answers by their rows"

    def configure(self) -> None:
        options = self.options
        template = options.chat_template
        self.wraps_strings = bool(template or options.system or options.template_args)
        if template is None:
            template = self.wraps_strings or "default" in self.vocabulary.chat_templates
        self.chat = None
        if template is not False or self.wraps_strings:
            # "all" asks for no spans of replies, so that any template will do.
            self.chat = Chat(
                self.vocabulary,
                chat_template=template,
                template_args=options.template_args,
                system=options.system,
                train_on="all",
            )

    def check(self, tokenizer: Tokenizer) -> None:
        if self.chat:
            self.chat.check(spans=False)

    def token_settings(self) -> Any:
        return self.options, self.fingerprint()

    def fingerprint(self) -> dict[str, str]:
        return self.chat.fingerprint if self.chat else {}

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        columns = [chunk.columns.get(role, [None] * len(chunk)) for role in ("prompt", "chosen", "rejected")]
        kept, plain = [], []
        texts: list[str] = []
        # By record, its two chats as one. By index in `texts`, the spans of those with a weight of 0.
        chats: dict[int, Rendered] = {}
        weighted: dict[int, list[Span]] = {}
        records = zip(*columns, *contexts_of(chunk), strict=True)
        for index, (prompt, chosen, rejected, system, tools, arguments) in enumerate(records):
            strings = list not in (type(prompt), type(chosen), type(rejected))
            try:
                if joined := strings and not self.wraps_strings:
                    texts += self._join(prompt, chosen, rejected, bool(system or tools))
                    if not (chosen.strip() and rejected.strip()):
                        chunk.count(index, "noted.empty_reply")
                else:
                    three = self._render(prompt, chosen, rejected, system, tools, arguments)
                    for one in three:
                        if one is not three[0] and one.spans != [(0, len(one.text))]:
                            weighted[len(texts)] = one.spans
                        texts.append(one.text)
                    text = f"{three[1].text}\0{three[2].text}"
                    chats[index] = Rendered(text, [], [], [note for one in three for note in one.notes])
                    if isinstance(prompt, str) and not is_printed(prompt, text):
                        chunk.leave_unused(index, chunk.names["prompt"], "content")
            except Rejected as fault:
                chunk.reject(index, fault.reason, fault.cause)
            else:
                kept.append(index)
                plain.append(joined)
        self._account_for_strings(chunk, list(compress(kept, plain)))
        if self.chat:
            Account(chunk, self.chat).add(chats, tokenizer)

        tokens = self._add_special_tokens(tokenizer.encode(texts), np.repeat(np.array(plain, bool), 3))
        if weighted:
            tokens = _apply_weights(tokens, texts, weighted, tokenizer)
        prompts, *answers = (tokens.take(np.arange(first, len(tokens), 3)) for first in range(3))
        shared = np.minimum(*(_shared_start(prompts, answer) for answer in answers))
        return Examples(tuple(_train_after(answer, shared) for answer in answers), chunk.records[kept])

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        fitted = super().fit(examples, counts)
        if fitted is examples or self.overlong == "drop":
            return fitted
        if self.overlong == "truncate":
            overlong.count_lost_stops(examples, fitted, counts)
        # A pair with no label left is dropped.
        alike = np.flatnonzero(_are_alike(fitted) & (self.count_labels(fitted) > 0))
        counts.add("noted.pair_identical", fitted, alike[~_are_alike(examples.take(alike))])
        return fitted

    def count_labels(self, examples: Examples, leading: Bools | bool = True) -> Ints:
        chosen, rejected = (part.count_labels(skip=1) for part in examples.parts)
        return chosen + rejected

    def slot_lengths(self, examples: Examples) -> list[Ints]:
        return [np.maximum(*(part.lengths for part in examples.parts))] * 2

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        batches = np.repeat(np.arange(len(frame.batch_rows)), frame.batch_rows)
        order = np.argsort(np.tile(batches, 2), kind="stable")
        rows = concatenate(frame.examples.parts).take(order)
        if frame.padding.left:
            # A row's first token would be predicted from a pad.
            rows = rows.with_columns(trained=rows.flat("trained") & (restart_positions(rows.lengths) > 0))
        examples = Examples((rows,), np.tile(frame.examples.records, 2)[order])
        frame = replace(frame, examples=examples, batch_rows=2 * frame.batch_rows)
        tensors = super().tensors(frame)
        del tensors["labels"]
        return tensors | {"completion_mask": frame.grid().trained_mask()}

    def _join(self, prompt: str | None, chosen: str, rejected: str, has_context: bool) -> list[str]:
        """The prompt alone and with each answer, which ends in eos."""
        if has_context and self.options.chat_template is None:
            raise Rejected(
                "needs_template",
                "it has a system message or tools, for which plain strings have no place (the option "
                "chat_template=True makes a chat of it, and False leaves them out)",
            )
        if prompt is None:
            shared = _shared_length(chosen, rejected)
            shared -= chosen[:shared].endswith(" ")
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        eos = self.vocabulary.special_tokens.get("eos_token", "")
        return [prompt, prompt + chosen.removesuffix(eos) + eos, prompt + rejected.removesuffix(eos) + eos]

    def _account_for_strings(self, chunk: Chunk, indices: list[int]) -> None:
        for role in (role for role in (*CONTEXT_ROLES, *TEMPLATE_ROLES) if role in chunk.columns):
            for index in (index for index in indices if chunk.columns[role][index]):
                chunk.leave_unused(index, chunk.names[role], "content")
        if not (self.vocabulary.special_tokens.get("eos_token") or self.vocabulary.suffix):
            for index in indices:
                chunk.count(index, "noted.no_stop_token")

    def _render(
        self,
        prompt: Turns | None,
        chosen: Turns,
        rejected: Turns,
        system: str | None,
        tools: Tools,
        arguments: Arguments,
    ) -> list[Rendered]:
        """The prompt with the generation prompt, and with each answer."""
        if not self.chat:
            raise Rejected("needs_template", "it holds messages, which need the option chat_template")
        if [] in (chosen, rejected):
            raise Rejected("no_messages", "one of its answers is an empty list")
        notes = []
        is_reply = isinstance(rejected, str) or rejected[0]["role"] == "assistant"
        if is_reply and _is_conversation(chosen) and not isinstance(prompt, list):
            # As ms-swift has it: the rejected answer stands in for the conversation's last reply.
            assert isinstance(chosen, list)
            prompt, chosen, notes = chosen[:-1], chosen[-1:], ["corrected.pairs"]
        elif isinstance(chosen, list) and isinstance(rejected, list):
            # Many datasets repeat the prompt's words beside two whole conversations.
            repeated = isinstance(prompt, str) and chosen[0]["role"] != "assistant"
            if prompt is None or repeated:
                shared = _shared_length(chosen, rejected)
                prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if prompt is None or prompt == []:
            raise Rejected(
                "no_messages",
                'it has no prompt (columns={"prompt": ...} names one), and its answers start differently',
            )
        answers = [
            self.chat.render(prompt, answer, system, tools, arguments) for answer in (chosen, rejected)
        ]
        asked = self.chat.render_prompt(prompt, system, tools, arguments)
        return [Rendered(asked.text, [], [], asked.notes + notes), *answers]

    def _add_special_tokens(self, tokens: Tokens, plain: Bools) -> Tokens:
        """Plain strings get the tokenizer's own. A template writes them by itself."""
        enclosed = enclose(self.vocabulary.prefix, tokens, self.vocabulary.suffix)
        skip = len(self.vocabulary.prefix) * ~plain
        return enclosed.narrow(skip, np.where(plain, enclosed.lengths, tokens.lengths))


def _is_conversation(turns: Turns) -> bool:
    """Whether it asks something before its last reply."""
    return isinstance(turns, list) and turns[0]["role"] != "assistant" and turns[-1]["role"] == "assistant"


def _shared_length(chosen: Turns, rejected: Turns) -> int:
    """How many characters or messages both start with, leaving each at least one."""
    limit = max(min(len(chosen), len(rejected)) - 1, 0)
    return next((index for index in range(limit) if chosen[index] != rejected[index]), limit)


def _shared_start(ones: Tokens, others: Tokens) -> Ints:
    """How many ids each sequence and its counterpart start with alike."""
    lengths = np.minimum(ones.lengths, others.lengths)
    unlike = ones.narrow(0, lengths).flat("ids") != others.narrow(0, lengths).flat("ids")
    places, starts = np.flatnonzero(np.append(unlike, True)), starts_of(lengths)
    shared: Ints = np.minimum(places[np.searchsorted(places, starts)] - starts, lengths)
    return shared


def _are_alike(pairs: Examples) -> Bools:
    chosen, rejected = pairs.parts
    alike: Bools = chosen.lengths == rejected.lengths
    alike[alike] = _shared_start(chosen.take(alike), rejected.take(alike)) == chosen.lengths[alike]
    return alike


def _apply_weights(
    tokens: Tokens, texts: list[str], weighted: dict[int, list[Span]], tokenizer: Tokenizer
) -> Tokens:
    """With a `trained` column. `weighted` has the spans of the texts that are not trained whole."""
    marked = tokenizer.encode_spans([texts[index] for index in weighted], list(weighted.values()))
    trained = np.ones(tokens.lengths.sum(), bool)
    trained[np.repeat(np.isin(np.arange(len(tokens)), list(weighted)), tokens.lengths)] = marked.flat(
        "trained"
    )
    return tokens.with_columns(trained=trained)


def _train_after(tokens: Tokens, skip: Ints) -> Tokens:
    trained = restart_positions(tokens.lengths) >= np.repeat(skip, tokens.lengths)
    if "trained" in tokens.columns:
        trained &= tokens.flat("trained")
    return tokens.with_columns(trained=trained)
