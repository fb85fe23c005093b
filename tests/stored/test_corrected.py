"""States that the first release saved over records which it misread.

`corrected.json` holds each state, with the records before and after it. It was written by running
`python -m tests.stored.test_corrected` with that release on the path, and is never rewritten.
"""

import json
from itertools import islice

import pytest

from batchwell import BatchDataset, SpecError
from tests.support.data import SMOL, T5, write_jsonl
from tests.support.stored import STORED, serving_a_copy

STATES = STORED / "corrected.json"
RECORDS = 30


def talk(at, **reply):
    return [
        {"role": "user", "content": f"What comes after {at}?"},
        {"role": "assistant", "content": f"It is {at + 1}."} | reply,
    ]


def plain(at):
    return {"messages": talk(at)}


# By name: a record, and what the warning says was misread. None: the tokens are as they were.
CASES = {
    "labels": (lambda at: plain(at) | {"label": at % 3 > 0}, "weights and labels"),
    "loss": (lambda at: {"messages": talk(at, loss=int(at % 3 > 0))}, "weights and labels"),
    "context": (lambda at: {"prompt": "Sum up.", "context": f"Page {at}.", "response": "Fine."}, "a context"),
    "reply": (lambda at: {"messages": [*talk(at), talk(at + 1)[0]], "response": "More."}, "a reply beside"),
    "ties": (lambda at: {"text": f"Rule {at}: " + "-" * (20 + at)}, "a Unigram tokenizer"),
    "metadata": (lambda at: plain(at) | {"id": at, "rationale": "Count on."}, None),
    "unprinted reasoning": (lambda at: plain(at) | {"reasoning": "Count on."}, None),
}


def dataset_of(server, name, records=None, **keywords):
    path = server.data_root / f"corrected {name}.jsonl"
    write_jsonl(path, records or map(CASES[name][0], range(RECORDS)))
    spec = {"tokenizer": SMOL, "task": "sft", "max_length": 128, "batch_size": 2, "shuffle_window": 1024}
    spec |= {"tokenizer": T5, "task": "causal"} if name == "ties" else {}
    return BatchDataset(server.address, data=path.name, **spec, **keywords)


def records_in(batches):
    return [origin.record for batch in batches for origin in batch.info.origins]


def resumed(server, name, records=None, **keywords):
    stored = json.loads(STATES.read_text())[name]
    dataset = dataset_of(server, name, records, **keywords)
    dataset.load_state_dict(stored["state"])
    return stored, records_in(dataset)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1]])
def test_a_window_that_is_read_differently_starts_again_with_the_reason(copy, caplog, name):
    stored, rest = resumed(copy, name)
    (warning,) = [one for one in caplog.messages if "has started again" in one]
    assert CASES[name][1] in warning
    whole = records_in(dataset_of(copy, name, order="legacy"))
    assert rest == whole[-len(rest) :] and len(rest) < len(whole)
    assert set(whole) <= {*stored["seen"], *rest}


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name][1]])
def test_a_window_whose_tokens_are_as_they_were_goes_on_exactly(copy, caplog, name):
    stored, rest = resumed(copy, name)
    assert rest == stored["rest"]
    assert len(caplog.messages) == 1 and "started again" not in caplog.text


@pytest.mark.parametrize(("name", "field"), [("metadata", "rationale"), ("labels", "label")])
def test_ignore_invalidates_no_state_and_gives_the_released_reading(copy, caplog, name, field):
    stored, rest = resumed(copy, name, ignore=[field])
    assert (rest, caplog.messages) == (stored["rest"], [])


def test_an_edit_of_equal_size_is_still_refused(copy):
    edited = json.loads(json.dumps(list(map(CASES["metadata"][0], range(RECORDS)))).replace("It is", "Is it"))
    with pytest.raises(SpecError, match="The data has changed"):
        resumed(copy, "metadata", edited)


def test_a_state_of_a_later_order_is_refused_after_an_edit_beside_a_correction(copy):
    records = list(map(CASES["context"][0], range(RECORDS)))
    state = next(iter(dataset_of(copy, "context", records))).info.state
    dataset = dataset_of(copy, "context", [one | {"response": "Good."} for one in records])
    # As for a file whose checksum doesn't show the edit.
    fingerprint = {key: value for key, value in json.loads(state["fingerprint"]).items() if key != "listing"}
    dataset.load_state_dict(state | {"fingerprint": json.dumps(fingerprint)})
    with pytest.raises(SpecError, match="The data has changed"):
        list(islice(dataset, 1))


if __name__ == "__main__":
    stored = json.loads(STATES.read_text()) if STATES.exists() else {}
    with serving_a_copy() as server:
        for name in [name for name in CASES if name not in stored]:
            batches = list(dataset_of(server, name))
            stored[name] = {
                "state": batches[8].info.state,
                "seen": records_in(batches[:9]),
                "rest": records_in(batches[9:]),
            }
    STATES.write_text(json.dumps(stored, indent=1) + "\n")
