"""What the stages need to know of a tokenizer without running it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from batchwell_server.core.images import Processor

# In a `Pattern`, the id that stands for a text's own tokens.
TEXT = -1
# What a tokenizer makes of its texts, as ids with their token types: BERT's for one is 101, TEXT, 102.
Pattern = tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    # As the spec names it, for messages.
    name: str
    # Of everything that can change an id. For cache keys.
    content_digest: str
    # Of the tokens and of the ids of some fixed texts. For fingerprints: unlike a serialized tokenizer,
    # it stays the same when a library is upgraded.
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
    # The first position of its model family: the pad id + 1 for RoBERTa's, else 0.
    position_offset: int
    # Whether it encodes a decoder's targets in a way of their own, as translation models' tokenizers do.
    own_target_mode: bool = False
    # The ids of some fixed texts, for a trainer to compare its own tokenizer with.
    samples: Mapping[str, list[int]] = field(default_factory=dict, repr=False)
    # For one text and for a pair. The second is empty if the tokenizer takes no pair.
    single: Pattern = ((TEXT, 0),)
    pair: Pattern = ()
    # Whether it gives its model `token_type_ids`.
    has_token_types: bool = False
    # Only for a spec that asks for it.
    processor: Processor | None = None

    def special_id(self, role: str) -> int | None:
        """The id of "eos", "pad", "mask" and so on, where the tokenizer has one."""
        token = self.special_tokens.get(f"{role}_token")
        return None if token is None else self.ids.get(token)
