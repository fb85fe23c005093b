"""The trainer of sentence-transformers, on ready batches."""

from typing import Any

import datasets
import sentence_transformers

from batchwell._dataset import BatchDataset
from batchwell.errors import SpecError
from batchwell.transformers import _STAND_IN, TrainerMixin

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

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        if isinstance(self.loss, dict) and hasattr(inputs, "info"):
            # Filler has no source, and no weight.
            source = next((origin.source for origin in inputs.info.origins), next(iter(self.loss)))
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
