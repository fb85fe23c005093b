"""Epochs and saved states, through a real server."""

import itertools
import json
import re

import pytest
import torch.distributed.checkpoint as dcp

from batchwell import BatchDataset, SpecError
from tests.support.small_job import epoch_of, plain, write_job

START = {"version": 2, "epoch": 0, "step": 0, "position": "", "fingerprint": "{}"}


@pytest.fixture
def make(server, folder):
    job = write_job(folder)
    return lambda **keywords: BatchDataset(server.address, **job | keywords)


def test_the_state_is_flat_json_and_marks_the_last_batch_handed_out(make):
    dataset = make()
    assert dataset.vocab_size and dataset.state_dict() == START
    for step, batch in enumerate(dataset, 1):
        state = dataset.state_dict()
        assert state == batch.info.state == json.loads(json.dumps(state)) and state["step"] == step
        assert {key: type(state[key]) for key in state} == {key: type(START[key]) for key in START}
    assert step == 7


def test_a_loaded_state_holds_for_one_iteration_of_its_own_epoch(make):
    expected, dataset = epoch_of(make(), 1), make()
    dataset.load_state_dict(expected[2]["state"])
    dataset.set_epoch(1)
    iter(dataset)
    assert dataset.state_dict() == expected[2]["state"]
    assert plain(dataset) == expected[3:]
    assert plain(dataset) == expected
    dataset.load_state_dict(expected[2]["state"])
    assert epoch_of(dataset, 2) == epoch_of(make(), 2)


def test_a_state_after_the_last_batch_leaves_nothing_of_its_epoch(make):
    last, dataset = epoch_of(make(), 0)[-1]["state"], make()
    dataset.load_state_dict(last)
    assert plain(dataset) == [] and dataset.state_dict() == last
    assert epoch_of(dataset, 1) == epoch_of(make(), 1)


def test_a_state_before_any_batch_is_the_start_of_its_epoch(make):
    fresh, used = make(), make()
    list(used)
    for saver in (fresh, used):
        saver.set_epoch(4)
        dataset = make()
        dataset.load_state_dict(saver.state_dict())
        assert plain(dataset) == epoch_of(make(), 4)
    with pytest.raises(SpecError, match="seed"):
        make(seed=1).load_state_dict(used.state_dict())


def test_an_endless_stream_ignores_set_epoch_and_warns_when_it_starts_again(make, caplog):
    dataset = make(repeat=True)
    expected = plain(itertools.islice(dataset, 20))
    dataset.load_state_dict(expected[11]["state"])
    dataset.set_epoch(5)
    assert plain(itertools.islice(dataset, 8)) == expected[12:] and "starts the endless" not in caplog.text
    assert plain(itertools.islice(dataset, 2)) == expected[:2] and "starts the endless" in caplog.text


def test_a_state_of_another_spec_is_refused_at_once_and_changes_nothing(make):
    state, dataset = epoch_of(make(), 0)[2]["state"], make(max_length=32)
    with pytest.raises(SpecError, match="max_length"):
        dataset.load_state_dict(state)
    assert dataset.state_dict() == START and plain(dataset) == plain(make(max_length=32))


def test_a_lenient_load_keeps_the_sources_that_are_unchanged(make, folder):
    def mixed(**weights):
        mixture = {name: {"data": folder / "text.jsonl", "weight": one} for name, one in weights.items()}
        return make(data=None, mixture=mixture, repeat=True)

    before, after = mixed(a=1), mixed(a=1, b=1)
    seen = [origin for batch in itertools.islice(before, 3) for origin in batch.info.origins]
    with pytest.raises(SpecError):
        after.load_state_dict(before.state_dict())
    after.load_state_dict(before.state_dict(), strict=False)
    mixed(a=1, b=1).load_state_dict(after.state_dict())
    later = [origin for batch in itertools.islice(after, 9) for origin in batch.info.origins]
    assert len(set([*seen, *(origin for origin in later if origin.source == "a")][:40])) == 40


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_restores_the_dataset(make, tmp_path):
    saver, dataset = make(), make()
    list(itertools.islice(saver, 3))
    dcp.save({"data": saver}, checkpoint_id=tmp_path / "checkpoint")
    dcp.load({"data": dataset}, checkpoint_id=tmp_path / "checkpoint")
    assert plain(dataset) == plain(make())[3:]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"version": 3}, "version 3, and this batchwell reads up to 2. Upgrade"),
        (json.dumps(START), "not a dict"),
        ({"data": START}, 'has no "version"'),
        (START | {"epoch": -1}, '"epoch" is damaged'),
        (START | {"step": "3"}, '"step" is damaged'),
        (START | {"step": 3}, '"position" is damaged'),
        (START | {"position": "?"}, '"position" is damaged'),
        (START | {"position": "YQ=="}, '"fingerprint" is damaged'),
        (START | {"fingerprint": "{"}, '"fingerprint" is damaged'),
        (START | {"fingerprint": '{"a": 1}'}, '"fingerprint" is damaged'),
    ],
)
def test_a_state_that_cannot_be_read_is_refused(state, words):
    with pytest.raises(SpecError, match=re.escape(words)):
        BatchDataset("unix:/nowhere").load_state_dict(state)
