"""The tokenizer that a trainer saves with its checkpoints must be the one that made the batches."""

import logging
from typing import Any

from batchwell.errors import SpecError
from batchwell.v1.service_pb2 import TokenizerFacts
from batchwell.v1.spec_pb2 import Spec

_log = logging.getLogger("batchwell")


def match_tokenizer(trainer: Any, spec: Spec, facts: TokenizerFacts, *, trains: bool) -> None:
    """Refuse a different tokenizer. Give a matching one the dataset's added tokens and chat template."""
    processing_class = trainer.processing_class
    tokenizer = getattr(processing_class, "tokenizer", processing_class)  # A processor holds one.
    options = dict(spec.task.options.items())
    template = facts.chat_templates.get("default") if trains else None
    has_own_template = template is not None and isinstance(options.get("chat_template"), str)
    warn = _log.warning if trains and trainer.is_world_process_zero() else _log.debug
    if not hasattr(tokenizer, "get_vocab"):
        if has_own_template or spec.added_tokens:
            warn(
                "The BatchDataset has a chat_template or added_tokens, which the model must be served with. "
                "Pass the trainer processing_class=tokenizer, and its checkpoints will hold them."
            )
        return
    if not facts.tokens:
        return
    vocabulary = tokenizer.get_vocab()
    tokenizer.add_tokens([token for token in spec.added_tokens if token not in vocabulary])
    _check_vocabulary(tokenizer, spec, facts)
    for sample in facts.samples:
        if tokenizer.encode(sample.text, add_special_tokens=False) != list(sample.ids):
            warn(
                "The trainer's tokenizer has the vocabulary of the BatchDataset's (%s), but gives other ids "
                "for %r. The model would be served with other tokens than it is trained on. Load both from "
                "the same files, with the same options.",
                *(spec.tokenizer, sample.text),
            )
            break
    if has_own_template:
        processing_class.chat_template = tokenizer.chat_template = template
    elif template is not None and template != _default_template(processing_class):
        warn(
            "The trainer's tokenizer has another chat template than the BatchDataset's (%s), so checkpoints "
            'would hold one that the model is not trained on. To train on it, pass task={"%s": '
            '{"chat_template": tokenizer.chat_template}}.',
            *(spec.tokenizer, spec.task.name),
        )


def _check_vocabulary(tokenizer: Any, spec: Spec, facts: TokenizerFacts) -> None:
    """Check that every token has the same id. The trainer's tokenizer may have more, such as a pad token."""
    vocabulary = tokenizer.get_vocab() | {str(one): at for at, one in tokenizer.added_tokens_decoder.items()}
    if any(isinstance(token, bytes) for token in vocabulary):  # The server names such tokens differently.
        return
    for index, token in enumerate(facts.tokens):
        if token and (other := vocabulary.get(token)) != index:
            raise SpecError(
                f"The trainer's tokenizer ({tokenizer.name_or_path or 'unnamed'}) is not the BatchDataset's "
                f"({spec.tokenizer}): the token {token!r} has the id {index} in the batches, and "
                f"{'none' if other is None else other} in the trainer's. Pass both the model's own tokenizer."
            )


def _default_template(processing_class: Any) -> str | None:
    templates = getattr(processing_class, "chat_template", None)
    return templates.get("default") if isinstance(templates, dict) else templates
