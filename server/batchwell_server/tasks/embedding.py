"""`embedding`: an anchor, its positive and any negatives, as sentence-transformers collates them."""

from collections.abc import Mapping, Set
from typing import Annotated, Any

import numpy as np
import xxhash
from msgspec import Meta

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Array, Bools, Ints, sum_each
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.sources.faults import Fault, quoted
from batchwell_server.sources.roles import NUMBERED_NEGATIVES
from batchwell_server.tasks import overlong
from batchwell_server.tasks.encoder_inputs import EncoderInputs
from batchwell_server.tasks.numbers import number_tensor
from batchwell_server.tasks.task import Observation, Options
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.per_row import only_in
from batchwell_server.tokenizer.tokenizer import Tokenizer

_NEGATIVE_ROLES = ("negative", *NUMBERED_NEGATIVES)
_MAX_NEGATIVES = 256
_Count = Annotated[int, Meta(ge=0, le=_MAX_NEGATIVES)]


class EmbeddingOptions(Options, frozen=True):
    # The number of negatives per example, for all sources or by source. None: the most common number in a
    # source's first records.
    negatives: _Count | dict[str, _Count] | None = None
    # Put unchanged before each anchor, and before each positive and negative, such as "query: ".
    anchor_prefix: str = ""
    document_prefix: str = ""


class Embedding(EncoderInputs[EmbeddingOptions]):
    """An example has one part per text. Some parts are empty if another source has more negatives.

    `values["texts"]` has a hash of each text, or 0 for an empty part.
    """

    shapes = (Shape(("anchor", "positive"), ("score", *_NEGATIVE_ROLES)),)
    overlong_choices: tuple[str, ...] = ("truncate", "truncate_left", "drop")
    why_not_packed = "a model gives one embedding for a row"
    distinct_texts = True
    avoids_filler = True

    def configure(self) -> None:
        options, negatives = self.options, self.options.negatives
        self.refuse_dense_mask()
        spec = self.spec
        if len(spec.sources) > 1 and spec.has_epochs and not spec.repeat and spec.last_step != "drop":
            raise SpecError(
                "In a mixture by epochs, the sources' last rows would share a batch of embedding. Pass "
                'last_step="drop", which leaves out those of each source that fill no step.'
            )
        self.room = self.room_in(self.vocabulary.single)
        self.scans = negatives is None
        most = max(negatives.values(), default=0) if isinstance(negatives, dict) else negatives or 0
        self.names = ["anchor", "positive", *(["negative"] if most == 1 else [])]
        self.names += [f"negative_{number}" for number in range(1, most + 1) if most > 1]
        if options.anchor_prefix or options.document_prefix:
            # Truncating on the left would remove the prefix first.
            self.overlong_choices = ("truncate", "drop")

    def observe(self, chunk: Chunk) -> set[Observation]:
        usual = np.bincount(list(map(len, _negatives_of(chunk))))[::-1]
        return {("negatives", str(min(len(usual) - 1 - usual.argmax(), _MAX_NEGATIVES)))}

    def settle(self, seen: Mapping[str, Set[Observation]], complete: bool) -> dict[str, Any] | None:
        if not (complete or all(seen.values())):
            return None
        counts = {name: max((int(one) for _, one in found), default=0) for name, found in seen.items()}
        return {"negatives": counts if len(set(counts.values())) > 1 else max(counts.values())}

    def source_settings(self, source: str) -> int:
        negatives = self.options.negatives
        if not isinstance(negatives, dict):
            return negatives or 0
        if source not in negatives:
            raise SpecError(f'negatives has no number for the source "{source}". Pass one for each source.')
        return negatives[source]

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        scores = chunk.columns.get("score", [None] * len(chunk))
        kept, rows, labels = [], [], []
        for index, negatives in enumerate(_negatives_of(chunk)):
            try:
                label = _read_score(scores[index])
                rows.append(self._texts(chunk, index, negatives))
            except Fault as fault:
                chunk.reject(index, fault.reason, fault.cause)
            else:
                kept.append(index)
                labels.append(label)
        prefixes = [self.options.anchor_prefix] + [self.options.document_prefix] * (len(self.names) - 1)
        parts = tuple(
            tokenizer.encode([row[at] and prefix + row[at] for row in rows])
            for at, prefix in enumerate(prefixes)
        )
        hashes = [xxhash.xxh3_64_intdigest(text.encode()) | 1 if text else 0 for row in rows for text in row]
        values: dict[str, Array] = {"texts": np.array(hashes, np.uint64).reshape(-1, len(self.names))}
        if "score" in chunk.columns:
            values["label"] = np.array(labels, np.float32).reshape(-1, 2)
        return Examples(parts, chunk.records[kept], values=values)

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        return overlong.fit(examples, self.room, self.overlong, counts)

    def add_noise(self, examples: Examples, key: int) -> Examples:
        """Add the special tokens. This task has no noise."""
        filled = (self.fill(self.vocabulary.single, part) for part in examples.parts)
        given = examples.values["texts"].T > 0
        return examples.with_parts(
            *(one.narrow(0, one.lengths * has) for one, has in zip(filled, given, strict=True))
        )

    def count_labels(self, examples: Examples, leading: Bools | bool = True) -> Ints:
        return np.ones(len(examples), np.int64)

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for part, (name, hashes) in enumerate(zip(self.names, frame.examples.values["texts"].T, strict=True)):
            # Even a batch of filler has an anchor and a positive, since every loss needs those two.
            rows = sum_each((hashes > 0) | (part < 2), frame.batch_rows)
            if ((rows > 0) & (rows < frame.batch_rows)).any():
                raise SpecError("A batch has sources with different numbers of negatives. Pass one for all.")
            inputs = {f"{name}_{key}": one for key, one in self.inputs(frame, part).items()}
            tensors |= only_in(rows > 0, inputs)
        return tensors | number_tensor(frame, "label")

    def _texts(self, chunk: Chunk, index: int, negatives: list[tuple[str, str]]) -> list[str]:
        wanted = chunk.settings
        anchor, (positive, *others) = chunk.columns["anchor"][index], chunk.columns["positive"][index] or [""]
        if not (anchor.strip() and positive.strip()):
            raise Fault(f"its {'positive' if anchor.strip() else 'anchor'} is empty", "missing_text")
        if len(negatives) < wanted:
            raise Fault(
                f"it has {len(negatives)} of the {wanted} negatives that each example needs "
                f"(to take fewer of all records, pass the option negatives={len(negatives)})",
                "missing_negative",
            )
        for role in {role for role, _ in negatives[wanted:]} | ({"positive"} if others else set()):
            chunk.leave_unused(index, chunk.names[role], "")
        texts = [anchor, positive, *(text for _, text in negatives[:wanted])]
        return texts + [""] * (len(self.names) - len(texts))


def _negatives_of(chunk: Chunk) -> list[list[tuple[str, str]]]:
    """Each record's negatives that are not blank, with their roles."""
    columns = [(role, chunk.columns[role]) for role in _NEGATIVE_ROLES if role in chunk.columns]
    return [
        [(role, text) for role, column in columns for text in column[index] or () if text.strip()]
        for index in range(len(chunk))
    ]


def _read_score(score: str | list[str] | None) -> tuple[float, bool]:
    """Return the score, and whether the record has one. `read_numbers` uses the same form."""
    if score is None:
        return 0, False
    try:
        number = float({"true": "1", "false": "0"}.get(str(score).lower(), str(score)))
    except ValueError:
        number = np.nan
    if not abs(number) < 1e38:
        raise Fault(
            f"its score {quoted([score])} is not one number (to leave that column out, name it in ignore)"
        )
    return number, True
