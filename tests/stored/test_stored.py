"""What users stored with a release opens in every later one, and resumes in the same order.

`states.json` holds, for each spec, a state from the third step of the second epoch and digests of the batches
around it. `python -m tests.stored.test_stored` adds the specs that it lacks. Never rewrite an entry: a
failure here means that users' checkpoints would break.
"""

import hashlib
import json
import shutil
import tempfile
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest

from batchwell import BatchDataset
from batchwell_server.cli.spec_file import read_spec_file
from tests.support.data import BERT, GPT2, SMOL, T5
from tests.support.glm import save_glm_tokenizer
from tests.support.jobs import LAYOUTS, content
from tests.support.servers import Server

HERE = Path(__file__).parent
STATES = HERE / "states.json"
SAVED_STEPS, PINNED_STEPS = 3, 40

SMALL = {"max_length": 64, "batch_size": 2, "shuffle_window": 2048}
TEXT = SMALL | {"data": "text", "tokenizer": GPT2, "task": "causal"}
ANSWERS = SMALL | {"data": "answers.jsonl"}
SPECS = {
    **{layout: TEXT | {"layout": layout} for layout in LAYOUTS},
    "unshuffled": TEXT | {"shuffle": False},
    "one window": TEXT | {"shuffle_window": None},
    "sft": ANSWERS | {"tokenizer": SMOL, "task": "sft"},
    "glm": ANSWERS | {"tokenizer": "glm", "task": "glm", "max_length": 256},
    "glm_infill": TEXT | {"tokenizer": "glm", "task": "glm_infill", "max_length": 256},
    "prefix_lm": ANSWERS | {"tokenizer": GPT2, "task": "prefix_lm"},
    "mlm": TEXT | {"tokenizer": BERT, "task": "mlm"},
    "seq2seq": ANSWERS | {"tokenizer": T5, "task": "seq2seq"},
    "span_corruption": TEXT | {"tokenizer": T5, "task": "span_corruption"},
    "preference": SMALL | {"data": "pairs.jsonl", "tokenizer": SMOL, "task": "preference"},
    "spec file": read_spec_file(HERE / "spec.yaml"),
}


@contextmanager
def serving_a_copy():
    with tempfile.TemporaryDirectory() as scratch:
        root = shutil.copytree(HERE / "data", Path(scratch, "data"))
        save_glm_tokenizer(root / "glm")
        with Server(data_root=root) as server:
            yield server


@pytest.fixture(scope="module")
def copy():
    with serving_a_copy() as server:
        yield server


def dataset_of(server, name):
    return BatchDataset(server.address, rank=1, world_size=2, **SPECS[name])


def second_epoch(server, name):
    dataset = dataset_of(server, name)
    dataset.set_epoch(1)
    return list(islice(dataset, PINNED_STEPS))


def digest_of(batches):
    return hashlib.sha256(" ".join(map(content, batches)).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", SPECS)
def test_the_order_is_the_one_that_was_released(copy, name):
    assert digest_of(second_epoch(copy, name)) == json.loads(STATES.read_text())[name]["whole"]


@pytest.mark.parametrize("name", SPECS)
def test_a_released_state_resumes_on_a_copy_of_its_data(copy, name):
    stored, dataset = json.loads(STATES.read_text())[name], dataset_of(copy, name)
    dataset.load_state_dict(stored["state"])
    assert digest_of(islice(dataset, PINNED_STEPS - SAVED_STEPS)) == stored["rest"]


if __name__ == "__main__":
    stored = json.loads(STATES.read_text()) if STATES.exists() else {}
    with serving_a_copy() as server:
        for name in [name for name in SPECS if name not in stored]:
            batches = second_epoch(server, name)
            state = batches[SAVED_STEPS - 1].info.state
            stored[name] = {
                "state": state,
                "whole": digest_of(batches),
                "rest": digest_of(batches[SAVED_STEPS:]),
            }
    STATES.write_text(json.dumps(stored, indent=2) + "\n")
