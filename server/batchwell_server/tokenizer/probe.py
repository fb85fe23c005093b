"""The probe: texts on which an engine must agree with the reference before it is used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwell_server.core.randomness import bits
from batchwell_server.tokenizer.bundle import TokenizerBundle
from batchwell_server.tokenizer.tokenizer import Tokenizer

# Their ids are part of every saved state's fingerprint, so they never change.
FIXED_TEXTS = (
    "The quick brown fox doesn't jump; it's 12,345.678 km away.",
    "def f(x):\n\treturn {'a': x ** 2}  # DON'T\r\n\r\n    pass\n",
    "Größe, naïve café, año, Ελλάδα, Привет, مرحبا, नमस्ते, สวัสดี",
    "今天天气很好。吾輩は猫である。한국어",
)

_EDGES = (
    *("", " ", "  ", "\n", " a", "a ", "  a  b   ", "\n\n a\n \n", "\t1  22 \n333  4444 55555"),
    *("e\u0301 \u212b \u1100\u1161 ﬁ ① ² ½ Ⅷ ٣ İ ẞ ΣΑΣ ſ 'ſ 'S 'LL", "👩\u200d👧 🇩🇪 ❤\ufe0f \U00020000"),
    *("\x00\x01\x04\x1c\x1f\x7f\x85\xa0\xad \u2003\u2028\u200b\u3000\ufeff\ufffd\ue000", "▁a ▁ Ġ ##b <0x41>"),
    *("a" * 300, " " * 70 + "x", "=" * 90, "1" * 40, "https://example.org/a_b?c=d&e=%20#f camelCaseHTTPText"),
)
_PIECES = (*"  \n\n\r\t.,'-_/aAé1²中あ🙂\u0301\xa0", "  ", "\n\n", "the", "The", "THE", "'s", "2024")
_MIXTURES = 300
_SAMPLED = 50


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """The ways to run one tokenizer. Each worker probes the same engine instance that it will use."""

    # The fastest first.
    bundles: Sequence[TokenizerBundle] = ()
    # The reference's ids for each text of the probe.
    expected: Mapping[str, list[int]] = field(default_factory=dict, repr=False)
    # The fallback, which runs `transformers` itself and so needs no probe.
    reference: TokenizerBundle

    def choose(self) -> Tokenizer:
        """Return the first candidate that passes the probe, or else the reference."""
        return next(filter(self._passes, map(Tokenizer, self.bundles)), Tokenizer(self.reference))

    def _passes(self, tokenizer: Tokenizer) -> bool:
        try:
            return tokenizer.encode(list(self.expected)).tolist() == list(self.expected.values())
        except (MemoryError, OSError, KeyboardInterrupt, SystemExit):
            raise  # A problem of this worker must not make it choose a different engine than the others.
        except BaseException:  # An engine may refuse a tokenizer in any way, even with a Rust panic.
            return False


def texts(definition: dict[str, Any]) -> list[str]:
    """Return the probe's texts: ordinary text, edge cases, random mixtures, and tokens that no merge makes.

    A sample of those tokens, which include the added ones, is put into several different contexts.
    """
    added, model = [token["content"] for token in definition["added_tokens"]], definition["model"]
    merged = set(map("".join, model.get("merges", ())))
    unmerged = [token for token in model["vocab"] if token not in merged and len(token) > 1] if merged else []
    sample = dict.fromkeys(
        token for kind in (added, unmerged) for token in kind[:_SAMPLED] + kind[-_SAMPLED:]
    )
    company = [f"{token}a{token} b {token}\n\n{token}{token}  {token.upper()} {token}" for token in sample]
    draws = bits(0, np.arange(_MIXTURES * 12)).reshape(_MIXTURES, -1) % np.uint64(len(_PIECES))
    mixtures = ["".join(_PIECES[draw] for draw in row) for row in draws.tolist()]
    return [*FIXED_TEXTS, *_EDGES, " ".join(FIXED_TEXTS + _EDGES), *company, *mixtures]
