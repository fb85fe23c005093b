"""Check that a trainer's model, tokenizer and seed match a dataset."""

import logging
from typing import Any

import torch

from batchwell._connect.releases import with_order
from batchwell._dataset import BatchDataset
from batchwell.errors import SpecError
from batchwell.v1.service_pb2 import DecodeRequest, DecodeResponse

_log = logging.getLogger("batchwell")


def describe(dataset: BatchDataset) -> DecodeResponse:
    """Ask the server how a model must read the batches, and for facts about their tokenizer.

    A server of the first release leaves out the tokenizer.
    """
    spec = with_order(dataset._spec, legacy_state=dataset._cursor.start.is_legacy)
    return dataset._connection.decode(DecodeRequest(spec=spec, with_tokenizer=True))


def check_embedding(model: torch.nn.Module, dataset: BatchDataset, description: DecodeResponse) -> None:
    """Refuse a model whose embedding has no row for some of the dataset's tokens.

    Some tokenizers end in special tokens that their own model lacks, so those tokens need no row.
    """
    spec, tokenizer, rows = dataset._spec, description.tokenizer, _embedding_rows(model)
    beyond = set(tokenizer.tokens[rows:]) - {""} if rows else set()
    if added := [token for token in spec.added_tokens if token in beyond]:
        raise SpecError(
            f'The model\'s embedding has {rows:,} rows, and none for the added token "{added[0]}". '
            "Call model.resize_token_embeddings(dataset.vocab_size) before training."
        )
    if beyond - set(tokenizer.added_tokens):
        raise SpecError(
            f"The model's embedding has {rows:,} rows, and the dataset's tokenizer {spec.tokenizer} has "
            f"{len(tokenizer.tokens):,} tokens. Pass the BatchDataset the model's own tokenizer, or call "
            "model.resize_token_embeddings(dataset.vocab_size)."
        )


def warn_of_unused_seed(dataset: BatchDataset, setting: str, seed: int) -> None:
    """Only warn, since adopting the trainer's seed would reorder runs that have already started."""
    if seed != dataset._spec.seed and dataset._coordinates.rank == 0:
        _log.warning(
            "%s is %d, which does not change the order of the batches. The BatchDataset has a seed of its "
            "own, now %d: pass it seed=%d for another order.",
            *(setting, seed, dataset._spec.seed, seed),
        )


def _embedding_rows(model: Any) -> int:
    """Return the embedding rows of the largest transformers model in `model`, or 0 if it has none.

    The weight's shape is not used, because the weight may be sharded.
    """
    if not hasattr(model, "get_input_embeddings"):
        return max(map(_embedding_rows, model.children()), default=0)
    try:
        rows = getattr(model.get_input_embeddings(), "num_embeddings", 0)
    except NotImplementedError:
        return 0
    return rows and max(rows, getattr(getattr(model, "config", None), "vocab_size", None) or 0)
