"""A loaded tokenizer in the form that travels from the loader process to the workers."""

from dataclasses import dataclass, field
from pathlib import Path

from batchwell_server.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Origin:
    """All that it takes to load a tokenizer."""

    name: str
    # None for a tokenizer on the hub.
    folder: Path | None
    added_tokens: tuple[str, ...]
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class TokenizerBundle:
    vocabulary: Vocabulary
    # A `tokenizer.json` that gives the reference's ids, with no padding, truncation or post-processor.
    # None where only the reference's own Python code gives them: a worker then loads it from `origin`.
    definition: str | None = field(repr=False)
    origin: Origin
    # Without a definition: what the worker must find there.
    code_digest: str = ""
    # Whether `fastokens` accepts the definition and agrees with the reference on the probe.
    fast: bool = False
