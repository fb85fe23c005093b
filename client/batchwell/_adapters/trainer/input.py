"""A dataset as one trainer reads it, in training or in an evaluation."""

from typing import Any

from batchwell._adapters.model import check_embedding, describe, warn_of_unused_seed
from batchwell._adapters.trainer.filler import without_filler_pairs
from batchwell._adapters.trainer.parallelism import Parallelism
from batchwell._adapters.trainer.refusals import check_settings
from batchwell._adapters.trainer.tasks import bare_model, check_pad_id, check_task
from batchwell._adapters.trainer.tokenizer import match_tokenizer
from batchwell._adapters.weighted_loss import LossWeigher
from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell._ranks.context_parallel import refuse_lost_masks

_DEFAULT_SEED = 42


class TrainerInput:
    """Creating one assigns the trainer's ranks to the dataset, and refuses an incompatible trainer."""

    def __init__(self, trainer: Any, dataset: BatchDataset, *, trains: bool) -> None:
        self.dataset = dataset
        self.parallelism = Parallelism.of(trainer)
        self.weigher = LossWeigher()
        self._trainer = trainer
        self._trains = trains
        self._has_checked_batch = self._has_checked_pad_id = False
        check_settings(trainer, dataset, trains=trains)
        self.parallelism.assign(dataset)
        refuse_lost_masks(dataset._spec)

    def check_model(self) -> None:
        """Check the trainer's tokenizer, embedding and seed against the dataset.

        This asks the server, so call it after loading any saved state, which decides the order.
        """
        trainer, dataset, trains = self._trainer, self.dataset, self._trains
        self._description = describe(dataset)
        warns = trains and trainer.is_world_process_zero()
        match_tokenizer(trainer, dataset._spec, self._description.tokenizer, trains=trains)
        check_embedding(trainer.model, dataset, self._description)
        args = trainer.args
        if warns and args.data_seed is not None:
            warn_of_unused_seed(dataset, "data_seed", args.data_seed)
        elif warns and args.seed != _DEFAULT_SEED and not dataset._spec.seed:
            warn_of_unused_seed(dataset, "The trainer's seed", args.seed)

    def prepare(self, batch: Batch) -> Batch:
        """Check the batch, and return it in the form that the trainer's own step receives."""
        if not self._has_checked_batch:
            task = self.dataset._spec.task.name
            check_task(self._trainer, batch, task, self._description, trains=self._trains)
            self.parallelism.check_batch(self._trainer, batch, task, self._description)
            self._has_checked_batch = True
        if not self._has_checked_pad_id:
            self._has_checked_pad_id = check_pad_id(bare_model(self._trainer), batch)
        if self.parallelism.context_size > 1:
            return self.parallelism.ready_to_cut(batch.to(self._trainer.args.device))
        return without_filler_pairs(batch)
