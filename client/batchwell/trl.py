"""TRL's trainers for preferences, rewards and reinforcement learning, on ready batches."""

from typing import Any

import trl

from batchwell._adapters.trainer.prompts import PromptsMixin
from batchwell._dataset import BatchDataset
from batchwell.errors import SpecError
from batchwell.transformers import _STAND_IN, TrainerMixin

__all__ = ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer"]


class _StoredReference(TrainerMixin):
    """Under `precompute_ref_log_probs=True` no reference model is loaded: the records have its numbers."""

    _batchwell_allows = ("precompute_ref_log_probs",)
    _reference_keys: tuple[str, ...]

    def _precompute_ref_logps(self, dataset: Any, *positional: Any, **keywords: Any) -> Any:
        if isinstance(dataset, BatchDataset) or getattr(dataset, "column_names", None) == [_STAND_IN]:
            return dataset
        return self._base._precompute_ref_logps(dataset, *positional, **keywords)

    def _prepare_inputs(self, inputs: Any) -> Any:
        missing = [key for key in self._reference_keys if key not in inputs]
        if missing and self.args.precompute_ref_log_probs and hasattr(inputs, "info"):
            if origins := inputs.info.origins:
                records = ", ".join(f"{one.file} @{one.record}" for one in origins[:8])
                raise SpecError(
                    f"precompute_ref_log_probs=True reads {' and '.join(missing)} from each record, and "
                    f"not all of these have a number there: {records}. Add it, or leave the setting out."
                )
            # Filler has no weight, so any number will do.
            inputs.update(dict.fromkeys(missing, inputs.info.filler[:1].float()))
        return super()._prepare_inputs(inputs)


class DPOTrainer(_StoredReference, trl.DPOTrainer):
    """For the task `preference`."""

    _reference_keys = ("ref_chosen_logps", "ref_rejected_logps")


class KTOTrainer(_StoredReference, trl.KTOTrainer):
    """For the task `kto`."""

    _reference_keys = ("ref_logps",)

    def _prepare_inputs(self, inputs: Any) -> Any:
        if self.calculate_KL and hasattr(inputs, "info"):
            if self.args.precompute_ref_log_probs:
                raise SpecError(
                    "KTO's KL term pairs each prompt with another answer in every epoch, so a record "
                    "can't bring its log-probability. Leave out precompute_ref_log_probs, or pass "
                    'loss_type="apo_zero_unpaired".'
                )
            if "KL_input_ids" not in inputs:
                raise SpecError('This loss has a KL term. Leave out the task\'s option {"kl": False}.')
        return super()._prepare_inputs(inputs)


class RewardTrainer(TrainerMixin, trl.RewardTrainer):
    """For the task `preference`. A record's `margin` enters the loss."""


class GRPOTrainer(PromptsMixin, trl.GRPOTrainer):
    """For prompts, as `task={"sft": {"generate": True}}` gives them. Rewards get the `keep` columns."""
