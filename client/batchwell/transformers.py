"""`transformers.Trainer`, and trainers derived from it, on ready batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell._loss import own_count, total_count, weigh
from batchwell._trainer import refusals
from batchwell._trainer.evaluation import Evaluation
from batchwell._trainer.filler import gather_real_rows, without_filler_pairs
from batchwell._trainer.training import STATE_KEY, Training

__all__ = ["Trainer", "TrainerMixin"]

# The one column of the dataset that a constructor sees in place of a BatchDataset.
_STAND_IN = "batchwell"


class TrainerMixin:
    """Lets a trainer take a `BatchDataset` to train or evaluate on. Other datasets work as before.

    It comes first: `class MyTrainer(TrainerMixin, trl.SFTTrainer)`. The position is kept in the trainer's
    checkpoints. `compute_loss` gives the mean over its own batch, which is then weighed so that every label
    (or preference pair) of an optimizer step counts alike.
    """

    args: Any
    accelerator: Any
    callback_handler: Any
    compute_loss: Any
    eval_dataset: Any
    model: Any
    model_wrapped: Any
    state: Any
    train_dataset: Any
    _batchwell_training: Training | None = None
    _batchwell_evaluation: Evaluation | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        refusals.check_bases(cls, TrainerMixin)

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        refusals.check_arguments(positional, keywords)
        train = keywords.get("train_dataset")
        if isinstance(train, BatchDataset):
            keywords["train_dataset"] = self._stand_in()
        super().__init__(*positional, **keywords)
        if isinstance(train, BatchDataset):
            self.train_dataset = train

    # Training.

    def _inner_training_loop(self, *positional: Any, **keywords: Any) -> Any:
        if not isinstance(self.train_dataset, BatchDataset):
            return self._base._inner_training_loop(*positional, **keywords)
        refusals.check_shape(self, self.train_dataset, "per_device_train_batch_size")
        training = Training(self.train_dataset, self.args, keywords["resume_from_checkpoint"])
        if self.model_wrapped is self.model and self.accelerator.distributed_type.value.startswith("MULTI_"):
            # After an `evaluate()`, accelerate would take the model for wrapped, and ranks would drift apart.
            vars(self.model).pop("_is_accelerate_prepared", None)
        rows, handler = self.train_dataset._spec.batch_size, self.callback_handler
        handler.callbacks.insert(0, training)  # The others read the epoch that it sets.
        try:
            with (
                _replaced(self, _batchwell_training=training, _train_batch_size=rows),
                _replaced(self.args, per_device_train_batch_size=rows),
            ):
                return self._base._inner_training_loop(*positional, **keywords)
        finally:
            handler.callbacks.remove(training)

    def get_train_dataloader(self) -> Any:
        if self._batchwell_training:
            return self._batchwell_training.progress
        if isinstance(self.train_dataset, BatchDataset):
            return self.train_dataset
        return self._base.get_train_dataloader()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not (training := self._batchwell_training):
            return self._base.set_initial_training_values(args, dataloader)
        updates, rows = training.count_updates(), self._base.get_total_train_batch_size(args)
        # An epoch is given room for all the updates, since `Training` ends it.
        batches = updates * args.gradient_accumulation_steps
        return training.epochs, updates, updates * rows, updates * rows, rows, batches, updates

    def _init_training_state(self, *positional: Any, **keywords: Any) -> Any:
        skip = self._base._init_training_state(*positional, **keywords)
        return (self._batchwell_training.first_epoch(self.state), 0) if self._batchwell_training else skip

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(STATE_KEY, None)
        self._base._load_callback_state()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        if not (training := self._batchwell_training):
            return self._base.get_batch_samples(epoch_iterator, num_batches, device)
        update = training.take(epoch_iterator, num_batches)
        return update, total_count(update)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not self._batchwell_training:
            return self._base.training_step(model, inputs, num_items_in_batch)
        ranks = self.train_dataset._coordinates.world_size  # Gradients are averaged over them.
        count = own_count(inputs)
        with self._loss_of(inputs, count, weight=count * (ranks / num_items_in_batch)):
            return self._base.training_step(model, without_filler_pairs(inputs), num_items_in_batch)

    # Evaluation.

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own = self.eval_dataset
        dataset = own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = own if dataset is None else dataset
        if isinstance(dataset, BatchDataset):
            return Evaluation(dataset, self.accelerator)
        return self._base.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, BatchDataset):
            return Evaluation(test_dataset, self.accelerator)
        return self._base.get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return self._base.evaluation_loop(dataloader, *positional, **keywords)
        refusals.check_shape(self, dataloader.dataset, "per_device_eval_batch_size")
        with (
            _replaced(self, _batchwell_evaluation=dataloader, gather_function=dataloader.gather),
            _replaced(self.args, per_device_eval_batch_size=dataloader.dataset._spec.batch_size),
        ):
            output = self._base.evaluation_loop(dataloader, *positional, **keywords)
        return dataloader.correct(output, keywords.get("metric_key_prefix", "eval"))

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **keywords: Any) -> Any:
        if not (evaluation := self._batchwell_evaluation):
            return self._base.prediction_step(model, inputs, *positional, **keywords)
        count = own_count(inputs)
        with self._loss_of(inputs, count, weight=count.sign()):
            outputs = self._base.prediction_step(model, without_filler_pairs(inputs), *positional, **keywords)
        evaluation.add_loss(outputs[0], count)
        return outputs

    # Both.

    @contextmanager
    def _loss_of(self, batch: Batch, count: torch.Tensor, weight: torch.Tensor) -> Iterator[None]:
        """Makes the loss the batch's own mean times `weight`, even where a subclass computes it.

        Some models divide by `num_items_in_batch`, and some (T5, BERT) accept and ignore it. Given the
        batch's own count, all of them take its mean.
        """
        compute_mean = self.compute_loss
        divisor = count.clamp(min=1).to(self.args.device)

        def compute_loss(*positional: Any, **keywords: Any) -> Any:
            result = compute_mean(*positional, **keywords | {"num_items_in_batch": divisor})
            if isinstance(result, tuple):
                return weigh(result[0], weight), result[1]
            return weigh(result, weight)

        with (
            _replaced(
                self,
                compute_loss=compute_loss,
                loss_is_scaled_for_ga=True,
                current_gradient_accumulation_steps=1,
            ),
            _replaced(self.args, average_tokens_across_devices=False),
            _replaced(self.accelerator, gather=partial(gather_real_rows, batch=batch)),
        ):
            yield

    def _prepare_dataset(self, dataset: Any, *positional: Any, **keywords: Any) -> Any:
        """TRL tokenizes here."""
        if isinstance(dataset, BatchDataset) or getattr(dataset, "column_names", None) == [_STAND_IN]:
            return dataset
        return self._base._prepare_dataset(dataset, *positional, **keywords)

    def _stand_in(self) -> Any:
        """A record for the constructor to look at: it wants a length, and TRL's a `datasets.Dataset`."""
        records = [{_STAND_IN: 0}]
        if not hasattr(super(), "_prepare_dataset"):
            return records
        import datasets

        return datasets.Dataset.from_list(records)

    @property
    def _base(self) -> Any:
        return super()


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, for which `train_dataset` and `eval_dataset` may be a `BatchDataset`."""


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)
