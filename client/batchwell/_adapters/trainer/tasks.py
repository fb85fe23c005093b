"""Check that a trainer and its model can read a batch, judging by its keys and not by the task's name."""

import reprlib
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell.errors import SpecError
from batchwell.v1.service_pb2 import DecodeResponse


class Needs(NamedTuple):
    task: str  # A task that makes such batches. The error suggests it.
    keys: tuple[str, ...]
    # Keys that show that a batch is for another task, although it has the required keys.
    foreign_keys: tuple[str, ...] = ()


# By the name of the trainer's class, or of a base class.
NEEDS = {
    "DPOTrainer": Needs("preference", ("input_ids", "completion_mask"), ("label",)),
    "RewardTrainer": Needs("preference", ("input_ids", "completion_mask"), ("label",)),
    "KTOTrainer": Needs("kto", ("input_ids", "completion_mask", "label")),
    "SentenceTransformerTrainer": Needs("embedding", ("anchor_input_ids",)),
}
# These trainers use the model's own loss, unless a subclass overrides `compute_loss`.
_PLAIN_TRAINERS = ("Trainer", "SFTTrainer")


def check_task(trainer: Any, batch: Batch, task: str, description: DecodeResponse, *, trains: bool) -> None:
    bases = [base for base in type(trainer).__mro__ if _is_library(base)]
    got = f'The batches of task="{task}" have {", ".join(batch)}'
    if named := next((base.__name__ for base in bases if base.__name__ in NEEDS), None):
        needs = NEEDS[named]
        if not set(needs.keys) <= batch.keys() or batch.keys() & set(needs.foreign_keys):
            raise SpecError(
                f'{got}, which {named} can\'t train on. Pass the BatchDataset task="{needs.task}".'
            )
        return
    computing = next(base for base in type(trainer).__mro__ if "compute_loss" in vars(base))
    if not (computing in bases and computing.__name__ in _PLAIN_TRAINERS) or trainer.compute_loss_func:
        return
    model = bare_model(trainer)
    if not isinstance(model, transformers.PreTrainedModel):
        return
    if "loss_mask" in batch and "input_ids" not in batch:
        raise SpecError(f"{got}, which a transformers model can't read. Leave out keys.")
    if trains and trainer.label_names and not batch.keys() & set(trainer.label_names):
        remedy = "Use TRL's trainer for that task" if "completion_mask" in batch else "Leave out generate"
        raise SpecError(
            f"{got}, and {computing.__name__} needs {trainer.label_names[0]} to train. {remedy}, or choose a "
            'task with labels, such as "sft".'
        )
    if description.label_names and "labels" in batch:
        _check_labels(model.config, list(description.label_names))
        if not trains and isinstance(trainer.train_dataset, BatchDataset):
            _check_same_labels(trainer.train_dataset.label_names, list(description.label_names))
    if "labels" in batch and (objective := _other_objective(model, batch, description)):
        raise SpecError(
            f'{type(model).__name__} reads labels differently than task="{task}" makes them, and would learn '
            f"the wrong thing. Pass the BatchDataset {objective}, or load another kind of model."
        )


def bare_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # Inside PEFT's wrapper.


def check_pad_id(model: Any, batch: Batch) -> bool:
    """Check that a decoder that classifies has the same pad id as the batches.

    Such a model reads the last token of a row that is not its own pad id. Returns False if the check has to
    be repeated, because this batch has no right padding to compare.
    """
    classifiers = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if _is_subclassed(model) or not _is_among(model, classifiers):
        return True
    config, mask = model.config, batch.get("attention_mask")
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    own = getattr(config.get_text_config(), "pad_token_id", None)
    if is_encoder or config.is_encoder_decoder or own is None or mask is None or mask.ndim != 2:
        return True
    pads = batch["input_ids"][:, -1][mask[:, -1] == 0].tolist()
    if pads and pads[0] != own:
        raise SpecError(
            f"{type(model).__name__} finds a row's end by the pad_token_id of its config, {own}, and the "
            f"batches are padded with {pads[0]}, so it would score a pad. Load the model with "
            f"pad_token_id={pads[0]}, or pass the BatchDataset pad_token_id={own}."
        )
    return bool(pads)


def _check_same_labels(trained: list[str], names: list[str]) -> None:
    """Compare with the training labels. A model loaded with only `num_labels` has no names to check."""
    if trained != names and not set(trained).isdisjoint(names):
        raise SpecError(
            f"train_dataset has the labels {reprlib.repr(trained)}, and this dataset {reprlib.repr(names)}, "
            'so their ids differ. Pass it the option {"labels": train.label_names}.'
        )


def _check_labels(config: Any, names: list[str]) -> None:
    """Two datasets that each find their own labels can give one name different ids."""
    own = [str(name) for _, name in sorted(config.id2label.items())]
    if len(own) != len(names) or (own != names and not set(own).isdisjoint(names)):
        raise SpecError(
            f"The model has the {len(own)} labels {reprlib.repr(own)}, and the BatchDataset the {len(names)} "
            f"labels {reprlib.repr(names)}. Load the model with **train.label_config, and pass the other "
            'datasets the option {"labels": train.label_names}.'
        )


def _other_objective(model: Any, batch: Batch, description: DecodeResponse) -> str:
    """Name the tasks that the model is made for if the batch clearly fits none of them, or return ""."""
    if _is_subclassed(model):
        return ""
    if _is_among(model, modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES):
        per_token = batch["labels"].ndim == 2 and not batch["labels"].is_floating_point()
        return "a task with one label for each example" * per_token
    if model.config.is_encoder_decoder:
        return 'task="seq2seq" or "span_corruption"' * description.model_shifts
    if _is_among(model, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return 'task="mlm"' * (description.model_shifts or description.separate_labels)
    if _is_among(model, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        return 'task="sft" or "causal"' * (not description.model_shifts)
    return ""


def _is_subclassed(model: Any) -> bool:
    """Whether the model is a subclass from outside the libraries, and so may be made for another task.

    A decoder that attends in both directions is an example. FSDP also makes a subclass, which doesn't count.
    """
    bases = [base for base in type(model).__mro__ if issubclass(base, transformers.PreTrainedModel)]
    return not all(_is_library(base) or base.__module__.startswith("torch.") for base in bases)


def _is_among(model: Any, models: dict[str, Any]) -> bool:
    names = {base.__name__ for base in type(model).__mro__}
    return not names.isdisjoint(name for name in models.values() if isinstance(name, str))


def _is_library(base: type) -> bool:
    return base.__module__.partition(".")[0] in ("transformers", "trl", "sentence_transformers")
