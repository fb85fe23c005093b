"""Loads a tokenizer with `transformers`, and describes it to processes that don't import that library."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from batchwell.errors import SpecError
from batchwell_server.core.digests import digest
from batchwell_server.tokenizer import probe
from batchwell_server.tokenizer.bundle import Locator, TokenizerBundle
from batchwell_server.tokenizer.digits_engine import DigitsEngine
from batchwell_server.tokenizer.fast_engine import FastEngine
from batchwell_server.tokenizer.hub import Location
from batchwell_server.tokenizer.reference import Reference, open_reference
from batchwell_server.tokenizer.spelling import byte_level_name
from batchwell_server.tokenizer.vocabulary import TEXT, Pattern, Vocabulary
from batchwell_server.tokenizer.word_cache_engine import WordCacheEngine

# Models that count positions from their pad id + 1, by `model_type` or tokenizer class, in letters only.
_ROBERTA_FAMILY = (
    *("roberta", "xlmroberta", "xlmrobertaxl", "robertaprelayernorm", "camembert", "data2vectext"),
    *("esm", "ibert", "longformer", "luke", "mpnet", "xmod"),
)


@dataclass(frozen=True, kw_only=True)
class Description:
    """Everything that is read from `transformers` about one tokenizer, as plain data."""

    vocabulary: Vocabulary
    # See `Reference`.
    files_digest: str
    # The tokenizer's `tokenizer.json`, the engines that may run it (fastest first), and the reference's ids
    # for the probe's texts. All are empty for a tokenizer that only its own Python code can run.
    definition: str = ""
    engines: tuple[str, ...] = ()
    expected: dict[str, list[int]] = field(default_factory=dict)

    def candidates(self, locator: Locator) -> probe.Candidates:
        bundle = partial(TokenizerBundle, vocabulary=self.vocabulary, locator=locator)
        return probe.Candidates(
            bundles=[bundle(engine=engine, content=self.definition) for engine in self.engines],
            expected=self.expected,
            reference=bundle(engine="python", content=self.files_digest),
        )


def load_candidates(locator: Locator) -> probe.Candidates:
    return describe(locator).candidates(locator)


def describe(locator: Locator, location: Location | None = None) -> Description:
    if not all(locator.added_tokens):
        raise SpecError("added_tokens holds an empty string. Leave it out.")
    reference = open_reference(locator, location)
    definition = _definition(reference.tokenizer, locator.name)
    vocabulary = _read_vocabulary(reference, locator.name, definition)
    if not definition:
        return Description(vocabulary=vocabulary, files_digest=reference.files_digest)
    parsed = msgspec.json.decode(definition)
    return Description(
        vocabulary=vocabulary,
        files_digest=reference.files_digest,
        definition=definition,
        engines=_suitable_engines(parsed),
        expected={text: reference.encode(text) for text in probe.texts(parsed)},
    )


def _definition(tokenizer: Any, name: str) -> str | None:
    """Return the reference's `tokenizer.json`, or None if it has none or its class overrides the encoding."""
    own_classes = [
        cls for cls in type(tokenizer).__mro__ if not cls.__module__.startswith("transformers.tok")
    ]
    steps = ("__call__", "encode", "_encode_plus", "_batch_encode_plus")
    if not hasattr(tokenizer, "backend_tokenizer") or any(s in vars(c) for c in own_classes for s in steps):
        return None
    parts = msgspec.json.decode(tokenizer.backend_tokenizer.to_str(), type=dict[str, msgspec.Raw])
    if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
        raise SpecError(
            f'The tokenizer "{name}" has BPE dropout, so its ids are random and no run could be resumed. '
            'Set "dropout" to null in its tokenizer.json.'
        )
    # The post-processor only adds the prefix and suffix, and trims white space off the offsets.
    return msgspec.json.encode(parts | dict.fromkeys(("padding", "truncation", "post_processor"))).decode()


