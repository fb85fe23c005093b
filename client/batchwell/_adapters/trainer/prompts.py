"""Prompts from a `BatchDataset` for TRL's GRPO trainer, which wants records and no tensors."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from transformers import TrainerCallback, TrainerState

from batchwell._adapters.model import describe
from batchwell._adapters.trainer.tokenizer import match_tokenizer
from batchwell._adapters.trainer.training import STATE_KEY
from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell._ranks.ranks import ALONE
from batchwell.errors import SpecError

# Each of these arguments makes the trainer render prompts by itself.
_OWN_RENDERING = ("tools", "environment_factory", "rollout_func")
_RESERVED_COLUMNS = {"completion", "completion_ids", "prompt_ids", "reference"}


class PromptsMixin:
    """Every process reads all prompts of a generation and takes its share of them.

    The group of completions for one prompt may span several processes.
    """

    args: Any
    callback_handler: Any
    model: Any
    state: Any
    train_dataset: Any
    _batchwell_groups: "Groups | None" = None
    _batchwell_ids: list[list[int]] | None = None

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        if any(isinstance(value, BatchDataset) for value in (*positional, keywords.get("eval_dataset"))):
            raise SpecError(
                "GRPOTrainer takes a BatchDataset only as train_dataset=..., and not to evaluate."
            )
        if isinstance(train := keywords.get("train_dataset"), BatchDataset):
            if given := [name for name in _OWN_RENDERING if keywords.get(name)]:
                raise SpecError(
                    f"With {given[0]}, GRPOTrainer renders prompts itself. Pass a datasets.Dataset."
                )
            if train._spec.HasField("processor"):
                raise SpecError(
                    "GRPOTrainer takes only the ids of a BatchDataset's prompts, so the model would not see "
                    "their images. Pass a datasets.Dataset, or leave out processor."
                )
            # The constructor needs a sample prompt. If that is a chat, it makes the end of a turn stop a
            # completion.
            is_chat = dict(train._spec.task.options.items()).get("chat_template") is not False
            prompt = [{"role": "user", "content": ""}] if is_chat else ""
            keywords["train_dataset"] = datasets.Dataset.from_list([{"prompt": prompt}])
        super().__init__(*positional, **keywords)
        if isinstance(train, BatchDataset):
            self.train_dataset = train
            _check(train, self.args)

    def _inner_training_loop(self, *positional: Any, **keywords: Any) -> Any:
        if not isinstance(self.train_dataset, BatchDataset):
            return self._base._inner_training_loop(*positional, **keywords)
        groups = self._batchwell_groups = Groups(self.train_dataset, self, keywords["resume_from_checkpoint"])
        self.callback_handler.callbacks.insert(0, groups)
        try:
            return self._base._inner_training_loop(*positional, **keywords)
        finally:
            self.callback_handler.callbacks.remove(groups)
            self._batchwell_groups = None

    def get_train_dataloader(self) -> Any:
        return self._batchwell_groups or self._base.get_train_dataloader()

    def _init_training_state(self, *positional: Any, **keywords: Any) -> Any:
        """Return the epoch to start in and the batches to skip. A stream resumes, so it skips none."""
        skip = self._base._init_training_state(*positional, **keywords)
        is_done = self.state.global_step >= self.args.max_steps
        return (sys.maxsize * is_done, 0) if self._batchwell_groups else skip

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(STATE_KEY, None)
        self._base._load_callback_state()

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        is_ours = self._batchwell_groups and self.model.training
        self._batchwell_ids = [list(row["prompt_ids"]) for row in inputs] if is_ours else None
        return self._base._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if self._batchwell_ids is None:
            return self._base._tokenize_prompts(prompts)
        # What follows the ids says that there are no images, in a form that differs between releases of TRL.
        _, *no_images = self._base._tokenize_prompts(["text"])
        return self._batchwell_ids, *no_images

    @property
    def _base(self) -> Any:
        return super()


class Groups(TrainerCallback):
    """The loader for GRPO. Like TRL's own, it repeats a generation's records for each step that uses them."""

    def __init__(self, dataset: BatchDataset, trainer: Any, checkpoint: str | None) -> None:
        args = trainer.args
        self._dataset, self._args, self._tokenizer = dataset, args, trainer.processing_class
        self._uses = args.num_iterations * args.steps_per_generation
        # How many times the records that follow `_place` have been yielded.
        self._used = 0
        dataset._ranks.adopt(ALONE)
        if checkpoint and not args.ignore_data_skip:
            state = TrainerState.load_from_json(str(Path(checkpoint, "trainer_state.json")))
            if not (saved := state.stateful_callbacks.get(STATE_KEY)):
                raise SpecError(
                    f"{checkpoint} holds no position of a BatchDataset, so another trainer saved it. "
                    "Pass ignore_data_skip=True to start the prompts again."
                )
            dataset.load_state_dict(saved["state"])
            self._used = state.global_step * args.gradient_accumulation_steps % self._uses
        match_tokenizer(trainer, dataset._spec, describe(dataset).tokenizer, trains=True)
        self._place = dataset._cursor.start.to_dict()

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        for batch in self._dataset:
            records = self._share_of(batch)
            for used in range(self._used + 1, self._uses + 1):
                self._used = used % self._uses
                if not self._used:
                    self._place = batch.info.state
                yield [dict(record) for record in records]

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        state.stateful_callbacks[STATE_KEY] = {"state": self._place}

    def _share_of(self, batch: Batch) -> list[dict[str, Any]]:
        args, columns, references = self._args, batch.info.columns, batch.info.references
        if not references or batch["attention_mask"].ndim != 2:
            raise SpecError(
                'GRPOTrainer takes prompts. Pass the BatchDataset task={"sft": {"generate": True}}.'
            )
        if taken := sorted(_RESERVED_COLUMNS & columns.keys()):
            raise SpecError(f'keep has "{taken[0]}", a name that the trainer uses itself. Leave it out.')
        rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        prompts = [
            {"prompt": self._tokenizer.decode(ids), "prompt_ids": ids, "reference": references[row]}
            | {name: values[row] for name, values in columns.items()}
            for row, ids in enumerate(padded[real].tolist() for padded, real in rows)
        ]
        share = args.generation_batch_size // args.world_size
        first = share * args.process_index
        return [prompts[at // args.num_generations] for at in range(first, first + share)]


def _check(dataset: BatchDataset, args: Any) -> None:
    prompts = args.generation_batch_size // args.num_generations
    if dataset._spec.batch_size != prompts:
        raise SpecError(
            f"A generation has {args.generation_batch_size} completions over all processes, in groups of "
            f"{args.num_generations}. Pass the BatchDataset batch_size={prompts}, the number of its prompts."
        )
    if dataset._ranks.given() not in (None, ALONE):
        raise SpecError("Every process reads all prompts. Leave out rank, world_size, group and mesh.")
    if not dataset._spec.repeat or args.max_steps <= 0:
        raise SpecError(
            "Every generation must be full. Pass the BatchDataset repeat=True, and set max_steps."
        )
    if args.chat_template_kwargs:
        raise SpecError(
            "chat_template_kwargs can't act on ready prompts. Pass them as the option template_args."
        )
