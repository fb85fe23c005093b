"""Refuse set-ups in which a trainer would silently do something other than what was asked."""

from collections.abc import Mapping, Sequence
from typing import Any

import transformers

from batchwell._dataset import BatchDataset
from batchwell.errors import SpecError

_HOOKS = ("_init_training_state", "_run_epoch")
_DEFAULT_BATCH_SIZE = 8

# Settings of Trainer and TRL that can't act on ready batches, and what to do in their place.
_SETTINGS = {
    "data_collator": "the BatchDataset's task and layout make the batches",
    "formatting_func": 'pass the BatchDataset columns, or task={"sft": {"chat_template": ...}}',
    "chat_template_path": 'pass the BatchDataset task={"sft": {"chat_template": ...}}',
    "packing": 'pass the BatchDataset layout="pack"',
    "padding_free": 'pass the BatchDataset layout="pack"',
    "assistant_only_loss": 'task="sft" trains on the replies alone already',
    "dataloader_drop_last": 'pass the BatchDataset last_step="drop"',
    "auto_find_batch_size": "choose the BatchDataset's batch_size",
    "precompute_ref_log_probs": "the reference model then runs too. If the records have its numbers, use "
    "the trainer of batchwell.trl",
}


def check_bases(trainer: type, mixin: type) -> None:
    bases = trainer.__mro__
    if transformers.Trainer in bases[: bases.index(mixin)]:
        raise SpecError(f"TrainerMixin must come first: class {trainer.__name__}(TrainerMixin, ...).")


def check_arguments(positional: Sequence[Any], keywords: Mapping[str, Any], allowed: Sequence[str]) -> None:
    """Check the arguments of the trainer's constructor."""
    if not all(hasattr(transformers.Trainer, hook) for hook in _HOOKS):
        raise SpecError(
            f"batchwell can't steer the Trainer of transformers {transformers.__version__}. "
            'It is tested with releases 5.3 to 5.27: pip install "transformers>=5.3,<5.28".'
        )
    if any(isinstance(value, BatchDataset) for value in positional):
        raise SpecError("Pass a BatchDataset by name: train_dataset=... or eval_dataset=....")
    for name in ("train_dataset", "eval_dataset"):
        if isinstance(getattr(keywords.get(name), "dataset", None), BatchDataset):
            raise SpecError(f"{name} is a {type(keywords[name]).__name__}. Pass the BatchDataset itself.")
    if not isinstance(keywords.get("train_dataset"), BatchDataset):
        return
    given = (*positional, *keywords.values())
    settings = (vars(one) for one in given if isinstance(one, transformers.TrainingArguments))
    args: dict[str, Any] = next(settings, {})
    evaluated = keywords.get("eval_dataset")
    others = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
    if any(one is not None and not isinstance(one, BatchDataset) for one in others):
        keywords = {}  # A collator or a formatter may be meant for those other datasets.
    for name, remedy in _SETTINGS.items():
        if (keywords.get(name) or args.get(name)) and name not in allowed:
            raise SpecError(f"{name} can't act on ready batches. Leave it out: {remedy}.")


def check_settings(trainer: Any, dataset: BatchDataset, *, trains: bool) -> None:
    """Refuse settings under which the trainer would not use a batch's rows as the dataset makes them."""
    args, rows = trainer.args, dataset._spec.batch_size
    setting = "per_device_train_batch_size" if trains else "per_device_eval_batch_size"
    if getattr(args, setting) not in (rows, _DEFAULT_BATCH_SIZE):
        raise SpecError(
            f"{setting} is {getattr(args, setting)}, and the BatchDataset's batch_size is {rows}. "
            f"Leave {setting} out: the dataset makes the batches."
        )
    if args.eval_use_gather_object:
        raise SpecError("eval_use_gather_object would count filler rows. Leave it out.")
    if args.n_gpu > 1:
        raise SpecError(
            f"This process sees {args.n_gpu} GPUs, and DataParallel would cut up its batches. "
            f"Start a process for each: torchrun --nproc-per-node {args.n_gpu}."
        )
    if trainer.get_sp_size() > 1:
        raise SpecError(
            "DeepSpeed's sequence parallelism (sp_size) regroups the batches of several ranks, so the saved "
            "position and the count of labels would be wrong. Use cp_size in its place."
        )
    if trainer.compute_metrics and not args.prediction_loss_only:
        refuse_cut_predictions(trainer)


def refuse_cut_predictions(trainer: Any) -> None:
    if trainer.get_cp_size() > 1:
        raise SpecError(
            "Under context parallelism each process has the logits of only some pieces of a row, so "
            "compute_metrics and predict would get them out of line. Evaluate the loss alone, and predict in "
            "a run without cp_size."
        )
