"""As `test_stored.py`, for the states of the orders "streaming" and "global".

`python -m tests.stored.test_version_2` adds the specs that `states_2.json` lacks. Never rewrite an entry.
"""

import json
from itertools import islice

import pytest

from batchwell import BatchDataset
from tests.stored.test_stored import PINNED_STEPS, SAVED_STEPS, SPECS, TEXT, digest_of
from tests.support.stored import STORED, serving_a_copy

STATES = STORED / "states_2.json"
# A mixture whose sources get windows of different sizes.
UNEQUAL = {"most": {"data": "text", "weight": 9}} | {
    name: {"data": "text/[b-e]*", "weight": 1} for name in "abc"
}
RAMP = {"after_tokens": 300, "weights": {"most": 1, "a": 0, "b": 2, "c": 3}, "ramp_tokens": 900}
STAGED = TEXT | {"data": None, "mixture": UNEQUAL, "repeat": True, "stages": [RAMP]}
FINITE = {"most": {"data": "text", "epochs": 1.5}, "few": {"data": "text/[b-e]*", "epochs": 0.3}}
FEWER_FILES = UNEQUAL | {"most": UNEQUAL["most"] | {"exclude": "b.jsonl.gz"}}
CHANGED = TEXT | {"data": None, "mixture": FEWER_FILES, "repeat": True, "layout": "concat"}
SPECS_2 = {
    **{f"streaming, {name}": spec for name, spec in SPECS.items()},
    **{f"global, {name}": SPECS[name] | {"order": "global"} for name in ("pad", "concat", "spec file")},
    "streaming, unequal": TEXT | {"data": None, "mixture": UNEQUAL, "repeat": True},
    "stages by rows": STAGED,
    "stages by tokens": STAGED | {"weight_by": "tokens"},
    "pinned files": TEXT | {"exclude": "a.jsonl"},
    "epochs": TEXT | {"data": None, "mixture": FINITE},
    "epochs in buckets": TEXT | {"data": None, "mixture": FINITE, "layout": "bucket"},
}


def dataset_of(server, name):
    return BatchDataset(server.address, rank=1, world_size=2, **SPECS_2[name])


def second_epoch(server, name):
    dataset = dataset_of(server, name)
    dataset.set_epoch(1)
    return list(islice(dataset, PINNED_STEPS))


@pytest.mark.parametrize("name", SPECS_2)
def test_the_order_is_pinned_and_a_stored_state_resumes_in_it(copy, name):
    stored, dataset = json.loads(STATES.read_text())[name], dataset_of(copy, name)
    assert digest_of(second_epoch(copy, name)) == stored["whole"]
    assert stored["state"]["version"] == 2
    dataset.load_state_dict(stored["state"])
    assert digest_of(islice(dataset, PINNED_STEPS - SAVED_STEPS)) == stored["rest"]


def changed_run(server):
    """A state with all that changes leave in one: a source taken out, other files, another max_length."""
    state = None
    for spec in (
        STAGED | {"stages": None, "layout": "concat", "max_length": 9},
        CHANGED | {"mixture": CHANGED["mixture"] | {"a": None}, "max_length": 11},
        CHANGED | {"mixture": CHANGED["mixture"] | {"a": None}},
    ):
        mixture = {name: source for name, source in spec["mixture"].items() if source}
        dataset = BatchDataset(server.address, **spec | {"mixture": mixture})
        if state:
            dataset.load_state_dict(state, strict=False)
        state = list(islice(dataset, 2))[-1].info.state
    return state


def after_changes(server, state):
    dataset = BatchDataset(server.address, **CHANGED)
    dataset.load_state_dict(state, allow=["sources"])
    return digest_of(islice(dataset, 100))


def test_the_state_of_a_run_that_was_changed_resumes(copy):
    stored = json.loads(STATES.read_text())["changed"]
    assert after_changes(copy, stored["state"]) == stored["rest"]


if __name__ == "__main__":
    stored = json.loads(STATES.read_text()) if STATES.exists() else {}
    with serving_a_copy() as server:
        for name in [name for name in SPECS_2 if name not in stored]:
            batches = second_epoch(server, name)
            digests = {"whole": digest_of(batches), "rest": digest_of(batches[SAVED_STEPS:])}
            stored[name] = {"state": batches[SAVED_STEPS - 1].info.state, **digests}
        if "changed" not in stored:
            stored["changed"] = {
                "state": (state := changed_run(server)),
                "rest": after_changes(server, state),
            }
    STATES.write_text(json.dumps(stored, indent=2) + "\n")
