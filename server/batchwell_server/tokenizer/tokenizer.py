"""Texts to tokens, in a worker."""

from collections.abc import Callable, Sequence
from functools import cached_property

from batchwell_server.core.tokens import Tokens, concatenate, id_type
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.digits_engine import DigitsEngine
from batchwell_server.tokenizer.engine import Engine, Spans, replace_sequences
from batchwell_server.tokenizer.fast_engine import FastEngine
from batchwell_server.tokenizer.long_texts import encode_texts
from batchwell_server.tokenizer.python_engine import PythonEngine
from batchwell_server.tokenizer.tokenizers_engine import TokenizersEngine
from batchwell_server.tokenizer.word_cache_engine import WordCacheEngine
from batchwell_server.tokenizer.words import Words

ENGINES: dict[str, Callable[[TokenizerBundle], Engine]] = {
    "digits": DigitsEngine,
    "fast": FastEngine,
    "word_cache": WordCacheEngine,
    "tokenizers": TokenizersEngine,
    "python": PythonEngine,
}


class Tokenizer:
    """Returns the ids of the `transformers` tokenizer with no special tokens added, in one flat array."""

    def __init__(self, bundle: TokenizerBundle) -> None:
        self.vocabulary = bundle.vocabulary
        self.engine_name = bundle.engine
        self._bundle = bundle

    def encode(self, texts: Sequence[str]) -> Tokens:
        return self._in_parts(lambda some: self._narrow(self._engine.encode(some)), texts)

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Spans], literal: Sequence[Spans] = ()
    ) -> Tokens:
        """Like `encode`, with a `trained` column that marks the tokens that overlap their text's `spans`.

        A special token that lies inside one of its text's `literal` ranges stays plain text.
        Both are sorted (start, stop) ranges of characters.
        """
        return self._in_parts(self._encode_spans, texts, spans, literal)

    def _in_parts(
        self, encode: Callable[..., Tokens], texts: Sequence[str], *ranges: Sequence[Spans]
    ) -> Tokens:
        if isinstance(self._engine, PythonEngine):
            # Its tokens may depend on distant text, as when SentencePiece rounds a running score.
            return encode(texts, *ranges)
        return encode_texts(encode, texts, *ranges, is_bpe=self._is_bpe)

    def _encode_spans(self, texts: Sequence[str], spans: Sequence[Spans], literal: Sequence[Spans]) -> Tokens:
        tokens = self._engine.encode_spans(texts, spans)
        if quoting := [i for i, ranges in enumerate(literal) if ranges]:
            plain = [self._engine.encode_quoting(texts[i], spans[i], literal[i]) for i in quoting]
            tokens = replace_sequences(tokens, quoting, concatenate(plain))
        return self._narrow(tokens)

    def mark_words(self, tokens: Tokens) -> Tokens:
        """Add a `word_start` column. `words.py` says what a word is."""
        return tokens.with_columns(word_start=self._words.starts(tokens))

    def _narrow(self, tokens: Tokens) -> Tokens:
        return tokens.with_columns(ids=tokens.flat("ids").astype(id_type(self.vocabulary.size)))

    @cached_property
    def is_unigram(self) -> bool:
        return '"model":{"type":"Unigram"' in self._bundle.content

    @property
    def _is_bpe(self) -> bool:
        """True only if the model is certainly BPE. `fastokens` runs no other model."""
        return isinstance(self._engine, FastEngine)

    @cached_property
    def _engine(self) -> Engine:
        return ENGINES[self._bundle.engine](self._bundle)

    @cached_property
    def _words(self) -> Words:
        return Words(self.vocabulary)
