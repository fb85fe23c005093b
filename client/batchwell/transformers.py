"""`transformers.Trainer`, and trainers derived from it, on ready batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from batchwell._adapters.loss import total_count
from batchwell._adapters.trainer import refusals
from batchwell._adapters.trainer.evaluation import Evaluation
from batchwell._adapters.trainer.filler import gather_real_rows
from batchwell._adapters.trainer.input import TrainerInput
from batchwell._adapters.trainer.loss import WeighedLoss
from batchwell._adapters.trainer.parallelism import Parallelism
from batchwell._adapters.trainer.training import STATE_KEY, EpochLength, Training
from batchwell._batch import Batch
from batchwell._dataset import BatchDataset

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
    _metrics: Any
    # Settings that are refused unless a subclass makes them work.
    _batchwell_allows: tuple[str, ...] = ()
    _batchwell_training: Training | None = None
    _batchwell_evaluation: Evaluation | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        refusals.check_bases(cls, TrainerMixin)

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        refusals.check_arguments(positional, keywords, self._batchwell_allows)
        train = keywords.get("train_dataset")
        if isinstance(train, BatchDataset):
            keywords["train_dataset"] = self._stand_in()
        super().__init__(*positional, **keywords)
        if isinstance(train, BatchDataset):
            self.train_dataset = train
        for dataset in (train, keywords.get("eval_dataset")):
            if isinstance(dataset, BatchDataset):  # For a `count()` before training.
                dataset._ranks.adopt(Parallelism.of(self).coordinates)

    # Training.

    def _inner_training_loop(self, *positional: Any, **keywords: Any) -> Any:
        if not isinstance(self.train_dataset, BatchDataset):
            return self._base._inner_training_loop(*positional, **keywords)
        training = Training(self.train_dataset, self, keywords["resume_from_checkpoint"])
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
        updates, ranks = training.count_updates(), training.input.parallelism.coordinates.world_size
        rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks
        # An epoch is given room for all the updates, since `Training` ends it.
        batches = EpochLength(updates * args.gradient_accumulation_steps, training)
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
        if not (training := self._batchwell_training):
            return self._base.training_step(model, inputs, num_items_in_batch)
        prepared = training.input.prepare(inputs)
        scale = training.input.parallelism.averaged_over / num_items_in_batch
        with self._loss_of(inputs, training.input, scale), self._real_token_count(inputs):
            return self._base.training_step(model, prepared, num_items_in_batch)

    @contextmanager
    def _real_token_count(self, batch: Batch) -> Iterator[None]:
        """TRL's `num_tokens` would count the padding of packed rows, and filler."""
        before = getattr(self, "_total_train_tokens", None)
        yield
        if before is not None:
            self._total_train_tokens = before + batch.info.tokens
            self._metrics["train"]["num_tokens"] = [self._total_train_tokens]

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """Without a 2D mask, Trainer would tell padding by its id, which is often that of eos too."""
        counts_real = self._batchwell_training and self.args.include_num_input_tokens_seen == "non_padding"
        if counts_real and not getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            self.state.num_input_tokens_seen += inputs.info.tokens
        else:
            self._base._track_num_input_tokens(inputs)

    # Evaluation.

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own = self.eval_dataset
        dataset = own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = own if dataset is None else dataset
        if isinstance(dataset, BatchDataset):
            return Evaluation(dataset, self, by_source=True)
        return self._base.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, BatchDataset):
            return Evaluation(test_dataset, self)
        return self._base.get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return self._base.evaluation_loop(dataloader, *positional, **keywords)
        with (
            _replaced(self, _batchwell_evaluation=dataloader, gather_function=dataloader.gather),
            _replaced(self.args, per_device_eval_batch_size=dataloader.dataset._spec.batch_size),
        ):
            output = self._base.evaluation_loop(dataloader, *positional, **keywords)
        return dataloader.correct(output, keywords.get("metric_key_prefix", "eval"))

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *positional: Any, **keywords: Any
    ) -> Any:
        predict = self._base.prediction_step
        if not (evaluation := self._batchwell_evaluation):
            return predict(model, inputs, prediction_loss_only, *positional, **keywords)
        if not prediction_loss_only:
            refusals.refuse_cut_predictions(self)
        prepared = evaluation.input.prepare(inputs)
        with self._loss_of(inputs, evaluation.input, scale=None) as loss:
            outputs = predict(model, prepared, prediction_loss_only, *positional, **keywords)
        evaluation.add_loss(outputs[0], loss.count)
        return outputs

    # Both.

    @contextmanager
    def _loss_of(self, batch: Batch, source: TrainerInput, scale: float | None) -> Iterator[WeighedLoss]:
        """Weighs the loss of this batch, and turns off the trainer's own ways of doing that."""
        parallelism = source.parallelism
        loss = WeighedLoss(self, batch, scale, source.weigher, is_cut=parallelism.context_size > 1)
        gather = partial(gather_real_rows, batch=batch, is_first_peer=parallelism.is_first_peer)
        # Older releases of Trainer let accelerate divide the loss by the accumulation steps once more.
        gradients = self.accelerator.gradient_state
        with (
            _replaced(gradients, plugin_kwargs=gradients.plugin_kwargs | {"num_steps": 1}),
            _replaced(
                self, compute_loss=loss, loss_is_scaled_for_ga=True, current_gradient_accumulation_steps=1
            ),
            _replaced(self.args, average_tokens_across_devices=False),
            _replaced(self.accelerator, gather=gather),
        ):
            yield loss

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Trainer builds the batch anew, which would lose its info before `compute_loss`."""
        prepared = self._base._prepare_inputs(inputs)
        if isinstance(inputs, Batch) and isinstance(prepared, Batch):
            vars(prepared).update(vars(inputs))
        return prepared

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
