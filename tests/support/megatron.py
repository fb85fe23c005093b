"""Files and samples as megatron-core itself makes them."""

import warnings
from types import SimpleNamespace

import numpy as np
import torch

with warnings.catch_warnings(action="ignore"):  # It misses its GPU libraries.
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import Split

EOD = 50256


def write_pair(prefix, documents, dtype=np.uint16, sentence=None, multimodal=False):
    """With `sentence`, a document is stored as sequences of that length. Gives the prefix."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for document in documents:
        for piece in torch.tensor(document, dtype=torch.int64).split(sentence or max(len(document), 1)):
            builder.add_item(piece)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def gpt_samples(prefix, length, *, isolate, with_mask):
    """The documents in the order that `GPTDataset` chose, and its samples from the first to the last."""
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=length,
        tokenizer=SimpleNamespace(
            eod=EOD, eos=EOD, vocab_size=EOD + 1, special_tokens_dict={}, unique_identifiers={}
        ),
        reset_position_ids=isolate,
        reset_attention_mask=isolate,
        eod_mask_loss=isolate,
        create_attention_mask=with_mask,
        drop_last_partial_validation_sequence=False,
    )
    stored = IndexedDataset(prefix)
    dataset = GPTDataset(stored, prefix, np.arange(len(stored), dtype=np.int32), None, Split.valid, config)
    samples = [dataset[index] for index in np.argsort(dataset.shuffle_index)]
    return [stored[int(index)].tolist() for index in dataset.document_index], samples
