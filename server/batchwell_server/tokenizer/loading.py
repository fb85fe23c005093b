"""Loads a tokenizer with `transformers`, and finds the fastest engine that gives the same ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from batchwell.errors import SpecError
from batchwell_server.core.digests import digest
from batchwell_server.tokenizer import probe
from batchwell_server.tokenizer.bundle import Origin, TokenizerBundle
from batchwell_server.tokenizer.digits_engine import DigitsEngine
from batchwell_server.tokenizer.fast_engine import FastEngine
from batchwell_server.tokenizer.reference import code_digest, encode, open_reference, preload
from batchwell_server.tokenizer.spelling import byte_level_name
from batchwell_server.tokenizer.tokenizer import Tokenizer
from batchwell_server.tokenizer.vocabulary import Vocabulary

__all__ = ["TokenizerBundle", "load_tokenizer", "preload"]

# Models that count positions from their pad id + 1, by `model_type` or tokenizer class, in letters only.
_ROBERTA_FAMILY = (
    *("roberta", "xlmroberta", "xlmrobertaxl", "robertaprelayernorm", "camembert", "data2vectext"),
    *("esm", "ibert", "longformer", "luke", "mpnet", "xmod"),
)


def load_tokenizer(
    name: str, folder: Path | None, added_tokens: tuple[str, ...], trust_remote_code: bool
) -> TokenizerBundle:
    """The tokenizer in `folder`, or with None the one that the hub knows as `name` or `name@revision`."""
    if not all(added_tokens):
        raise SpecError("added_tokens holds an empty string. Leave it out.")
    origin = Origin(name=name, folder=folder, added_tokens=added_tokens, trust_remote_code=trust_remote_code)
    reference, model_type = open_reference(origin)
    if definition := _definition(reference, name):
        vocabulary = _describe(reference, name, model_type, definition)
        texts = probe.texts(sorted(vocabulary.added_ids, key=vocabulary.added_ids.__getitem__))
        expected = encode(reference, texts)
        for engine in _candidates(msgspec.json.decode(definition)):
            bundle = TokenizerBundle(vocabulary=vocabulary, origin=origin, engine=engine, content=definition)
            if _agrees(bundle, texts, expected):
                return bundle
    code = code_digest(reference)
    vocabulary = _describe(reference, name, model_type, code)
    return TokenizerBundle(vocabulary=vocabulary, origin=origin, engine="python", content=code)


def _definition(reference: Any, name: str) -> str | None:
    """The `tokenizer.json` behind the reference, unless its class has a hand in the encoding."""
    own_classes = [
        cls for cls in type(reference).__mro__ if not cls.__module__.startswith("transformers.tok")
    ]
    steps = ("__call__", "encode", "_encode_plus", "_batch_encode_plus")
    if not hasattr(reference, "backend_tokenizer") or any(s in vars(c) for c in own_classes for s in steps):
        return None
    parts = msgspec.json.decode(reference.backend_tokenizer.to_str(), type=dict[str, msgspec.Raw])
    if getattr(reference.backend_tokenizer.model, "dropout", None):
        raise SpecError(
            f'The tokenizer "{name}" has BPE dropout, so its ids are random and no run could be resumed. '
            'Set "dropout" to null in its tokenizer.json.'
        )
    # The post-processor only adds the prefix and suffix, and trims white space off the offsets.
    return msgspec.json.encode(parts | dict.fromkeys(("padding", "truncation", "post_processor"))).decode()


def _candidates(definition: dict[str, Any]) -> list[str]:
    fast = {"digits": DigitsEngine, "fast": FastEngine}
    return [*(name for name, engine in fast.items() if engine.suits(definition)), "tokenizers"]


def _agrees(bundle: TokenizerBundle, texts: Sequence[str], expected: list[list[int]]) -> bool:
    try:
        return Tokenizer(bundle).encode(texts).tolist() == expected
    except Exception:  # How an engine refuses a tokenizer is its own affair.
        return False


def _describe(reference: Any, name: str, model_type: str, content: str) -> Vocabulary:
    # Tokenizers that are built on tiktoken name their tokens by bytes.
    ids = {
        byte_level_name(token) if isinstance(token, bytes) else token: index
        for token, index in reference.get_vocab().items()
    }
    added = reference.added_tokens_decoder
    ids |= {str(token): index for index, token in added.items()}
    special_ids = {*reference.all_special_ids, *(index for index, token in added.items() if token.special)}
    special_tokens = {
        role: str(token) for role, token in reference.special_tokens_map.items() if role.endswith("_token")
    }
    prefix, suffix = _affixes(reference, name)
    templates = reference.chat_template or {}
    family = model_type or type(reference).__name__.removesuffix("Fast").removesuffix("Tokenizer")
    counts_from_pad = family.lower().replace("-", "") in _ROBERTA_FAMILY
    shared = (ids, sorted(special_ids - {None}), special_tokens, prefix, suffix)
    return Vocabulary(
        name=name,
        content_digest=digest(shared, content),
        behaviour_digest=digest(shared, encode(reference, probe.FIXED_TEXTS)),
        size=max(len(reference), max(ids.values()) + 1),
        ids=ids,
        added_ids={str(token): index for index, token in added.items()},
        special_ids=frozenset(special_ids - {None}),
        special_tokens=special_tokens,
        prefix=prefix,
        suffix=suffix,
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        position_offset=(reference.pad_token_id or 0) + 1 if counts_from_pad else 0,
        own_target_mode=hasattr(reference, "_switch_to_target_mode"),
    )


def _affixes(reference: Any, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    text = probe.FIXED_TEXTS[0]
    [bare], whole = encode(reference, [text]), reference.encode(text, verbose=False)
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return tuple(whole[:start]), tuple(whole[start + len(bare) :])
    raise SpecError(
        f'The tokenizer "{name}" changes a text\'s own tokens when it adds its special ones. '
        "Tokenize the data yourself, and pass it in an input_ids column."
    )
