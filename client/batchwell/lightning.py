"""Lightning on ready batches: `trainer.fit(module, datamodule=DataModule(train, validation))`."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from batchwell._adapters.loss import own_count, total_count
from batchwell._adapters.model import check_embedding, describe, warn_of_unused_seed
from batchwell._adapters.progress import Progress, refuse_endless
from batchwell._adapters.weighted_loss import LossWeigher
from batchwell._dataset import BatchDataset
from batchwell._ranks.ranks import ALONE, Coordinates, has_process_group
from batchwell.errors import SpecError

__all__ = ["DataModule"]

_log = logging.getLogger("batchwell")


class DataModule(LightningDataModule):
    """Runs the epochs in order, and keeps the position in Lightning's checkpoints.

    `training_step` returns the mean loss of its own batch, as a transformers model does. Its gradient is
    weighed here, so that every label of an optimizer step counts alike, on whichever rank and in whichever of
    the accumulated batches it is.
    """

    def __init__(
        self,
        train: BatchDataset | None = None,
        validation: BatchDataset | None = None,
        test: BatchDataset | None = None,
    ) -> None:
        super().__init__()
        for name, dataset in {"train": train, "validation": validation, "test": test}.items():
            if dataset is not None and not isinstance(dataset, BatchDataset):
                raise SpecError(f"{name} is a {type(dataset).__name__}. Pass the BatchDataset itself.")
        for dataset in filter(None, (validation, test)):
            refuse_endless(dataset)
        self._progress = train and Progress(train)
        self._validation, self._test = validation, test

    def setup(self, stage: str) -> None:
        train = self._progress.dataset if self._progress else None
        for dataset in filter(None, (train, self._validation, self._test)):
            _assign_ranks(dataset, self.trainer, trains=dataset is train)
        if stage == "fit" and self._progress:
            self.teardown(stage)  # A fit that failed had none.
            self._progress.follow_seek()
            self.trainer.callbacks.insert(0, _Updates(self._progress))  # Before any that saves.

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self.trainer.callbacks = [one for one in self.trainer.callbacks if not isinstance(one, _Updates)]

    def train_dataloader(self) -> Any:
        if self._progress is None:
            raise SpecError("There is nothing to train on. Pass DataModule(train=dataset).")
        return self._progress

    def val_dataloader(self) -> Any:
        return self._validation or []

    def test_dataloader(self) -> Any:
        return self._test or []

    def state_dict(self) -> dict[str, Any]:
        """The dataset's state after the last optimizer step. Lightning keeps it under this class's name."""
        return self._progress.place.to_dict() if self._progress else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._progress and state_dict:
            self._progress.load(state_dict)


def _assign_ranks(dataset: BatchDataset, trainer: Trainer, *, trains: bool) -> None:
    """Lightning has made its process group and its mesh just before `setup`."""
    sampler = trainer.distributed_sampler_kwargs
    if not sampler and has_process_group():  # The group is the user's own.
        return
    own = Coordinates(sampler["rank"], sampler["num_replicas"]) if sampler else ALONE
    dataset._ranks.adopt(own)
    given = dataset._coordinates
    if not trains or given == own:
        return
    difference = (
        f"The BatchDataset is rank {given.rank} of {given.world_size}, and Lightning's data-parallel rank is "
        f"{own.rank} of {own.world_size}. Leave out rank, world_size, group and mesh"
    )
    if own.world_size < trainer.world_size:
        raise SpecError(f"{difference}: processes that share a model must get the same batches.")
    if given.world_size != own.world_size:
        _log.warning("%s, unless the module has a parallelism of its own.", difference)


class _Updates(Callback):
    """Follows Lightning through its optimizer steps."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._taken = 0  # Batches of the open update.
        self._weight = torch.tensor(1.0)
        self._weigher = LossWeigher()

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (name := type(trainer.datamodule).__qualname__) not in checkpoint:
            _log.warning(
                "The checkpoint holds no position of a %s, so the data starts again with its epoch. "
                "If the class had another name when it was saved, give it that name back.",
                name,
            )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Line up a resumed loop's counters with the position, which is always at the start of an update."""
        self._check(module)
        loop, place = trainer.fit_loop.epoch_loop, self._progress.place
        counters = loop.batch_progress
        if place.epoch == trainer.current_epoch and not place.position:
            # With no length to go by, Lightning would take the end of the last epoch for the end of this one.
            if loop.restarted_on_train_batch_end:
                counters.increment_completed()
            loop.reset_restart_stage()
            loop.restarting = False
        elif not counters.is_last_batch:
            counters.current.increment_by(-(counters.current.processed % trainer.accumulate_grad_batches))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        accumulation = trainer.accumulate_grad_batches
        update = self._progress.upcoming(
            min(accumulation, trainer.num_training_batches - index + self._taken)
        )
        fetched = update[self._taken]
        self._taken += 1
        if isinstance(batch, type(fetched)):
            batch.info = fetched.info  # A change of precision builds the batch anew.
        # Lightning takes the mean over ranks and over `accumulation` batches, even where fewer are left.
        ranks = self._progress.dataset._coordinates.world_size
        self._weight = own_count(fetched) * (accumulation * ranks / total_count(update))
        self._weigher.start(module, fetched)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: torch.Tensor) -> None:
        self._weigher.check(loss)
        weight = self._weight.to(loss.device)
        loss.register_hook(lambda gradient: (gradient * weight).to(gradient.dtype))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._weigher.stop()
        if not trainer.fit_loop._should_accumulate():
            self._commit()

    def on_exception(self, *_: Any) -> None:
        self._weigher.stop()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.fit_loop.epoch_loop._num_ready_batches_reached():  # Maybe at `limit_train_batches`.
            self._commit()
            self._progress.start_epoch(trainer.current_epoch + 1)
            trainer.should_stop |= self._progress.is_spent

    def _check(self, module: LightningModule) -> None:
        dataset = self._progress.dataset
        check_embedding(module, dataset, describe(dataset))
        if (seed := os.environ.get("PL_GLOBAL_SEED", "")).isdecimal() and not dataset._spec.seed:
            warn_of_unused_seed(dataset, "The seed of seed_everything", int(seed))

    def _commit(self) -> None:
        if self._taken:
            self._progress.commit(self._taken)
        self._taken = 0
