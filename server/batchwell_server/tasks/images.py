"""Attaches images to a task's examples, and makes sure that no example is cut inside an image."""

from dataclasses import replace

import numpy as np

from batchwell.errors import SpecError
from batchwell_server.chat.images import plan_of
from batchwell_server.core.arrays import count_true, restart_positions
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.images import (
    IMAGE_COUNT,
    IMAGE_TOKENS,
    IMAGES,
    IMAGES_END,
    Processor,
    dump_images,
)
from batchwell_server.core.spec import Spec
from batchwell_server.core.tokens import Tokens, constant, join, shared_start
from batchwell_server.processors import family_of
from batchwell_server.sources.chunk import Chunk
from batchwell_server.tasks.overlong import drop
from batchwell_server.tokenizer.vocabulary import Vocabulary

_TASKS = ("sft", "preference")


def check_keywords(spec: Spec) -> None:
    if not spec.processor:
        if any("images" in source.columns for source in spec.sources):
            raise SpecError(
                "columns names the images, which are read only with processor=True. Pass that too."
            )
        return
    if spec.task not in _TASKS:
        raise SpecError(
            f"The task {spec.task} takes no images. Leave out processor, or use {' or '.join(_TASKS)}."
        )
    for keyword, given, reason in (
        ('order="legacy"', spec.is_legacy, "that order can't spread images over the ranks"),
        ('overlong="split"', spec.overlong == "split", "it would cut inside an image"),
        ("dense_mask", spec.dense_mask, "these models make their own masks"),
        ("position_offset", spec.position_offset is not None, "these models count from 0"),
        ('keys="megatron"', spec.keys == "megatron", "Megatron's batch has no place for images"),
        ("chat_template=False", spec.options.get("chat_template") is False, "the template places the images"),
        ('train_on="each"', spec.options.get("train_on") == "each", "it is not built for images"),
    ):
        if given:
            raise SpecError(f"{keyword} can't go with processor: {reason}. Leave it out.")


class ImageExamples:
    def __init__(self, spec: Spec, vocabulary: Vocabulary, processor: Processor) -> None:
        self.family = family_of(processor)
        self.placeholder_id = vocabulary.ids[self.family.placeholder]
        self._prefix = vocabulary.prefix
        if spec.max_length <= (least := self.family.smallest.tokens):
            raise SpecError(
                f"max_length is {spec.max_length}, and an image takes at least {least} tokens. Raise it."
            )

    def attach(self, examples: Examples, chunk: Chunk) -> Examples:
        """Return the examples with their images attached.

        A record is rejected unless each of its parts has exactly one placeholder per image feature.
        """
        indices = chunk.records.searchsorted(examples.records).tolist()
        planned = [[(one, plan_of(one, self.family)) for one in chunk.images[index]] for index in indices]
        tokens = np.array([sum(plan.tokens for _, plan in images) for images in planned])
        parts, ends, sound = [], np.zeros(len(examples), np.int64), np.ones(len(examples), bool)
        is_tokenized = "input_ids" in chunk.columns
        for part in map(Tokens.compact if is_tokenized else self._with_prefix, examples.parts):
            placeholders = part.flat("ids") == self.placeholder_id
            if "trained" in part.columns:
                part = part.with_columns(trained=part.flat("trained") & ~placeholders)
            sound &= count_true(placeholders, part.starts, part.starts + part.lengths) == tokens
            # The token after the last placeholder closes the image.
            owners = np.repeat(np.arange(len(part)), part.lengths)[placeholders]
            np.maximum.at(ends, owners, restart_positions(part.lengths)[placeholders] + 2)
            parts.append(part)
        for at in np.flatnonzero(~sound).tolist():
            cause = f"its text and its images don't have the same number of {self.family.placeholder}"
            chunk.reject(indices[at], "image_markers", cause)
        values = {
            IMAGES: np.array(list(map(dump_images, planned)), object),
            IMAGE_COUNT: np.array(list(map(len, planned))),
            IMAGE_TOKENS: tokens,
            IMAGES_END: ends,
        }
        return replace(examples, parts=tuple(parts)).with_values(**values).take(sound)

    def _with_prefix(self, tokens: Tokens) -> Tokens:
        """Add the tokenizer's bos token where the template has not written it, as a processor does."""
        flags = {"trained": False} if "trained" in tokens.columns else {}
        prefix = constant(self._prefix, len(tokens), **flags)
        lacks = shared_start(prefix, tokens) < prefix.lengths
        return join(prefix.narrow(0, prefix.lengths * lacks), tokens) if lacks.any() else tokens.compact()


def drop_cut_images(examples: Examples, limit: int, overlong: str, counts: Counts) -> Examples:
    """Only text after the last image may be cut off. An example that needs any other cut is dropped."""
    needed = examples.values[IMAGES_END]
    if overlong == "truncate_left":
        needed = (needed > 0) * np.max([part.lengths for part in examples.parts], axis=0)
    return drop(examples, needed > limit, counts) if (needed > limit).any() else examples
