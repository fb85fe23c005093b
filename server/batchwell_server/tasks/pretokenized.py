"""Records that are tokenized already: `input_ids`, and perhaps `labels` or a `loss_mask`."""

import struct
from itertools import chain

import numpy as np

from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens, id_type
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tensors.grid import IGNORED_LABEL
from batchwell_server.tokenizer.vocabulary import Vocabulary

PRETOKENIZED = Shape(("input_ids",), ("labels", "loss_mask"))


def pass_through(chunk: Chunk, vocabulary: Vocabulary) -> Examples:
    """The ids as they are, with nothing added. A record with no labels is trained on all of its ids."""
    all_ids = chunk.columns["input_ids"]
    if not chunk.columns.keys() & {"labels", "loss_mask"}:
        # Ids alone, as in Megatron's files, are checked all at once. That is several times as fast.
        flat = np.frombuffer(b"".join([struct.pack(f"{len(ids)}I", *ids) for ids in all_ids]), np.uint32)
        if flat.max(initial=0) < vocabulary.size:
            tokens = Tokens.of(np.array(list(map(len, all_ids))), ids=flat.astype(id_type(vocabulary.size)))
            return Examples((tokens,), chunk.records)
    given = chunk.columns.get("labels") or all_ids
    all_labels = [ids if labels is None else labels for ids, labels in zip(all_ids, given, strict=True)]
    masks = chunk.columns.get("loss_mask") or [None] * len(chunk)
    kept = []
    for index, (ids, labels, mask) in enumerate(zip(all_ids, all_labels, masks, strict=True)):
        if fault := _find_fault(ids, labels, mask, vocabulary):
            chunk.reject(index, "bad_ids", fault)
            continue
        kept.append(index)
        if mask is not None:
            all_labels[index] = [x if flag else IGNORED_LABEL for x, flag in zip(labels, mask, strict=True)]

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


def _find_fault(
    ids: list[int], labels: list[int], mask: list[int] | None, vocabulary: Vocabulary
) -> str | None:
    for name, column in (("labels", labels), ("loss mask entries", mask)):
        if column is not None and len(column) != len(ids):
            return f"it has {len(ids)} input_ids but {len(column)} {name}, which must line up with them"
    for name, values in (("input_ids", set(ids)), ("labels", set(labels) - {IGNORED_LABEL})):
        for value in (min(values, default=0), max(values, default=0)):
            if not 0 <= value < vocabulary.size:
                return (
                    f"its {name} hold {value}, but the ids of {vocabulary.name} go from 0 to "
                    f"{vocabulary.size - 1} (was it made with another tokenizer?)"
                )
    return None
