import subprocess
import sys
from unittest import mock

import pytest

from batchwell._describe.spec import to_spec
from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.flags import _HELP
from tests.support.cli import output, run

FILE = """
data: a.jsonl
columns: {prompt: q, response: a}
tokenizer: gpt2
task:
  sft: {train_on: last, system: Hi}
max_length: 64
repeat: true
seed: 5
"""
FILED = {
    "data": "a.jsonl",
    "columns": {"prompt": "q", "response": "a"},
    "tokenizer": "gpt2",
    "task": {"sft": {"train_on": "last", "system": "Hi"}},
    "max_length": 64,
    "repeat": True,
    "seed": 5,
    "batch_size": 8,
}


@pytest.mark.parametrize("command", ["preview", "stats", "warm"])
def test_every_spec_keyword_is_a_flag_with_help(command):
    shown = output(command, "--help")
    for name in Spec.DESCRIPTOR.fields_by_name:
        assert f"--{name.replace('_', '-')} " in shown and _HELP[name] in shown


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("", {}),
        (
            "--seed 0 --no-repeat --no-shuffle --batch-size 2",
            {"seed": 0, "repeat": False, "shuffle": False, "batch_size": 2},
        ),
        (
            "--data b.csv --data c.csv --validation-share 0.1",
            {"data": ["b.csv", "c.csv"], "validation_share": 0.1},
        ),
        ("--columns response=1", {"columns": {"prompt": "q", "response": 1}}),
        ("--task sft --option system=a=b", {"task": {"sft": {"train_on": "last", "system": "a=b"}}}),
        ("--task mlm --option patterns.span=1", {"task": {"mlm": {"patterns": {"span": 1}}}}),
        ("--mixture web.weight=3 --mixture web.data=w", {"mixture": {"web": {"weight": 3, "data": "w"}}}),
    ],
)
def test_flags_override_the_file(tmp_path, flags, changes):
    (tmp_path / "spec.yaml").write_text(FILE)
    with mock.patch("batchwell_server.cli.warming.warm_cache") as warm_cache:
        output("warm", tmp_path / "spec.yaml", *flags.split(), server="127.0.0.1:1")
    assert warm_cache.call_args.args[1] == to_spec({"order": "streaming"} | FILED | changes)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (
            "--data a.jsonl --task sft",
            "no tokenizer, max_length. Name a spec file, or pass flags: --tokenizer",
        ),
        ("--columns question", "not KEY=VALUE"),
        ("--max-length -1", "Pass an integer from 0"),
        ("--data a.jsonl b.jsonl", "put the glob in quotes"),
        ("--data a.jsonl b.jsonl c.txt", "put the glob in quotes"),
    ],
)
def test_wrong_flags_get_a_remedy(words, cause):
    result = run("preview", *words.split())
    assert result.status == 1 and cause in result.err


def test_the_command_starts_without_what_only_these_three_need():
    code = "import sys, batchwell_server.cli.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"torch", "transformers", "jinja2", "yaml", "batchwell._connect.connection"} & set(
        loaded.split()
    ) == set()
