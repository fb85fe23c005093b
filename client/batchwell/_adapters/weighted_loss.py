"""Apply a batch's loss weights: in a loop of your own, and to a model's own loss in the adapters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional as F

from batchwell._adapters.loss import NO_LABEL, total_count
from batchwell._batch import Batch
from batchwell.errors import SpecError

_OWN_LOSS = (
    "Compute the loss with batch.info.loss_weights yourself, as the weighted mean over the batch "
    "(docs/trainers.md), or leave the weights out."
)
# How far a model's own loss may be from the cross-entropy of its logits. Some compute it in bfloat16.
_TOLERANCE = 0.02


def weighted_loss(logits: torch.Tensor, batch: Batch, update: Iterable[Batch] | None = None) -> torch.Tensor:
    """This batch's share of the weighted mean cross-entropy over `update`, on all ranks.

    `update` holds the batches of one optimizer step. Default: this batch alone. The shares of all those
    batches on all ranks add up to the mean, so under DDP or FSDP multiply by the number of ranks.
    A batch with no loss weights has the weight 1 for each label.
    """
    if not isinstance(batch, Batch) or not hasattr(batch, "info"):
        raise SpecError("This batch has no info. Pass it as the dataset gave it, or after batch.to(device).")
    if "labels" not in batch or batch["labels"].ndim != 2 or logits.shape[:-1] != batch["labels"].shape:
        raise SpecError(
            f"weighted_loss needs a batch with a label for each token, and logits of that shape with the "
            f"vocabulary last. The logits are {list(logits.shape)}, and the batch has {', '.join(batch)}."
        )
    labels, weights = _targets(batch, batch.info.loss_weights)
    return (_token_losses(logits, labels) * weights.to(logits.device)).sum() / total_count(update or [batch])


def _targets(batch: Batch, weights: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The label that each position predicts, and its weight."""
    labels = batch["labels"]
    if "loss_mask" in batch:  # Megatron's keys, which are shifted and weighted already.
        return labels.masked_fill(batch["loss_mask"] == 0, NO_LABEL), batch["loss_mask"]
    weights = (labels != NO_LABEL).float() if weights is None else weights
    if not batch.info._contents.model_shifts:
        return labels, weights
    return F.pad(labels[:, 1:], (0, 1), value=NO_LABEL), F.pad(weights[:, 1:], (0, 1))


def _token_losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    flat_labels = labels.to(logits.device).flatten()
    return F.cross_entropy(logits.flatten(0, -2).float(), flat_labels, reduction="none").view(labels.shape)


class LossWeigher:
    """Turns a transformers model's own mean loss into the weighted mean, for one batch at a time.

    No such model takes weights, so a forward hook puts the weighted loss into its output. Whatever can't be
    weighed this way is refused: a loss that silently lacked its weights would train the wrong thing.
    """

    def __init__(self) -> None:
        self._hooks: list[Any] = []
        self._has_checked_model = False
        self._batch = Batch()
        # What the hook has put into the outputs for this batch.
        self._weighted: list[torch.Tensor] = []

    def start(self, module: torch.nn.Module, batch: Batch) -> None:
        """Hook the models in `module` to weight this batch's loss. Does nothing if it has no loss weights."""
        self.stop()
        weights = batch.info._loss_weights()
        if weights is None or "loss_mask" in batch:
            return
        self._batch, batch.info._weights_were_read = batch, False
        self._labels, weights = _targets(batch, weights)
        # Scale the weights to a mean of 1. Dividing the weighted sum by the number of labels then gives the
        # weighted mean.
        self._count = (self._labels != NO_LABEL).sum().clamp(min=1)
        self._weights = weights.to(self._count.device) * (self._count / (weights.sum().item() or 1))
        self._hooks = [
            model.register_forward_hook(self._weigh, with_kwargs=True, prepend=True)
            for model in _language_models(module)
        ]

    def check(self, loss: torch.Tensor) -> None:
        """Refuse a loss that lacks the weights, unless the user's code has read `info.loss_weights`."""
        if not self._batch or self._batch.info._weights_were_read:
            return
        if not (_depends_on(loss, self._weighted) if loss.requires_grad else self._weighted):
            raise SpecError(
                "The batch has loss weights, and they would be lost: the loss is not the one that a "
                f"transformers model returned for its labels. {_OWN_LOSS}"
            )

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._weighted, self._batch = [], [], Batch()

    def _weigh(self, model: Any, _: Any, keywords: dict[str, Any], output: Any) -> None:
        if not isinstance(output, dict) or output.get("loss") is None:
            return
        # TRL's fused head gives the labels' log-probabilities in place of logits.
        log_probs, logits = output.get("log_probs"), output.get("logits")
        if log_probs is not None and log_probs.shape in (self._labels.shape, self._labels[:, 1:].shape):
            losses = -log_probs
        elif logits is not None and logits.shape[:-1] == self._labels.shape:
            losses = _token_losses(logits, self._labels)
        else:
            raise SpecError(
                f"The batch has loss weights, and {type(model).__name__} gives no logits for its labels to "
                "apply them to, as with Liger's fused loss or prompt tuning. Turn that off, or leave the "
                "weights out."
            )
        weights = self._weights[:, : losses.shape[1]].to(losses.device)
        extra = output.get("aux_loss")
        extra = extra * _balancing_factor(model, keywords) if isinstance(extra, torch.Tensor) else 0
        count = self._count.to(losses.device)
        self._check_model(model, output["loss"] - extra, losses.sum() / count)
        output["loss"] = (losses * weights).sum() / count + extra
        self._weighted.append(output["loss"])
        if log_probs is not None:
            output["log_probs"] = -losses * weights
            self._weighted.append(output["log_probs"])

    def _check_model(self, model: Any, own: torch.Tensor, expected: torch.Tensor) -> None:
        """Check that the model's loss is plain cross-entropy. It runs once, since it waits for the device."""
        if self._has_checked_model or not (self._labels != NO_LABEL).any():
            return
        if abs(own.item() - expected.item()) > _TOLERANCE * max(expected.item(), 1):
            raise SpecError(
                f"The batch has loss weights, and the loss of {type(model).__name__} is not the mean "
                f"cross-entropy of its logits ({own.item():.3f} against {expected.item():.3f}). {_OWN_LOSS}"
            )
        self._has_checked_model = True


def _balancing_factor(model: Any, keywords: dict[str, Any]) -> float:
    """Return the coefficient of the load-balancing loss of a mixture of experts."""
    owners = (model, model.config.get_text_config())
    factors = (
        keywords.get("router_aux_loss_coef"),
        *(getattr(one, "router_aux_loss_coef", None) for one in owners),
    )
    return next((float(factor) for factor in factors if factor is not None), 0)


def _language_models(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost transformers models. PEFT's wrapper counts, as it bypasses the hooks of what it wraps."""
    if any(kind.__name__ in ("PreTrainedModel", "PeftModel") for kind in type(module).__mro__):
        return [module]
    return [model for child in module.children() for model in _language_models(child)]


def _depends_on(loss: torch.Tensor, tensors: list[torch.Tensor]) -> bool:
    """Whether `loss` was computed from any of `tensors`. Searches breadth first, as they are usually near."""
    wanted, seen = {tensor.grad_fn for tensor in tensors} - {None}, {loss.grad_fn}
    nodes = [loss.grad_fn]
    for node in nodes:
        if node in wanted:
            return True
        earlier = {one for one, _ in node.next_functions} - seen if node else set()
        seen |= earlier
        nodes += earlier
    return False
