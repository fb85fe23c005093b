"""The trainer of sentence-transformers, on ready batches."""

from contextlib import ExitStack
from typing import Any

import datasets
import sentence_transformers
import torch

from batchwell._adapters.loss import real_rows, step_rows
from batchwell._dataset import BatchDataset
from batchwell.errors import SpecError
from batchwell.transformers import _STAND_IN, TrainerMixin, _replaced

__all__ = ["SentenceTransformerTrainer"]


class SentenceTransformerTrainer(TrainerMixin, sentence_transformers.SentenceTransformerTrainer):
    """For the task `embedding`. A `loss` that is a dict has one for each source of a mixture."""

    # Its arguments turn that on by themselves for several processes.
    _batchwell_allows = ("dataloader_drop_last",)

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        evaluated = keywords.get("eval_dataset")
        others = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
        has_batches = any(isinstance(one, BatchDataset) for one in others)
        losses = keywords.get("loss")
        is_ours = isinstance(keywords.get("train_dataset"), BatchDataset)
        # The constructor takes only the classes of `datasets`, and a dict of losses only with a dict.
        if has_batches:
            keywords["eval_dataset"] = self._stand_in()
        if is_ours and isinstance(losses, dict):
            keywords["loss"] = next(iter(losses.values()))
        super().__init__(*positional, **keywords)
        if has_batches:
            self.eval_dataset = evaluated
        if is_ours and isinstance(losses, dict):
            self.loss = {name: self.prepare_loss(loss, self.model) for name, loss in losses.items()}
        if is_ours and (self.args.prompts or self.args.router_mapping):
            raise SpecError(
                "prompts and router_mapping can't act on ready batches. Leave them out: the task has the "
                "options anchor_prefix and document_prefix."
            )

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **keywords: Any) -> Any:
        if not hasattr(inputs, "info"):
            return self._base.compute_loss(model, inputs, return_outputs, **keywords)
        if not real_rows(inputs):
            # Filler lacks the negatives and labels that a loss may need. Its rank only has to take the step.
            features, _ = self.collect_features(inputs)
            nothing = model(features[0])["sentence_embedding"].sum() * 0
            return (nothing, {}) if return_outputs else nothing
        with ExitStack() as settings:
            for loss in self._losses_that_cannot_gather(inputs):
                settings.enter_context(_replaced(loss, gather_across_devices=False))
            return self._base.compute_loss(model, inputs, return_outputs, **keywords)

    def _losses_that_cannot_gather(self, batch: Any) -> list[Any]:
        """Gathering needs as many rows on every rank, so in a short step each keeps to its own."""
        dataset = getattr(self._batchwell_evaluation, "dataset", self.train_dataset)
        if step_rows(batch) == dataset._spec.batch_size * dataset._coordinates.world_size:
            return []
        losses = self.loss.values() if isinstance(self.loss, dict) else [self.loss]
        modules = torch.nn.ModuleList(losses).modules()
        return [one for one in modules if getattr(one, "gather_across_devices", False)]

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        if isinstance(self.loss, dict) and hasattr(inputs, "info") and real_rows(inputs):
            source = inputs.info.origins[0].source
            if source not in self.loss:
                raise SpecError(f'loss has no entry for the source "{source}". Pass one for each source.')
            prepared["dataset_name"] = source
        return prepared

    def preprocess_dataset(self, dataset: Any = None, *positional: Any, **keywords: Any) -> Any:
        if isinstance(dataset, BatchDataset) or getattr(dataset, "column_names", None) == [_STAND_IN]:
            return dataset
        return self._base.preprocess_dataset(dataset, *positional, **keywords)

    def _stand_in(self) -> Any:
        return datasets.Dataset.from_list([{_STAND_IN: ""}])
