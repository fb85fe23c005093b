"""Special tokens that a record spells out in its own text."""

from typing import Any

from batchwell_server.chat.messages import Message, Rejected
from batchwell_server.chat.spans import Span
from batchwell_server.tokenizer.engine import any_of
from batchwell_server.tokenizer.vocabulary import Vocabulary


class Quotes:
    def __init__(self, vocabulary: Vocabulary) -> None:
        added = vocabulary.added_ids.items()
        special = [token for token, number in added if number in vocabulary.special_ids and token.strip()]
        self._special = any_of(special)

    def occur_in(self, messages: list[Message], others: Any) -> bool:
        """`others` is whatever else the template gets of the record."""
        for message in messages:
            if self._special.search(message["content"]) or (
                len(message) > 2 and self._occur_in_value(message)
            ):
                return True
        return others is not None and self._occur_in_value(others)

    def find(self, text: str) -> list[Span]:
        return [token.span() for token in self._special.finditer(text)]

    def locate(self, text: str, blotted: str) -> list[Span]:
        """Where the quotes are in the rendered text: the tokens that go when the record's are blotted out."""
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
        """Whether a string, or any in these lists and dicts, quotes one."""
        if isinstance(value, str):
            return self._special.search(value) is not None
        if isinstance(value, dict):
            return self._occur_in_value([*value, *value.values()])
        return isinstance(value, list) and any(map(self._occur_in_value, value))

    def blot(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda token: "_" * len(token[0]), value)
        if isinstance(value, dict):
            return {self.blot(key): self.blot(item) for key, item in value.items()}
        return [self.blot(item) for item in value] if isinstance(value, list) else value
