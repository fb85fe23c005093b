"""Run the `transformers` tokenizer itself, if only its own Python code can run it. It gives no offsets."""

from collections.abc import Callable, Sequence

import numpy as np

from batchwell.errors import SpecError
from batchwell_server.core.arrays import Bools
from batchwell_server.core.tokens import Tokens
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.engine import Spans, any_of, from_lists, inside
from batchwell_server.tokenizer.reference import open_reference
from batchwell_server.tokenizer.spelling import spell


class PythonEngine:
    def __init__(self, bundle: TokenizerBundle) -> None:
        self._reference = open_reference(bundle.locator)
        if self._reference.files_digest != bundle.content:
            raise SpecError(
                f'The tokenizer "{bundle.vocabulary.name}" has changed since the server loaded it. '
                "Put it back as it was, or restart the server."
            )
        self._added = any_of(bundle.vocabulary.added_ids)
        self._widths = np.fromiter(map(len, spell(bundle.vocabulary)), np.int64)

    def encode(self, texts: Sequence[str]) -> Tokens:
        return from_lists(list(map(self._reference.encode, texts)))

    def encode_spans(self, texts: Sequence[str], spans: Sequence[Spans]) -> Tokens:
        ids = list(map(self._reference.encode, texts))
        trained = [
            self._mark(text_ids, text_spans, text, self._reference.encode)
            for text, text_ids, text_spans in zip(texts, ids, spans, strict=True)
        ]
        return from_lists(ids).with_columns(trained=np.concatenate([np.zeros(0, bool), *trained]))

    def encode_quoting(self, text: str, spans: Spans, literal: Spans) -> Tokens:
        """Encode the text between added tokens piece by piece, as these tokenizers do anyway."""
        tokenizer = self._reference.tokenizer
        added = {str(token): token for token in tokenizer.added_tokens_decoder.values()}

        def plain(piece: str, strip_start: bool, strip_end: bool) -> list[int]:
            piece = piece.lstrip() if strip_start else piece
            piece = piece.rstrip() if strip_end else piece
            return self._reference.encode(piece, split_special_tokens=True) if piece else []

        def encode(head: str) -> list[int]:
            ids, start, strips = [], 0, False
            for match in self._added.finditer(head):
                token = added[match[0]]
                if not (token.special and inside(*match.span(), literal)):
                    ids += plain(head[start : match.start()], strips, token.lstrip)
                    ids.append(tokenizer.convert_tokens_to_ids(match[0]))
                    start, strips = match.end(), token.rstrip
            return ids + plain(head[start:], strips, False)

        ids = encode(text)
        return from_lists([ids]).with_columns(trained=self._mark(ids, spans, text, encode))

    def _mark(self, ids: list[int], spans: Spans, text: str, encode: Callable[[str], list[int]]) -> Bools:
        """Find each edge of a span by encoding the text before it."""

        def around(edge: int) -> tuple[int, int]:
            """Return how many tokens end at or before this position, and how many start before it."""
            head = ids if edge >= len(text) else encode(text[:edge])
            shared = min(len(head), len(ids))
            shared = next((index for index in range(shared) if head[index] != ids[index]), shared)
            # The rest of `head` was tokenized differently in the whole text, so compare lengths in bytes.
            rest = self._widths[head[shared:]].sum()
            stops = np.cumsum(self._widths[ids[shared:]])
            ended = int(np.searchsorted(stops, rest, "right"))
            straddles = rest > (stops[ended - 1] if ended else 0)
            return shared + ended, shared + ended + straddles

        trained = np.zeros(len(ids), bool)
        for start, stop in spans:
            if start < stop:
                trained[around(start)[0] : around(stop)[1]] = True
        return trained
