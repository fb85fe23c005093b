"""Layouts arrange examples into rows. To add a layout, write one file and add one line to this table."""

from dataclasses import replace
from functools import partial
from typing import Any

from batchwell.errors import SpecError
from batchwell_server.core.spec import Spec, check_choice
from batchwell_server.layouts.bucket import arrange_by_length
from batchwell_server.layouts.concat import concat
from batchwell_server.layouts.layout import Layout
from batchwell_server.layouts.pack import pack
from batchwell_server.layouts.shifted import shifted_rows
from batchwell_server.layouts.tensor_keywords import check_tensor_keywords
from batchwell_server.tasks import TASKS
from batchwell_server.tasks.task import Task

LAYOUTS = {
    "pad": Layout(),
    "bucket": Layout(arrange=arrange_by_length),
    "pack": Layout(rows=pack, packed=True),
    "concat": Layout(rows=concat, packed=True, cuts=True),
}


def takes_whole_steps(spec: Spec) -> bool:
    """Whether a window chooses which of its rows share a step, so that each step must be from one source."""
    return LAYOUTS[spec.layout].arrange is not None or TASKS[spec.task].distinct_texts


def keeps_sources_apart(spec: Spec) -> bool:
    """Whether two sources may never share a step, so that each drops its last rows that fill no step."""
    return TASKS[spec.task].distinct_texts and len(spec.sources) > 1


def layouts_for(task: Task[Any]) -> dict[str, Layout]:
    return {
        name: adapted(layout, task.spec) for name, layout in LAYOUTS.items() if not _why_not(task, layout)
    }


def choose_layout(task: Task[Any]) -> Layout:
    """The spec's layout. It is refused if it conflicts with the task or with another keyword."""
    spec = task.spec
    check_choice("layout", spec.layout, LAYOUTS)
    layout = LAYOUTS[spec.layout]
    if reason := _why_not(task, layout):
        raise SpecError(
            f'The task {spec.task} can\'t use layout="{spec.layout}": {reason}. '
            f"Choose from: {', '.join(layouts_for(task))}."
        )
    if layout.packed and task.padding_side == "left":
        raise SpecError(f'Rows of layout="{spec.layout}" are padded at their end. Leave out padding_side.')
    if not (layout.packed or spec.isolate):
        raise SpecError(
            f'isolate=False lets the examples of a row see each other, but layout="{spec.layout}" puts one '
            'in each row. Leave out isolate, or pass layout="concat".'
        )
    check_tensor_keywords(task, layout)
    return adapted(layout, spec)


def adapted(layout: Layout, spec: Spec) -> Layout:
    """Return the layout, adjusted for the spec's keywords that affect its rows."""
    rows, shifted = layout.rows, spec.keys == "megatron"
    if rows is pack and spec.processor:
        rows = partial(pack, tight=True)
    if layout.packed and spec.align_examples > 1:
        rows = partial(rows, alignment=spec.align_examples)
    if shifted:
        rows = partial(rows, is_shifted=True) if layout.cuts else rows
        rows = partial(shifted_rows, rows_of=rows, cuts=layout.cuts, isolate=spec.isolate)
    return replace(layout, rows=rows, shifted=shifted)


def _why_not(task: Task[Any], layout: Layout) -> str:
    if layout.arrange and task.distinct_texts:
        return "it chooses the rows of a step itself, so that no text repeats"
    return (layout.packed and task.why_not_packed) or (layout.cuts and task.why_not_cut) or ""
