"""Set-ups in which a trainer would silently do something else than what was asked."""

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
    "precompute_ref_log_probs": "the reference model then runs beside the trained one",
}


def check_bases(trainer: type, mixin: type) -> None:
    bases = trainer.__mro__
    if transformers.Trainer in bases[: bases.index(mixin)]:
        raise SpecError(f"TrainerMixin must come first: class {trainer.__name__}(TrainerMixin, ...).")


def check_arguments(positional: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Those of the trainer's constructor."""
    if not all(hasattr(transformers.Trainer, hook) for hook in _HOOKS):
        raise SpecError(
            f"batchwell can't steer the Trainer of transformers {transformers.__version__}. "
            'Install the release that it is tested with: pip install "transformers==5.27.*".'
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
        keywords = {}  # A collator or a formatter may be meant for those.
    for name, remedy in _SETTINGS.items():
        if keywords.get(name) or args.get(name):
            raise SpecError(f"{name} can't act on ready batches. Leave it out: {remedy}.")


def check_shape(trainer: Any, dataset: BatchDataset, setting: str) -> None:
    """That the trainer and the dataset agree on the rows of a batch and on the ranks."""
    args, rows = trainer.args, dataset._spec.batch_size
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
    if trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise SpecError(
            "Context and sequence parallelism would cut up the rows. Turn them off, or write the loop."
        )
    ranks = args.world_size // trainer.get_tp_size()
    if dataset._coordinates.world_size != ranks:
        raise SpecError(
            f"The BatchDataset has world_size {dataset._coordinates.world_size}, and the trainer has {ranks} "
            "data-parallel ranks. Leave out rank and world_size, or pass the data-parallel group."
        )
