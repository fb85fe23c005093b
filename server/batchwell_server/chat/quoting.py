"""Find quotes: special tokens that a record spells out in its own text."""

from typing import Any

import msgspec

from batchwell_server.chat.messages import Message, Rejected
from batchwell_server.chat.spans import Span
from batchwell_server.core.images import TextWithImages
from batchwell_server.tokenizer.engine import any_of
from batchwell_server.tokenizer.vocabulary import Vocabulary


def _encode(value: Any) -> str:
    return msgspec.json.encode(value).decode()


class Quotes:
    def __init__(self, vocabulary: Vocabulary) -> None:
        added = vocabulary.added_ids.items()
        special = [token for token, number in added if number in vocabulary.special_ids and token.strip()]
        self._special = any_of(special)
        self._in_json = any_of(_encode(token)[1:-1] for token in special)

    def occur_in(self, messages: list[Message], others: Any) -> bool:
        """Whether the record quotes a special token. `others` holds its other inputs to the template."""
        for message in messages:
            if (
                self._occur_in_value(message)
                if len(message) > 2
                else self._special.search(message["content"])
            ):
                return True
        return others is not None and self._occur_in_value(others)

    def find(self, text: str) -> list[Span]:
        return [token.span() for token in self._special.finditer(text)]

    def locate(self, text: str, blotted: str) -> list[Span]:
        """Return where the record's quotes are in the rendered `text`.

        `blotted` is the rendering of the record after `blot`. The special tokens that it lacks are the
        quotes.
        """
        found = self.find(text)
        if len(blotted) == len(text):
            return [(start, stop) for start, stop in found if blotted[start:stop] != text[start:stop]]
        if len(self.find(blotted)) == len(found):
            return []  # The template has removed or escaped them itself.
        raise Rejected(
            "quoted_special",
            "the chat template acts on a special token that it quotes, so escape_special_tokens can't keep "
            "that as text",
        )

    def _occur_in_value(self, value: Any) -> bool:
        """Whether a string, or any string in these nested lists and dicts, contains a special token."""
        try:
            # A single search of the value's JSON rules out nearly every value.
            is_possible = self._in_json.search(_encode(value)) is not None
        except (TypeError, ValueError, OverflowError):
            is_possible = True
        return is_possible and self._occur_inside(value)

    def _occur_inside(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._special.search(value) is not None
        if isinstance(value, dict):
            return self._occur_inside([*value, *value.values()])
        return isinstance(value, list) and any(map(self._occur_inside, value))

    def blot(self, value: Any) -> Any:
        if isinstance(value, TextWithImages):
            return TextWithImages.of(self.blot(list(value.parts)))
        if isinstance(value, str):
            return self._special.sub(lambda token: "_" * len(token[0]), value)
        if isinstance(value, dict):
            return {self.blot(key): self.blot(item) for key, item in value.items()}
        return [self.blot(item) for item in value] if isinstance(value, list) else value
