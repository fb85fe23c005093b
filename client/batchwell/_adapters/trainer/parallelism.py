"""How a Trainer has divided its processes, and what that requires of the batches."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from batchwell._adapters.loss import NO_LABEL
from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell._ranks.context_parallel import DROPS_MASK
from batchwell._ranks.ranks import Coordinates
from batchwell.errors import SpecError
from batchwell.v1.service_pb2 import DecodeResponse

# What Trainer cuts into pieces under context parallelism, with the value that pads each.
_CUT_KEYS = {"input_ids": 0, "labels": NO_LABEL, "shift_labels": NO_LABEL, "position_ids": 0}
# These can be dropped: a causal mask hides right padding anyway, and the other keys describe a whole row.
_DROPPED_KEYS = (
    "attention_mask",
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)


@dataclass(frozen=True)
class Parallelism:
    coordinates: Coordinates
    # How many processes get the same batch, and whether this is the first of them.
    peers: int
    is_first_peer: bool
    # Into how many parts context parallelism cuts each row.
    context_size: int

    @classmethod
    def of(cls, trainer: Any) -> "Parallelism":
        """Read the layout of the trainer's processes.

        accelerate, transformers and DeepSpeed all number processes by pipeline, data, context and tensor
        rank, from the outermost to the innermost.
        """
        config = getattr(trainer.accelerator, "parallelism_config", None)
        loaded = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
        inner = max(trainer.get_tp_size(), config.tp_size if config else 1) * trainer.get_cp_size()
        peers = inner * (getattr(loaded, "pp_size", None) or 1)
        process, world_size = trainer.args.process_index, max(trainer.args.world_size // peers, 1)
        rank = process // inner % world_size
        return cls(Coordinates(rank, world_size), peers, process == rank * inner, trainer.get_cp_size())

    @property
    def averaged_over(self) -> int:
        """The number of processes whose gradients are averaged."""
        return self.coordinates.world_size * self.context_size

    def assign(self, dataset: BatchDataset) -> None:
        """Give the dataset the trainer's coordinates, and refuse conflicting ones that the user passed."""
        dataset._ranks.adopt(self.coordinates)
        given, own = dataset._coordinates, self.coordinates
        remedy = "Leave out rank, world_size, group and mesh: the trainer knows them."
        if given.world_size != own.world_size:
            raise SpecError(
                f"The BatchDataset has world_size {given.world_size}, and the trainer has {own.world_size} "
                f"data-parallel ranks. {remedy}"
            )
        if self.peers > 1 and given.rank != own.rank:
            raise SpecError(
                f"The BatchDataset has rank {given.rank}, and this process is data-parallel rank {own.rank}. "
                f"Processes that share a model would get different batches. {remedy}"
            )

    def check_batch(self, trainer: Any, batch: Batch, task: str, description: DecodeResponse) -> None:
        if self.context_size == 1:
            return
        mask = batch.get("attention_mask")
        others = batch.keys() - {*_CUT_KEYS, *_DROPPED_KEYS, "use_cache"}
        if not description.model_shifts or (mask is not None and mask.ndim > 2):
            raise SpecError(f'{DROPS_MASK}, which task="{task}" does not have. Turn context parallelism off.')
        if others or "labels" not in batch:
            raise SpecError(
                f"Trainer's context parallelism can cut only the tokens and labels of a causal model, and "
                f'the batches of task="{task}" have {", ".join(sorted(others)) or "no labels"}. Turn it off.'
            )
        for name in ("label_smoother", "compute_loss_func"):
            if getattr(trainer, name):
                raise SpecError(
                    f"Under context parallelism, {name.replace('smoother', 'smoothing_factor')} would shift "
                    "labels that are already cut into pieces. Leave it out."
                )
        if not trainer.model_accepts_loss_kwargs:
            raise SpecError(
                "Context parallelism needs a model that takes shift_labels, and this one's forward takes no "
                "further keywords. Turn context parallelism off."
            )

    def ready_to_cut(self, batch: Batch) -> Batch:
        """Add shifted labels, and pad so that each process gets two equal pieces of every row."""
        if self.context_size == 1:
            return batch
        ready = batch.copy()
        for key in _DROPPED_KEYS:
            ready.pop(key, None)
        ready["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=NO_LABEL)
        missing = -batch["input_ids"].shape[1] % (2 * self.context_size)
        # `pad` also copies them, which matters because torch cuts them in place.
        for key in _CUT_KEYS.keys() & ready.keys():
            ready[key] = F.pad(ready[key], (0, missing), value=_CUT_KEYS[key])
        return ready
