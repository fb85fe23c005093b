"""What users stored with a release opens in every later one, and resumes in the same order.

`states.json` holds, for each spec, a state from the third step of the second epoch and digests of the batches
around it. `python -m tests.stored.test_stored` adds the specs that it lacks. Never rewrite an entry: a
failure here means that users' checkpoints would break.
"""

import hashlib
import json
from itertools import islice

import pytest

from batchwell import BatchDataset
from batchwell_server.cli.spec_file import read_spec_file
from batchwell_server.tasks import TASKS
from tests.support.data import BERT, GPT2, SMOL, T5
from tests.support.jobs import LAYOUTS, content
from tests.support.stored import STORED, serving_a_copy

STATES = STORED / "states.json"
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
    "spec file": read_spec_file(STORED / "spec.yaml"),
}


def dataset_of(server, name):
    return BatchDataset(server.address, rank=1, world_size=2, **SPECS[name])


def second_epoch(server, name):
    dataset = dataset_of(server, name)
    dataset.set_epoch(1)
    return list(islice(dataset, PINNED_STEPS))


def digest_of(batches):
    return hashlib.sha256(" ".join(map(content, batches)).encode()).hexdigest()[:16]


def test_every_task_has_its_order_pinned():
    assert [task for task in TASKS if all(spec["task"] != task for spec in SPECS.values())] == []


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
