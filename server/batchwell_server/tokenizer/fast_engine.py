"""Encode with `fastokens` the texts on which it can be trusted, and all others with `tokenizers`."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from batchwell_server.core.tokens import Tokens, concatenate
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.engine import Spans, replace_sequences
from batchwell_server.tokenizer.offsets import Offsets
from batchwell_server.tokenizer.tokenizers_engine import TokenizersEngine

# The regular expressions of `fastokens` (PCRE2) and of `tokenizers` (Oniguruma) disagree on one character,
# which is white space only to PCRE2, and on the classes that are not defined by one Unicode property.
_DISPUTED_CHARACTER = "\u180e"
_DISPUTED_CLASS = re.compile(r"\\[wWbBhHRX]|\[:\^?[a-z]+:\]")
# If a split ignores case, they also disagree on the long s and the Kelvin sign. Only Oniguruma treats those
# as an s and a k.
_FOLDED_S, _FOLDED_K = "\u017f", "\u212a"


class FastEngine:
    @classmethod
    def suits(cls, definition: dict[str, Any]) -> bool:
        components = msgspec.json.encode([definition["normalizer"], definition["pre_tokenizer"]]).decode()
        return not _DISPUTED_CLASS.search(components)

    def __init__(self, bundle: TokenizerBundle) -> None:
        # There is already one worker per core. A second thread would spin, and fill its own word cache.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        os.environ.setdefault("RAYON_NUM_THREADS", "1")
        import fastokens

        self._bundle = bundle
        self._names_bytes = "<0x41>" in bundle.vocabulary.ids
        self._ignores_case = "(?i" in bundle.content
        self._backend = fastokens.Tokenizer.from_json_str(self._simplify(bundle.content))

    def encode(self, texts: Sequence[str]) -> Tokens:
        if doubted := [index for index, text in enumerate(texts) if not self._trusts(text)]:
            trusted = list(texts)
            for index in doubted:
                trusted[index] = ""
            exact = self._fallback.encode([texts[index] for index in doubted])
            return replace_sequences(self.encode(trusted), doubted, exact)
        try:
            return self._run(texts)
        except ValueError:  # Such as for a byte that the vocabulary lacks, which `tokenizers` leaves out.
            half = len(texts) // 2
            if not half:
                return self._fallback.encode(texts)
            return concatenate([self.encode(texts[:half]), self.encode(texts[half:])])

    def encode_spans(self, texts: Sequence[str], spans: Sequence[Spans]) -> Tokens:
        tokens = self.encode(texts)
        trained, misspelled = self._offsets.mark(tokens, texts, spans)
        tokens = tokens.with_columns(trained=trained)
        if not misspelled:
            return tokens
        exact = self._fallback.encode_spans([texts[i] for i in misspelled], [spans[i] for i in misspelled])
        return replace_sequences(tokens, misspelled, exact)

    def encode_quoting(self, text: str, spans: Spans, literal: Spans) -> Tokens:
        return self._fallback.encode_quoting(text, spans, literal)

    def _simplify(self, definition: str) -> str:
        """Return the definition that `fastokens` runs.

        A subclass that changes it makes up for the difference in `_trusts` and `_run`.
        """
        return definition

    def _trusts(self, text: str) -> bool:
        if self._ignores_case and (_FOLDED_S in text or _FOLDED_K in text):
            return False
        # With byte fallback, `fastokens` reads the name of a byte's token, such as <0x41>, as that token.
        return _DISPUTED_CHARACTER not in text and not (self._names_bytes and "<0x" in text)

    def _run(self, texts: Sequence[str]) -> Tokens:
        ids, offsets = self._backend.encode_batch_flat(list(texts))
        return Tokens.of(np.diff(np.frombuffer(offsets, "<i8")), ids=np.frombuffer(ids, "<u4"))

    @cached_property
    def _fallback(self) -> TokenizersEngine:
        return TokenizersEngine(self._bundle)

    @cached_property
    def _offsets(self) -> Offsets:
        return Offsets(self._bundle)
