"""A data loader for torchtitan 0.4. Its interface changes from release to release, so copy this file.

In a torchtitan config:

    dataloader=BatchwellLoader.Config(
        spec={"data": "web/*.parquet", "tokenizer": "MODEL", "task": "causal", "layout": "concat"}
    )
"""

from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch

from batchwell import BatchDataset


class BatchwellLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        spec: dict[str, Any]  # The keywords of BatchDataset, with the layout "pack" or "concat".
        repeat: bool = True

    def __init__(self, config, *, dp_world_size, dp_rank, max_context_length, num_tokens_per_microbatch, **_):
        rows, spare = divmod(num_tokens_per_microbatch, max_context_length)
        if spare or config.spec.get("layout") not in ("pack", "concat"):
            raise ValueError('Pass layout="pack" or "concat", and a microbatch of whole context lengths.')
        if config.num_mtp_layers or config.max_num_documents:
            raise ValueError("This loader supports neither num_mtp_layers nor max_num_documents.")
        self._size = num_tokens_per_microbatch
        self._dataset = BatchDataset(
            **config.spec,
            rank=dp_rank,
            world_size=dp_world_size,
            max_length=max_context_length,
            batch_size=rows,
            repeat=config.repeat,
            keys="megatron",  # Its labels are shifted, as torchtitan's are.
        )

    def __iter__(self):
        for batch in self._dataset:
            labels = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
            is_padding = torch.ones_like(labels, dtype=torch.bool)
            for row, start, end in batch.info.spans:
                is_padding[row, start:end] = False
            yield TokenizedTrainingMicrobatch(
                input=self._flat(batch["tokens"], 0),
                labels=self._flat(labels, -100),
                positions=self._flat(batch["position_ids"], 0),  # A 0 starts a document.
                padding_mask=self._flat(is_padding, True),
                loss_token_counts=(labels != -100).sum(),
                routing_token_counts=(~is_padding).sum()[None],
            )

    def _flat(self, rows, fill):
        """The last batch of a finite pass can have fewer rows."""
        return torch.cat([rows.flatten(), rows.new_full([self._size - rows.numel()], fill)])

    def state_dict(self):
        return self._dataset.state_dict()

    def load_state_dict(self, state_dict):
        self._dataset.load_state_dict(state_dict)
