"""`token_classification`: each word has a tag, which becomes the label of the word's first token."""

from collections.abc import Mapping, Set
from itertools import chain
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import starts_of, sum_each
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens, id_type
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks import overlong
from batchwell_server.tasks.encoder_inputs import EncoderInputs
from batchwell_server.tasks.labels import MAX_LABELS, LabelMap, check_count, names_in
from batchwell_server.tasks.task import Observation, Options
from batchwell_server.tensors.frame import Frame
from batchwell_server.tokenizer.tokenizer import Tokenizer


class TokenClassificationOptions(Options, frozen=True):
    # The names of the tags. If this is left out, all tags in the data are used.
    labels: Annotated[tuple[str | int, ...], Meta(max_length=MAX_LABELS)] = ()


class TokenClassification(EncoderInputs[TokenClassificationOptions]):
    """The ids are those of `tokenizer(words, is_split_into_words=True)`.

    input_ids  [CLS]  ada    love   ##lace  wrote  [SEP]
    labels     -      B-PER  I-PER  -       O      -
    """

    shapes = (Shape(("words", "tags")),)
    overlong_choices = ("truncate", "truncate_left", "split", "drop")
    why_not_cut = "each piece of a text needs its own special tokens"
    weighs_labels = True

    def configure(self) -> None:
        self.room = self.room_in(self.vocabulary.single)
        self.map = LabelMap(self.options.labels)
        self.label_names, self.scans = self.map.names, not self.options.labels

    def observe(self, chunk: Chunk) -> set[Observation]:
        return {("name", tag) for tag in set(chain.from_iterable(chunk.columns["tags"]))}

    def settle(self, seen: Mapping[str, Set[Observation]], complete: bool) -> dict[str, Any] | None:
        names = {name for found in seen.values() for _, name in found}
        check_count(len(names))
        return {"labels": names_in(names)} if complete else None

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        kept: list[int] = []
        tags: list[int] = []
        sentences = chunk.columns["words"]
        for index, (words, names) in enumerate(zip(sentences, chunk.columns["tags"], strict=True)):
            if len(words) != len(names):
                chunk.reject(index, "unequal_lengths", f"it has {len(words)} words and {len(names)} tags")
                continue
            try:
                tags += self.map.ids(names)
                kept.append(index)
            except KeyError as unknown:
                chunk.reject(index, "unknown_label", self.map.describe_unknown(unknown.args[0]))
        counts = np.array([len(sentences[index]) for index in kept], np.int64)
        pieces = _encode_words([word for index in kept for word in sentences[index]], tokenizer)
        spelled = pieces.lengths > 0
        for at in np.flatnonzero(sum_each(~spelled, counts)).tolist():
            chunk.count(kept[at], "noted.word_without_token")
        firsts, size = starts_of(pieces.lengths)[spelled], int(pieces.lengths.sum())
        trained, targets = np.zeros(size, bool), np.zeros(size, id_type(len(self.label_names)))
        trained[firsts], targets[firsts] = True, np.array(tags, np.int64)[spelled]
        lengths = sum_each(pieces.lengths, counts)
        tokens = Tokens.of(lengths, ids=pieces.flat("ids"), trained=trained, targets=targets)
        return Examples((tokens,), chunk.records[kept])

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        return overlong.fit(examples, self.room, self.overlong, counts)

    def add_noise(self, examples: Examples, key: int) -> Examples:
        """Add the special tokens. This task has no noise."""
        return examples.with_parts(self.fill(self.vocabulary.single, examples.tokens))

    def dense_mask(self, frame: Frame) -> Tensor | None:
        if not self.spec.dense_mask:
            return None
        grid = frame.grid()
        return grid.dense_mask(self.spec.dense_mask, prefixes=grid.tokens.lengths)

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        tensors = super().tensors(frame)
        if not self.vocabulary.has_token_types:
            return tensors
        return {"input_ids": tensors["input_ids"], "token_type_ids": frame.grid().token_types()} | tensors


def _encode_words(words: list[str], tokenizer: Tokenizer) -> Tokens:
    """Tokenize each word. If tokens include the space before a word, add it, as `add_prefix_space` does."""
    sentence, first, bare, spaced = tokenizer.encode(["the cat", "the", "cat", " cat"]).tolist()
    space = " " * (first + bare != sentence == first + spaced)
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    different = tokenizer.encode([word if not word or word[0] == " " else space + word for word in numbers])
    return different.take(np.fromiter(map(numbers.__getitem__, words), np.int64))
