"""`fastokens`, for the texts on which it can be trusted. `tokenizers` takes the others."""

import contextlib
import os
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from batchwell_server.core.arrays import Ints, starts_of, sum_each
from batchwell_server.core.tokens import Tokens, concatenate
from batchwell_server.tokenizer.engine import Spans, lay_end_to_end, overlapping, replace_sequences
from batchwell_server.tokenizer.spelling import spell
from batchwell_server.tokenizer.tokenizers_engine import TokenizersEngine
from batchwell_server.tokenizer.vocabulary import Vocabulary

# White space to the regular expressions of `fastokens` (PCRE2), but not to those of `tokenizers` (Oniguruma).
_DISPUTED = "\u180e"


class FastEngine:
    def __init__(self, definition: str, vocabulary: Vocabulary) -> None:
        # There is one worker a core already. A second thread spins, and fills a word cache of its own.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        os.environ.setdefault("RAYON_NUM_THREADS", "1")
        import fastokens

        self._definition, self._vocabulary = definition, vocabulary
        self._backend = fastokens.Tokenizer.from_json_str(definition)

    def encode(self, texts: Sequence[str]) -> Tokens:
        if not any(_DISPUTED in text for text in texts):
            # It refuses a byte that the vocabulary lacks, where the reference leaves that byte out.
            with contextlib.suppress(ValueError):
                ids, offsets = self._backend.encode_batch_flat(list(texts))
                return Tokens.of(np.diff(np.frombuffer(offsets, "<i8")), ids=np.frombuffer(ids, "<u4"))
        if len(texts) <= 1:
            return self._fallback.encode(texts)
        half = len(texts) // 2
        return concatenate([self.encode(texts[:half]), self.encode(texts[half:])])

    def encode_spans(self, texts: Sequence[str], spans: Sequence[Spans]) -> Tokens:
        """Where the tokens spell the text byte for byte, their lengths are the offsets."""
        tokens = self.encode(texts)
        spelled = self._spellings.take(tokens.flat("ids"))
        sizes = sum_each(spelled.lengths, tokens.lengths)
        letters = spelled.flat("bytes").tobytes()
        byte_spans, misspelled = [], []
        for index, (text, start, size) in enumerate(
            zip(texts, starts_of(sizes).tolist(), sizes.tolist(), strict=True)
        ):
            encoded = text.encode()
            if len(encoded) == size and letters.startswith(encoded, start):
                byte_spans.append(spans[index] if size == len(text) else _in_bytes(text, spans[index]))
            else:
                byte_spans.append(())
                misspelled.append(index)
        stops: Ints = np.cumsum(spelled.lengths)
        trained = overlapping(stops - spelled.lengths, stops, lay_end_to_end(byte_spans, sizes))
        tokens = tokens.with_columns(trained=trained)
        if not misspelled:
            return tokens
        exact = self._fallback.encode_spans([texts[i] for i in misspelled], [spans[i] for i in misspelled])
        return replace_sequences(tokens, misspelled, exact)

    def encode_quoting(self, text: str, spans: Spans, literal: Spans) -> Tokens:
        return self._fallback.encode_quoting(text, spans, literal)

    @cached_property
    def _fallback(self) -> TokenizersEngine:
        return TokenizersEngine(self._definition)

    @cached_property
    def _spellings(self) -> Tokens:
        spellings = spell(self._vocabulary)
        lengths = np.fromiter(map(len, spellings), np.int64)
        return Tokens.of(lengths, bytes=np.frombuffer(b"".join(spellings), np.uint8))


def _in_bytes(text: str, spans: Spans) -> Spans:
    return [(len(text[:start].encode()), len(text[:stop].encode())) for start, stop in spans]
