"""What the other stages need to know about a tokenizer without running it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from batchwell_server.core.images import Processor

# In a `Pattern`, the id that stands for a text's own tokens.
TEXT = -1
# How a tokenizer wraps its texts in special tokens, as pairs of id and token type. For one text, BERT's ids
# are 101, TEXT, 102.
Pattern = tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    # The name that the spec gives, for use in messages.
    name: str
    # A digest of everything that can change an id. It is used in cache keys.
    content_digest: str
    # A digest of the tokens, and of the ids of some fixed texts. It is used in fingerprints because, unlike a
    # serialized tokenizer, it stays the same when a library is upgraded.
    behaviour_digest: str
    # The full length, added tokens included.
    size: int
    ids: Mapping[str, int] = field(repr=False)
    # Every added token by its text, special or not.
    added_ids: Mapping[str, int] = field(repr=False)
    special_ids: frozenset[int] = field(repr=False)
    # By role, as chat templates see them: {"eos_token": "<|im_end|>"}.
    special_tokens: Mapping[str, str]
    # What the tokenizer puts before and after a single text.
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    # By name: "default", and perhaps "tool_use". Empty when it has none.
    chat_templates: Mapping[str, str] = field(repr=False)
    # The first position id in its model family: the pad id + 1 for the RoBERTa family, and otherwise 0.
    position_offset: int
    # Whether it encodes a decoder's targets differently from inputs, as translation models' tokenizers do.
    own_target_mode: bool = False
    # The ids of some fixed texts, for a trainer to compare its own tokenizer with.
    samples: Mapping[str, list[int]] = field(default_factory=dict, repr=False)
    # The patterns for one text and for a pair of texts. `pair` is empty if the tokenizer takes no pair.
    single: Pattern = ((TEXT, 0),)
    pair: Pattern = ()
    # Whether it gives its model `token_type_ids`.
    has_token_types: bool = False
    # The image processor. It is set only if the spec asks for one.
    processor: Processor | None = None

    def special_id(self, role: str) -> int | None:
        """The id of "eos", "pad", "mask" and so on, where the tokenizer has one."""
        token = self.special_tokens.get(f"{role}_token")
        return None if token is None else self.ids.get(token)
