"""Each mistake gets an error with its cause and its remedy, and the server goes on serving."""

import subprocess
import sys

import pytest

from batchwell import BatchDataset, DataError, SpecError
from tests.support.data import GPT2, write_jsonl


@pytest.fixture
def spec(server, folder):
    data = write_jsonl(folder / "good.jsonl", [{"text": "one two three"}] * 4)
    spec = {"data": data, "tokenizer": GPT2, "task": "causal", "max_length": 16, "batch_size": 2}
    yield spec
    assert len(list(BatchDataset(server.address, **spec))) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer": "openai-community/gpt2@no such revision"}, r"gpt2@no such revision"),
        ({"tokenizer": "./no-such-folder"}, r"no-such-folder"),
        ({"task": "casual"}, r'Unknown task "casual". Did you mean "causal"\? Choose from: .*sft'),
        ({"task": {"causal": {"train_on": "all"}}}, r'no options, but got "train_on"'),
        ({"task": {"sft": {"trainon": "all"}}}, r'Unknown sft option "trainon". Did you mean "train_on"'),
        ({"task": {"sft": {"generate": "yes"}}}, r"Expected `bool`, got `str` - at `generate`"),
        ({"task": "sft", "columns": {"prompt": "text", "response": "text"}}, r"no chat template. Use"),
        ({"layout": "packed"}, r'Unknown layout "packed". Did you mean "pack"'),
        ({"overlong": "cut"}, r"Choose from: truncate, truncate_left, split, drop"),
        ({"dense_mask": "int8"}, r"Choose from: float32"),
        ({"layout": "pack", "padding_side": "left"}, r"padded at their end. Leave out padding_side"),
        ({"isolate": False}, r'Leave out isolate, or pass layout="concat"'),
        ({"pad_to_multiple_of": 7}, r"Pass max_length=14"),
        ({"max_length": None}, r"no max_length. Pass one"),
        ({"batch_size": 0}, r"batch_size is 0. Pass a value from 1"),
        ({"batch_size": 10**8}, r"batch_size is 100000000. Pass a value from 1 to 4,194,304"),
        ({"pad_token_id": 50257}, r"Pass a value from 0 to 50,256"),
        ({"shuffle_window": 32}, r"shuffle_window \(in bytes\) is 32"),
        ({"split": "train"}, r"split and validation_share go together"),
        ({"data": None}, r"no data. Pass a path"),
        ({"mixture": {"a": {"data": "a", "weight": 1}}, "repeat": True}, r"Move it into the mixture"),
        ({"mixture": {"a": {"data": "a", "weight": 1}}, "data": None}, r"pass repeat=True"),
        (
            {"mixture": {"a": {"data": "a"}}, "data": None, "repeat": True},
            r'"a" has neither a weight nor epochs',
        ),
        ({"added_tokens": ["x" * 2_000_000]}, r"the limit is 1,048,576"),
    ],
)
def test_a_wrong_spec_is_refused(server, spec, change, message):
    with pytest.raises(SpecError, match=f"(?s){message}"):
        list(BatchDataset(server.address, **spec | change))


@pytest.mark.parametrize(
    ("lines", "change", "message"),
    [
        (None, {}, r"bad\.jsonl.*data root"),
        ("", {}, r"The dataset is empty: .*bad\.jsonl holds no record. Point data"),
        ("\n\n", {"repeat": True}, r"The dataset is empty"),
        ('{"text": "a b"}\n\n{"text": \n', {}, r'bad\.jsonl, line 3: .*on_error="skip"'),
        ('{"text": "a b"}\n', {"columns": {"text": "body"}}, r'bad\.jsonl.*"body".*"text"'),
        ('{"text": "a b c"}\n', {"max_length": 2, "overlong": "drop"}, r"dropped.overlong. Check"),
        ('{"text": "a b"}\n', {"where": "text == 'c'"}, r"skipped.filtered. Check where and transform"),
        (
            '{"text": "a b"}\n',
            {"split": "validation", "validation_share": 0.001},
            r"as skipped.other_split. Raise validation_share, to put more records into the validation split",
        ),
        (
            '{"text": "a b"}\n',
            {"split": "train", "validation_share": 0.999},
            r"as skipped.other_split. Lower validation_share, to put more records into the train split",
        ),
        (
            '{"text": "a b"}\n{"text": "c"}\n',
            {"where": "text != 'c'", "split": "validation", "validation_share": 0.001},
            r"Check where and transform against the data. Or raise validation_share",
        ),
    ],
)
def test_data_that_gives_no_batch_is_named(server, spec, folder, lines, change, message):
    if lines is not None:
        (folder / "bad.jsonl").write_text(lines)
    with pytest.raises(DataError, match=f"(?s){message}"):
        list(BatchDataset(server.address, **spec | change | {"data": str(folder / "bad.jsonl")}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 3}, "seed was not set and is now 3"),
        ({"max_length": 32}, "max_length was 16 and is now 32"),
        ({"tokenizer": "FacebookAI/roberta-base"}, "tokenizer was #"),
    ],
)
def test_a_state_from_another_spec_is_refused_by_name(server, spec, change, message):
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    with pytest.raises(SpecError, match=f"(?s){message}.*Change it back"):
        BatchDataset(server.address, **spec | change).load_state_dict(state)


def test_a_default_that_is_spelled_out_is_the_same_spec(server, spec):
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    defaults = {
        "overlong": "split",
        "layout": "pad",
        "padding_side": "right",
        "shuffle": True,
        "isolate": True,
    }
    resumed = BatchDataset(server.address, **spec | defaults)
    resumed.load_state_dict(state)
    assert [batch.info.step for batch in resumed] == [1]


@pytest.mark.parametrize("flag", ["--listen", "--metrics"])
def test_a_port_that_is_taken_is_named(server, spec, flag):
    command = [sys.executable, "-m", "batchwell_server", "serve", "--listen", "127.0.0.1:0"]
    result = subprocess.run([*command, flag, server.address], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert server.address in result.stderr.splitlines()[-1]
    assert f"another address with {flag}" in result.stderr.replace("Pass", "pass")
    assert "Traceback" not in result.stderr
