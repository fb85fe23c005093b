"""`docs/tasks.md` says what a server does."""

import json
import re

import msgspec
import pytest
import torch
import yaml

from batchwell_server.core.spec import Spec
from batchwell_server.layouts import layouts_for
from batchwell_server.tasks import TASKS, make_task
from batchwell_server.tokenizer.vocabulary import Vocabulary
from tests.support.data import ROOT, reference
from tests.support.glm import GLM_TOKENS
from tests.support.tasks import batch_of

PAGE = (ROOT / "docs/tasks.md").read_text()
# An example with no records of its own has those of the one before.
EXAMPLE = re.compile(r"(?:```jsonl\n([^`]*)```\n)?```yaml\n([^`]*)```\n```text\n([^`]*)```")
WIDTH = 110


def examples():
    records = None
    for lines, spec, drawing in EXAMPLE.findall(PAGE):
        records = [json.loads(line) for line in lines.splitlines()] or records
        yield records, yaml.safe_load(spec), drawing


def draw(batch, spec):
    """Each tensor's rows under its name, in columns that line up. A wide drawing goes on below."""
    tokenizer, added = reference(spec["tokenizer"]), spec.get("added_tokens", [])
    names = {-100: "-"} | dict(enumerate(added, len(tokenizer)))
    lines, notes = [], []
    for key, value in batch.items():
        if not torch.is_tensor(value) or value.dim() == 1:
            notes.append(f"{key} = {value.tolist() if torch.is_tensor(value) else value}")
            continue
        for index, row in enumerate(value.flatten(0, -2).tolist()):
            if key == "labels" and spec["task"] == "token_classification":
                row = [names.get(tag, tag) for tag in row]
            elif key.endswith("input_ids") or (key == "labels" and not value.is_floating_point()):
                row = [names.get(token) or tokenizer.convert_ids_to_tokens(token) for token in row]
            elif value.dim() == 4:
                row = ["." if blocked else "#" for blocked in row]
            lines.append(["" if index else key, *map(str, row)])
    if batch.info.references:
        notes.append(f"info.references = {list(batch.info.references)}")
    return "\n".join([*align(lines), *notes]) + "\n"


def align(lines):
    widths = [
        max(len(line[at]) for line in lines if at < len(line)) + 2 for at in range(max(map(len, lines)))
    ]
    shown = max(count for count in range(2, len(widths) + 1) if sum(widths[:count]) <= WIDTH)
    yield from ("".join(map(str.ljust, line[:shown], widths)).rstrip() for line in lines)
    if shown < len(widths):
        yield ""
        yield from align([[line[0], *line[shown:]] for line in lines])


@pytest.mark.parametrize(("records", "spec", "drawing"), list(examples()), ids=lambda value: "")
def test_each_drawing_is_the_batch_that_a_server_gives(server, folder, records, spec, drawing):
    assert draw(batch_of(server, folder, records, **spec), spec) == drawing


@pytest.mark.parametrize("name", TASKS)
def test_each_task_has_an_example_and_its_true_options_layouts_and_cuts(name):
    tokens = {token: index for index, token in enumerate([*GLM_TOKENS, "<extra_id_0>"])}
    vocabulary = Vocabulary(
        name="any",
        content_digest="",
        behaviour_digest="",
        size=len(tokens),
        ids=tokens,
        added_ids=tokens,
        special_ids=frozenset(),
        special_tokens={"eos_token": "<eop>", "mask_token": "[MASK]"},
        prefix=(),
        suffix=(),
        chat_templates={"default": "{{ messages }}"},
        position_offset=0,
    )
    task = make_task(Spec(sources=(), tokenizer="any", task=name, max_length=64, batch_size=2), vocabulary)
    assert re.search(
        rf"\(#{name}\) .* \| {', '.join(layouts_for(task))} \| {', '.join(task.overlong_choices)} \|\n", PAGE
    )
    section = PAGE.partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    assert EXAMPLE.search(section)
    table = section.partition("| option |")[2].partition("\n\n")[0]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| ([^|]*)", table, re.MULTILINE)))
    assert sorted(documented) == sorted(field.name for field in msgspec.structs.fields(task.options))
