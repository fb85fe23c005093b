"""Whether a model keeps the examples of a packed row apart."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from batchwell._batch import Batch
from batchwell.errors import SpecError

_REMEDY = (
    'Try dense_mask="float32" (or the model\'s own float type) and leave isolate on, then check again. '
    'If that fails too, use layout="bucket", which wastes as little and needs nothing of the model.'
)


def check_isolation(model: torch.nn.Module, batch: Batch) -> None:
    """Raise SpecError unless the model reads each example of a packed batch as it would read it alone.

    It takes four forward passes without gradients, and leaves the model as it was.
    """
    row, places = _fullest_row(batch)
    batch = batch.to(next(model.parameters()).device)
    # Without its pixels, an image's placeholders are tokens like any other.
    for key in ("labels", "shift_labels", "pixel_values", "pixel_attention_mask", "image_grid_thw"):
        batch.pop(key, None)
    with torch.no_grad(), _evaluating(model):
        packed = _outputs(model, batch, row)
        precision = _precision(model, packed)
        for changed, watched in ((places[::2], places[1::2]), (places[1::2], places[::2])):
            outputs = _outputs(model, _with_other_tokens(batch, row, changed), row)
            change = max(_difference(outputs[place], packed[place]) for place in watched)
            # The shapes are unchanged, so rounding errors can differ only through the routing to experts.
            if change > max(4 * precision, 1e-5):
                raise SpecError(
                    f"{type(model).__name__} lets packed examples see each other: its outputs for one "
                    f"moved by {change:.2%} when the tokens of its neighbours changed. {_REMEDY}"
                )
        change = _difference(_outputs(model, _alone(batch, row, places[-1]), 0), packed[places[-1]])
        if change > max(2 * precision**0.5, 0.01):
            raise SpecError(
                f"{type(model).__name__} reads an example differently in a packed row: its outputs are "
                f"{change:.2%} off those for the example alone. It may ignore position_ids. {_REMEDY}"
            )


def _fullest_row(batch: Batch) -> tuple[int, list[slice]]:
    """Return the row with the most examples, and the slice that each of them takes up."""
    if not isinstance(batch, Batch) or not hasattr(batch, "info"):
        raise SpecError("This batch has no info. Pass one as the dataset gave it: next(iter(dataset)).")
    if "input_ids" not in batch:
        raise SpecError("check_isolation calls a model as transformers does. Pass a batch without keys.")
    rows: dict[int, list[slice]] = defaultdict(list)
    for row, start, end in batch.info._contents.packed_spans(batch.info._index):
        rows[row].append(slice(start, end))
    if all(len(places) < 2 for places in rows.values()):
        raise SpecError(
            'No row of this batch holds two examples, so there is nothing to check. With layout="pack" or '
            '"concat", pass another batch; the other layouts need no check.'
        )
    return max(rows.items(), key=lambda item: len(item[1]))


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _outputs(model: torch.nn.Module, batch: Batch, row: int) -> torch.Tensor:
    """The logits or hidden states of that row."""
    outputs = model(**batch)
    if not isinstance(outputs, torch.Tensor):
        outputs = getattr(outputs, "logits", None) if hasattr(outputs, "logits") else outputs[0]
    if outputs.shape[:2] != batch["input_ids"].shape:
        raise SpecError(
            f"{type(model).__name__} gives outputs of shape {list(outputs.shape)}, not one for each token. "
            "Pass a language model, or the model's backbone."
        )
    if not outputs[row].isfinite().all():
        raise SpecError(f"{type(model).__name__} gives NaN or infinity for this batch. {_REMEDY}")
    row_outputs: torch.Tensor = outputs[row].clone()
    return row_outputs


def _precision(model: torch.nn.Module, outputs: torch.Tensor) -> float:
    """Return the machine epsilon of the least precise float type in use."""
    types = {one.dtype for one in (outputs, *model.parameters()) if one.is_floating_point()}
    return max(torch.finfo(dtype).eps for dtype in types)


def _with_other_tokens(batch: Batch, row: int, places: list[slice]) -> Batch:
    ids = batch["input_ids"].clone()
    for place in places:
        ids[row, place] = (ids[row, place] - 1).abs()
    return Batch(batch, input_ids=ids)


def _alone(batch: Batch, row: int, place: slice) -> Batch:
    alone = Batch(
        {key: batch[key][[row]][..., place] for key in ("input_ids", "position_ids") if key in batch}
    )
    if "mm_token_type_ids" in batch:  # Qwen's position_ids are [planes, rows, columns].
        alone["position_ids"] = batch["position_ids"][:, [row], place]
    if "attention_mask" in batch:
        alone["attention_mask"] = batch["attention_mask"][[row]][..., place, place]
    return alone


def _difference(outputs: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest change in any token's outputs, relative to the spread of those outputs."""
    outputs, expected = (one.float() - one.float().mean(-1, keepdim=True) for one in (outputs, expected))
    return float(((outputs - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max())
