"""As `test_version_2.py`, for the tasks that the first release did not have.

`python -m tests.stored.test_later_tasks` adds the specs that `later_tasks.json` lacks. Rewrite no entry.
"""

import json
from itertools import islice

import pytest

from batchwell import BatchDataset
from batchwell_server.tasks import TASKS
from tests.stored.test_stored import PINNED_STEPS, SAVED_STEPS, SMALL, digest_of
from tests.stored.test_stored import SPECS as RELEASED_SPECS
from tests.support.data import BERT, SMOL
from tests.support.stored import STORED, serving_a_copy

STATES = STORED / "later_tasks.json"
LABELLED = SMALL | {"data": "labelled.jsonl", "tokenizer": BERT}
SPECS = {
    "each reply": LABELLED | {"tokenizer": SMOL, "task": {"sft": {"train_on": "each"}}, "ignore": ["label"]},
    "kto": SMALL | {"data": "pairs.jsonl", "tokenizer": SMOL, "task": "kto"},
    "classification": LABELLED | {"task": "classification"},
    "token_classification": LABELLED | {"task": "token_classification"},
    "embedding": LABELLED | {"task": "embedding", "ignore": ["label"]},
}


def dataset_of(server, name):
    return BatchDataset(server.address, rank=1, world_size=2, **SPECS[name])


def second_epoch(server, name):
    dataset = dataset_of(server, name)
    dataset.set_epoch(1)
    return list(islice(dataset, PINNED_STEPS))


def test_every_task_is_pinned_here_or_with_the_first_release():
    specs = [*RELEASED_SPECS.values(), *SPECS.values()]
    assert [task for task in TASKS if all(spec["task"] != task for spec in specs)] == []


@pytest.mark.parametrize("name", SPECS)
def test_the_order_is_pinned_and_a_stored_state_resumes_in_it(copy, name):
    stored, dataset = json.loads(STATES.read_text())[name], dataset_of(copy, name)
    assert digest_of(second_epoch(copy, name)) == stored["whole"]
    dataset.load_state_dict(stored["state"])
    assert digest_of(islice(dataset, PINNED_STEPS - SAVED_STEPS)) == stored["rest"]


if __name__ == "__main__":
    stored = json.loads(STATES.read_text()) if STATES.exists() else {}
    with serving_a_copy() as server:
        for name in [name for name in SPECS if name not in stored]:
            batches = second_epoch(server, name)
            digests = {"whole": digest_of(batches), "rest": digest_of(batches[SAVED_STEPS:])}
            stored[name] = {"state": batches[SAVED_STEPS - 1].info.state, **digests}
    STATES.write_text(json.dumps(stored, indent=2) + "\n")
