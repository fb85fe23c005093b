"""Everything that a worker needs to run a tokenizer with one engine."""

from dataclasses import dataclass, field
from pathlib import Path

from batchwell_server.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Locator:
    """Everything that is needed to load a tokenizer."""

    name: str
    # None for a tokenizer on the hub.
    folder: Path | None
    added_tokens: tuple[str, ...]
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class TokenizerBundle:
    vocabulary: Vocabulary
    locator: Locator
    # One of `tokenizer.ENGINES`.
    engine: str
    # The `tokenizer.json` of the reference (the `transformers` tokenizer), with no padding, truncation or
    # post-processor. The engine "python" reloads the tokenizer from `locator` instead, and for it this is the
    # expected digest of the tokenizer's files.
    content: str = field(repr=False)
