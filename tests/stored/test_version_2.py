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
SPECS_2 = {
    **{f"streaming, {name}": spec for name, spec in SPECS.items()},
    **{f"global, {name}": SPECS[name] | {"order": "global"} for name in ("pad", "concat", "spec file")},
    "streaming, unequal": TEXT | {"data": None, "mixture": UNEQUAL, "repeat": True},
    "stages by rows": STAGED,
    "stages by tokens": STAGED | {"weight_by": "tokens"},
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


if __name__ == "__main__":
    stored = json.loads(STATES.read_text()) if STATES.exists() else {}
    with serving_a_copy() as server:
        for name in [name for name in SPECS_2 if name not in stored]:
            batches = second_epoch(server, name)
            digests = {"whole": digest_of(batches), "rest": digest_of(batches[SAVED_STEPS:])}
            stored[name] = {"state": batches[SAVED_STEPS - 1].info.state, **digests}
    STATES.write_text(json.dumps(stored, indent=2) + "\n")