def _suitable_engines(definition: dict[str, Any]) -> tuple[str, ...]:
    fast = {"digits": DigitsEngine.suits, "fast": FastEngine.suits, "word_cache": WordCacheEngine.suits}
    return (*(name for name, suits in fast.items() if suits(definition)), "tokenizers")


def _read_vocabulary(reference: Reference, name: str, definition: str | None) -> Vocabulary:
    tokenizer = reference.tokenizer
    # Tokenizers that are built on tiktoken name their tokens by bytes.
    ids = {
        byte_level_name(token) if isinstance(token, bytes) else token: index
        for token, index in tokenizer.get_vocab().items()
    }
    added = tokenizer.added_tokens_decoder
    ids |= {str(token): index for index, token in added.items()}
    # Given a model's settings and no tokenizer files, `transformers` makes up an empty tokenizer.
    if len(ids) <= len(added) + 1:
        raise SpecError(
            f'The tokenizer "{name}" has no vocabulary, only special tokens. '
            "Save the tokenizer's files there too, with tokenizer.save_pretrained()."
        )
    marked = (index for index, token in added.items() if token.special)
    special_ids = frozenset({*tokenizer.all_special_ids, *marked} - {None})
    special_tokens = {
        role: str(token) for role, token in tokenizer.special_tokens_map.items() if role.endswith("_token")
    }
    prefix, suffix = _affixes(reference, name)
    samples = {text: reference.encode(text) for text in probe.FIXED_TEXTS}
    behaviour = digest(ids, prefix, suffix, list(samples.values()))
    templates = tokenizer.chat_template or {}
    family = reference.model_type or type(tokenizer).__name__.removesuffix("Fast").removesuffix("Tokenizer")
    counts_from_pad = family.lower().replace("-", "") in _ROBERTA_FAMILY
    return Vocabulary(
        name=name,
        content_digest=digest(behaviour, special_ids, special_tokens, definition, reference.files_digest),
        behaviour_digest=behaviour,
        size=max(len(tokenizer), max(ids.values()) + 1),
        ids=ids,
        added_ids={str(token): index for index, token in added.items()},
        special_ids=special_ids,
        special_tokens=special_tokens,
        prefix=prefix,
        suffix=suffix,
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        position_offset=(tokenizer.pad_token_id or 0) + 1 if counts_from_pad else 0,
        own_target_mode=hasattr(tokenizer, "_switch_to_target_mode"),
        samples=samples,
        single=_pattern(reference, probe.FIXED_TEXTS[:1])
        or tuple((token, 0) for token in (*prefix, TEXT, *suffix)),
        pair=_pattern(reference, probe.FIXED_TEXTS[:2]),
        has_token_types="token_type_ids" in tokenizer.model_input_names,
    )


def _affixes(reference: Reference, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    text = probe.FIXED_TEXTS[0]
    bare, whole = reference.encode(text), reference.tokenizer.encode(text, verbose=False)
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return tuple(whole[:start]), tuple(whole[start + len(bare) :])
    raise SpecError(
        f'The tokenizer "{name}" changes a text\'s own tokens when it adds its special ones. '
        "Tokenize the data yourself, and pass it in an input_ids column."
    )


def _pattern(reference: Reference, texts: tuple[str, ...]) -> Pattern:
    """Return the tokens that the tokenizer puts around these texts, as a `Pattern`.

    It is empty if the tokenizer fails on the texts, or does more than add tokens around them.
    """
    try:
        encoded = reference.tokenizer(*texts, return_token_type_ids=True, verbose=False)
        rest = list(zip(encoded["input_ids"], encoded["token_type_ids"], strict=True))
    except Exception:  # A tokenizer's own code may fail in any way, and most tasks need no pattern.
        return ()
    pattern: list[tuple[int, int]] = []
    for bare in map(reference.encode, texts):
        ids = [token for token, _ in rest]
        start = next((at for at in range(len(ids)) if ids[at : at + len(bare)] == bare), None)
        if start is None:
            return ()
        pattern += [*rest[:start], (TEXT, rest[start][1])]
        rest = rest[start + len(bare) :]
    return (*pattern, *rest)
