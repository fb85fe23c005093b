"""Choose a conversation's template, from the task's options and the tokenizer's templates."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from batchwell.errors import SpecError
from batchwell_server.chat.messages import Arguments, Rejected, Tools
from batchwell_server.chat.template import OWN_VARIABLES, ChatTemplate
from batchwell_server.tokenizer.vocabulary import Vocabulary

_MAX_SETTINGS = 64


class TemplateChoice:
    """Cheap to create. A template is compiled, or reported as missing, only when it is first used."""

    def __init__(
        self, vocabulary: Vocabulary, chat_template: str | bool, arguments: Mapping[str, Any]
    ) -> None:
        if taken := arguments.keys() & OWN_VARIABLES:
            raise SpecError(f'template_args has "{min(taken)}", which the task sets itself. Leave it out.')
        self._jinja = _choose_jinja(vocabulary, chat_template)
        self._vocabulary = vocabulary
        self._variables = {**vocabulary.special_tokens, **arguments}
        self._arguments = list(arguments)
        self._compiled: dict[tuple[str, bytes], ChatTemplate] = {}

    def fingerprint(self) -> dict[str, str]:
        """The text of each template that may be used. Empty if no template is used."""
        return {f"{name} chat template": jinja for name, jinja in self._jinja.items()}

    def unread_arguments(self) -> list[str]:
        """The keys of `template_args` that no template of this choice reads."""
        unread = self._arguments
        for name in self._jinja:
            # A broken template raises its error later, when a record needs it.
            with suppress(SpecError):
                unread = [key for key in unread if not self._template(name, {}).reads(key)]
        return unread

    def template(self, tools: Tools = None, arguments: Arguments = None) -> ChatTemplate:
        return self.choose(tools, arguments)[0]

    def choose(self, tools: Tools, arguments: Arguments) -> tuple[ChatTemplate, Arguments]:
        """Return the template for a record, and the record's arguments that still have to be passed to it.

        A switch is an argument such as `enable_thinking`. It may move the edges of a reply, so each
        combination of switches gets its own `ChatTemplate`, which is probed separately.
        """
        with_tools = tools or self._variables.get("tools") or (arguments and arguments.get("tools"))
        name = "tool_use" if with_tools and "tool_use" in self._jinja else "default"
        template = self._template(name, {})
        if not arguments:
            return template, None
        read = {key: value for key, value in sorted(arguments.items()) if template.reads(key)}
        switches = {
            key: value
            for key, value in read.items()
            if value in (0, 1) or (isinstance(value, str) and value in template.words)
        }
        try:
            template = self._template(name, switches)
        except SpecError as error:
            raise Rejected(
                "template_error", f"the chat template fails with its arguments {switches}"
            ) from error
        return template, {key: value for key, value in read.items() if key not in switches}

    def _template(self, name: str, switches: dict[str, Any]) -> ChatTemplate:
        key = name, msgspec.json.encode(switches) if switches else b""
        if key not in self._compiled:
            if not self._jinja:
                raise SpecError(
                    f"{self._vocabulary.name} has no chat template. Use the tokenizer of a chat model, pass "
                    "one's Jinja text as the task's option chat_template, or join prompt and response as "
                    "they are with chat_template=False."
                )
            if len(self._compiled) >= _MAX_SETTINGS:
                self._compiled.clear()
            variables = msgspec.json.encode(self._variables | switches)
            self._compiled[key] = _compile(self._jinja[name], variables, tuple(self._vocabulary.added_ids))
        return self._compiled[key]


def _choose_jinja(vocabulary: Vocabulary, chat_template: str | bool) -> dict[str, str]:
    """The templates' texts by name: "default", and perhaps "tool_use"."""
    own = vocabulary.chat_templates
    if chat_template is False:
        return {}
    if chat_template is not True:
        if "{" in chat_template or chat_template in own:
            return {"default": own.get(chat_template, chat_template)}
        names = f", or the name of one of the tokenizer's: {', '.join(own)}" if len(own) > 1 else ""
        raise SpecError(
            f'chat_template is "{chat_template[:100]}". '
            f"Pass the Jinja text itself, or the path of a .jinja file{names}."
        )
    if own and "default" not in own:
        raise SpecError(
            f"{vocabulary.name} has no default template. Pass as chat_template: {', '.join(own)}."
        )
    return {name: own[name] for name in ("default", "tool_use") if name in own}


@lru_cache(maxsize=16)
def _compile(jinja: str, variables: bytes, added_tokens: tuple[str, ...]) -> ChatTemplate:
    """Cached, so that a template's probe results and plans outlive the task that first used it."""
    return ChatTemplate(jinja, msgspec.json.decode(variables), added_tokens)
