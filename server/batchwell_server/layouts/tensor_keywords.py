"""Which tasks and layouts can take `shift_labels`, `align_examples`, `flatten` and `keys`."""

from typing import Any

from batchwell.errors import SpecError
from batchwell_server.layouts.layout import Layout
from batchwell_server.tasks.task import Task
from batchwell_server.tensors.grid import check_mask_size


def check_tensor_keywords(task: Task[Any], layout: Layout) -> None:
    spec = task.spec
    for_causal_models = {
        "shift_labels": spec.shift_labels,
        "align_examples": spec.align_examples > 1,
        'keys="megatron"': spec.keys == "megatron",
    }
    for keyword in (keyword for keyword, given in for_causal_models.items() if given):
        if not _predicts_next_tokens(task):
            raise SpecError(
                f"{keyword} is for causal models that are trained on the next token, and this {spec.task} "
                'task makes other batches. Leave it out, or use the task "causal" or "sft", without generate.'
            )
    if spec.flatten and task.why_not_packed:
        raise SpecError(f"The task {spec.task} can't use flatten: {task.why_not_packed}. Leave it out.")
    if task.padding_side == "left" and (spec.flatten or spec.keys == "megatron"):
        keyword = "flatten" if spec.flatten else 'keys="megatron"'
        raise SpecError(f"With {keyword}, rows are padded at their end. Leave out padding_side.")
    if spec.align_examples > 1:
        _check_alignment(task, layout)
    if spec.keys == "megatron" and spec.shift_labels:
        raise SpecError('With keys="megatron" the labels are shifted already. Leave out shift_labels.')
    if spec.dense_mask and (spec.dense_mask == "bool") != (spec.keys == "megatron"):
        raise SpecError(
            "Megatron's mask is bool, and True blocks. transformers needs an additive one. Pass "
            'dense_mask="bool" with keys="megatron", and a float type such as "float32" without it.'
        )
    if spec.dense_mask:
        # Only full rows have a known width here. Others may be far shorter, and are checked batch by batch.
        is_full = layout.packed or spec.keys == "megatron"
        check_mask_size(
            spec.batch_size, spec.max_length if is_full else spec.pad_to_multiple_of, spec.dense_mask
        )


def _predicts_next_tokens(task: Task[Any]) -> bool:
    """Whether it is plain next-token prediction. A task with its own tensors or mask is not."""
    kind = type(task)
    is_plain = kind.tensors is Task.tensors and kind.dense_mask is Task.dense_mask
    return is_plain and task.decoder and task.shifts and not task.generate


def _check_alignment(task: Task[Any], layout: Layout) -> None:
    spec = task.spec
    if not (layout.packed or spec.flatten):
        raise SpecError(
            f'align_examples pads the examples that share a row, but layout="{spec.layout}" puts one in each '
            'row. Pass pad_to_multiple_of in its place, or layout="pack", or flatten=True.'
        )
    if not spec.isolate:
        raise SpecError(
            "With isolate=False, examples would attend to the padding that align_examples puts between them. "
            "Leave out one of the two."
        )
    if spare := spec.max_length % spec.align_examples:
        raise SpecError(
            f"max_length={spec.max_length} is no multiple of align_examples={spec.align_examples}, so "
            f"padding would make rows too long. Pass max_length={spec.max_length - spare}."
        )
