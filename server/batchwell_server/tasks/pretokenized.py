"""Records that are tokenized already: `input_ids`, and perhaps `labels`."""

from itertools import chain

import numpy as np

from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens, id_type
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tensors.grid import IGNORED_LABEL
from batchwell_server.tokenizer.vocabulary import Vocabulary

PRETOKENIZED = Shape(("input_ids",), ("labels",))


def pass_through(chunk: Chunk, vocabulary: Vocabulary) -> Examples:
    """The ids as they are, with nothing added. A record with no labels is trained on all of its ids."""
    all_ids = chunk.columns["input_ids"]
    given = chunk.columns.get("labels") or all_ids
    all_labels = [ids if labels is None else labels for ids, labels in zip(all_ids, given, strict=True)]
    kept = []
    for index, (ids, labels) in enumerate(zip(all_ids, all_labels, strict=True)):
        if fault := _find_fault(ids, labels, vocabulary):
            chunk.reject(index, "bad_ids", fault)
        else:
            kept.append(index)

    flat_ids = np.fromiter(chain.from_iterable(all_ids[index] for index in kept), id_type(vocabulary.size))
    flat_labels = np.fromiter(chain.from_iterable(all_labels[index] for index in kept), np.int64)
    trained = flat_labels != IGNORED_LABEL
    columns = {"ids": flat_ids}
    if not trained.all():
        columns["trained"] = trained
    if (trained & (flat_labels != flat_ids)).any():
        columns["targets"] = np.where(trained, flat_labels, 0).astype(flat_ids.dtype)
    lengths = np.array([len(all_ids[index]) for index in kept])
    return Examples((Tokens.of(lengths, **columns),), chunk.records[kept])


def _find_fault(ids: list[int], labels: list[int], vocabulary: Vocabulary) -> str | None:
    if len(labels) != len(ids):
        return f"it has {len(ids)} input_ids but {len(labels)} labels, which must line up with them"
    for name, values in (("input_ids", set(ids)), ("labels", set(labels) - {IGNORED_LABEL})):
        for value in (min(values, default=0), max(values, default=0)):
            if not 0 <= value < vocabulary.size:
                return (
                    f"its {name} hold {value}, but the ids of {vocabulary.name} go from 0 to "
                    f"{vocabulary.size - 1} (was it made with another tokenizer?)"
                )
    return None
