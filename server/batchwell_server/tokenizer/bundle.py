"""All that a worker needs to run a tokenizer with one engine."""

from dataclasses import dataclass, field
from pathlib import Path

from batchwell_server.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Locator:
    """All that it takes to load a tokenizer."""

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
    # The reference's `tokenizer.json`, with no padding, truncation or post-processor. The engine "python"
    # loads the tokenizer again from `locator` instead, and this is the digest of what it must find there.
    content: str = field(repr=False)
