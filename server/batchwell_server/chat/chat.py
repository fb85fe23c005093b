"""Render records as text with spans, and tokenize that text. All tasks on conversations share this."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from batchwell.errors import SpecError
from batchwell_server.chat.bulk import render_in_bulk
from batchwell_server.chat.checks import check_printed
from batchwell_server.chat.choice import TemplateChoice
from batchwell_server.chat.images import expand_markers
from batchwell_server.chat.inference import AnsweredPrompt, after_prompt
from batchwell_server.chat.loss import find_loss, find_other_turns, template_notes
from batchwell_server.chat.messages import Arguments, Message, Rejected, Tools
from batchwell_server.chat.quoting import Quotes
from batchwell_server.chat.spans import Rendered as Rendered
from batchwell_server.chat.spans import without
from batchwell_server.chat.template import ChatTemplate
from batchwell_server.core.images import images_in
from batchwell_server.core.spec import check_choice
from batchwell_server.core.tokens import Tokens, constant, join
from batchwell_server.processors import family_of
from batchwell_server.sources.weights import factor_of
from batchwell_server.tokenizer.tokenizer import Tokenizer
from batchwell_server.tokenizer.vocabulary import Vocabulary

# A column's value: the text of one turn, or a list of messages.
Turns = str | list[Message]

# A prompt, a response, a system message, tools and arguments.
Conversation = tuple[Turns, Turns, str | None, Tools, Arguments]


class Chat:
    """The options are those of the task `sft`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        chat_template: str | bool = True,
        template_args: Mapping[str, Any] | None = None,
        system: str = "",
        train_on: str = "assistant",
        escape_special_tokens: bool = False,
    ) -> None:
        check_choice("train_on", train_on, ("assistant", "last", "each", "all"))
        self._choice = TemplateChoice(vocabulary, chat_template, template_args or {})
        if chat_template is False and (system or template_args):
            raise SpecError(
                "system and template_args need a template. Leave them, or chat_template=False, out."
            )
        if chat_template is False and vocabulary.special_id("eos") is None:
            raise SpecError(f"{vocabulary.name} has no eos token to end a response. Pass a chat_template.")
        # Whether prompt and response are concatenated without a template.
        self.joins = chat_template is False
        self.fingerprint = self._choice.fingerprint()
        self.trains_all = train_on == "all"
        self.template = self._choice.template
        self.unread_arguments = self._choice.unread_arguments
        self._vocabulary = vocabulary
        self._system = system
        self._train_on = train_on
        self._escapes = escape_special_tokens
        self._quotes = Quotes(vocabulary)
        self._family = family_of(vocabulary.processor) if vocabulary.processor else None

    def check(self, *, spans: bool = True) -> None:
        """Refuse a template that fails or, if `spans` are needed, one whose spans can't be trusted."""
        if not self.joins:
            template = self._choice.template()
            if spans and self._train_on != "all":
                _ = template.edges

    def render(
        self,
        prompt: Turns,
        response: Turns,
        system: str | None = None,
        tools: Tools = None,
        arguments: Arguments = None,
    ) -> Rendered:
        """Return the conversation's text and its trained spans.

        Unless train_on="all", spans are in the response only. So pass a whole conversation as the response to
        the prompt `[]`. Raises `Rejected` if the spans can't be trusted.
        """
        if self.joins:
            return self._join(prompt, response)
        messages, first = self._messages(prompt, response, system)
        template, arguments = self._choice.choose(tools, arguments)
        trace = template.trace(messages, tools, False, arguments)

        def render(others: list[Message]) -> str:
            return template.trace(others, tools, False, arguments).text

        spans, notes = find_loss(template, trace, messages, render, self._train_on, first)
        rendered = Rendered(trace.text, spans, [], notes)
        rendered = self._with_quotes(rendered, template, messages, tools, arguments, False)
        return expand_markers(rendered, messages, self._family)

    def render_most(self, records: Iterable[Conversation]) -> dict[int, Rendered]:
        """Render records in bulk where possible, which is faster than calling `render` for each.

        Returns the same results as `render`, by the record's index. The other records are left out.
        """
        if self.joins:
            return {}
        plain: list[tuple[int, list[Message], int]] = []
        by_template = defaultdict[ChatTemplate, list[tuple[int, list[Message], int]]](list)
        for index, (prompt, response, system, tools, arguments) in enumerate(records):
            messages, first = self._messages(prompt, response, system)
            if tools or self._quotes.occur_in(messages, None) or (self._family and images_in(messages)):
                continue
            if not arguments:
                plain.append((index, messages, first))
                continue
            with suppress(Rejected):
                template, others = self._choice.choose(None, arguments)
                if not others:
                    by_template[template].append((index, messages, first))
        if plain:
            by_template[self._choice.template()] += plain
        return {
            index: Rendered(text, spans)
            for template, conversations in by_template.items()
            for index, text, spans in render_in_bulk(template, self._train_on, conversations)
        }

    def render_prompt(
        self, prompt: Turns, system: str | None = None, tools: Tools = None, arguments: Arguments = None
    ) -> Rendered:
        """The text up to where the model starts to write. It has no spans."""
        if self.joins:
            joined = self._join(prompt, "")
            return Rendered(
                joined.text, [], joined.literal, [one for one in joined.notes if one != "empty_reply"]
            )
        messages, _ = self._messages(prompt, [], system)
        template, arguments = self._choice.choose(tools, arguments)
        text = template.trace(messages, tools, True, arguments).text
        check_printed(text, messages)
        rendered = Rendered(text, [], [], template_notes(template, messages))
        rendered = self._with_quotes(rendered, template, messages, tools, arguments, True)
        return expand_markers(rendered, messages, self._family)

    def render_each(
        self,
        prompt: Turns,
        response: Turns,
        system: str | None = None,
        tools: Tools = None,
        arguments: Arguments = None,
        *,
        max_replies: int,
    ) -> list[AnsweredPrompt]:
        """Return the prompt of each trained reply, both alone and followed by the reply.

        If no reply is trained, the result is a single item with no spans. A reply that opens a conversation
        answers nothing, so it is only context.
        """
        if self.joins:
            return [AnsweredPrompt(self.render_prompt(prompt), self.render(prompt, response))]
        messages, first = self._messages(prompt, response, system)
        replies = [
            index
            for index in range(max(first, 1), len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
        ]
        if not replies:
            whole = self.render(prompt, response, system, tools, arguments)
            return [AnsweredPrompt(Rendered("", []), Rendered(whole.text, [], whole.literal, whole.notes))]

        def render_reply(index: int) -> AnsweredPrompt:
            history = messages[:index]
            asked = self.render_prompt(history, None, tools, arguments)
            whole = after_prompt(
                asked, messages[index], lambda reply: self.render(history, [reply], None, tools, arguments)
            )
            return AnsweredPrompt(asked, whole, factor_of(messages[index]))

        pairs = list(map(render_reply, replies[:max_replies]))
        if len(replies) > max_replies:
            pairs[-1].whole.notes.append("replies_left_out")
        return pairs

    def render_completion(
        self,
        prompt: Turns,
        completion: Turns,
        system: str | None = None,
        tools: Tools = None,
        arguments: Arguments = None,
    ) -> Rendered:
        """Like `render` with train_on="all", but of the completion only the assistant's turns are trained."""
        whole = self.render(prompt, completion, system, tools, arguments)
        if isinstance(completion, str) or all(one["role"] == "assistant" for one in completion):
            return whole
        messages, first = self._messages(prompt, completion, system)
        template, own = self._choice.choose(tools, arguments)
        try:
            trace = template.trace(messages, tools, False, own)
            others = Rendered(trace.text, find_other_turns(template, trace, messages, first))
            spans = without(whole.spans, expand_markers(others, messages, self._family).spans)
        except (SpecError, Rejected):
            # If the template's turns can't be traced, weight 0 still excludes the other messages' content.
            silent = [one if one["role"] == "assistant" else one | {"weight": 0} for one in completion]
            spans = self.render(prompt, silent, system, tools, arguments).spans
        return Rendered(whole.text, spans, whole.literal, [*whole.notes, "corrected.turns"])

    @property
    def has_corrected_spans(self) -> bool:
        return not (self.joins or self.trains_all) and self._choice.template().edges.is_corrected

    def stops_in_pieces(self, tokenizer: Tokenizer) -> bool:
        """Whether the template's stop string takes several tokens, so that no single id ends a reply."""
        if self.joins or not (ending := (template := self._choice.template()).ending):
            return False
        return not template.is_control_token_in(ending) and int(tokenizer.encode([ending]).lengths[0]) > 1

    def encode(self, rendered: Sequence[Rendered], tokenizer: Tokenizer, *, prompts: bool = False) -> Tokens:
        """Tokenize the rendered texts. The result has a `trained` column unless they are `prompts`."""
        texts, literal = [one.text for one in rendered], [one.literal for one in rendered]
        tokens = tokenizer.encode_spans(texts, [one.spans for one in rendered], literal)
        if self.joins:
            eos = [] if prompts else [self._vocabulary.ids[self._vocabulary.special_tokens["eos_token"]]]
            prefix = constant(self._vocabulary.prefix, len(texts), trained=self._train_on == "all")
            tokens = join(prefix, tokens, constant(eos, len(texts), trained=True))
        return Tokens({"ids": tokens.columns["ids"]}, tokens.starts, tokens.lengths) if prompts else tokens

    def _messages(self, prompt: Turns, response: Turns, system: str | None) -> tuple[list[Message], int]:
        """The whole conversation, and the index at which its response starts."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(response, str):
            response = [{"role": "assistant", "content": response}]
        messages = prompt + response
        if not messages:
            raise Rejected("no_messages", "it has no message to render")
        if (system := system or self._system) and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        return messages, len(messages) - len(response)

    def _with_quotes(
        self,
        rendered: Rendered,
        template: ChatTemplate,
        messages: list[Message],
        tools: Tools,
        arguments: Arguments,
        prompt: bool,
    ) -> Rendered:
        if not self._quotes.occur_in(messages, [tools, arguments] if arguments else tools):
            return rendered
        literal = []
        if self._escapes:
            blot = self._quotes.blot
            blotted = template.trace(blot(messages), blot(tools), prompt, blot(arguments))
            literal = self._quotes.locate(rendered.text, blotted.text)
        return Rendered(rendered.text, rendered.spans, literal, [*rendered.notes, "quoted_special"])

    def _join(self, prompt: Turns, response: Turns) -> Rendered:
        if not (isinstance(prompt, str) and isinstance(response, str)):
            raise Rejected("needs_template", "it holds messages, which chat_template=False can't join")
        # `encode` adds the eos, so remove one that the data already ends with.
        text = prompt + response.removesuffix(self._vocabulary.special_tokens["eos_token"])
        start = 0 if self._train_on == "all" else len(prompt)
        quotes = self._quotes.find(text)
        spans = [(start, len(text))] if start < len(text) else []
        notes = ["quoted_special"] * bool(quotes) + ["empty_reply"] * (not response.strip())
        return Rendered(text, spans, quotes if self._escapes else [], notes)
