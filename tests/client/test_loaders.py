"""DataLoader and StatefulDataLoader, through a real server."""

import copy
import itertools
import multiprocessing
import os
import pickle
import threading
import time
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from batchwell import BatchDataset, BatchwellError, DataError, SpecError
from batchwell._connect import forks
from batchwell._receive import shared_memory
from batchwell._receive.shared_memory import SharedNote
from tests.faults.forks import Parent
from tests.support.small_job import epoch_of, plain, write_job

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total)")

FORKED = [
    {"num_workers": 0},
    {"num_workers": 1, "multiprocessing_context": "fork"},
    {"num_workers": 2, "multiprocessing_context": "fork"},
    {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
]
SPAWNED = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}


@pytest.fixture
def make(server, folder):
    job = write_job(folder)
    return lambda **keywords: BatchDataset(server.address, **job | keywords)


@pytest.mark.parametrize("workers", [*FORKED, SPAWNED])
def test_workers_change_no_batch_across_epochs_and_resume_only_once(make, workers):
    first, second = epoch_of(make(), 0), epoch_of(make(), 1)
    assert [batch["tensors"] for batch in first] != [batch["tensors"] for batch in second]
    loader = DataLoader(dataset := make(), batch_size=None, **workers)
    for epoch, expected in enumerate([first, second]):
        dataset.set_epoch(epoch)
        assert plain(loader) == expected
    dataset.load_state_dict(first[2]["state"])
    assert plain(loader) == first[3:]
    assert plain(loader) == first


@pytest.mark.parametrize("workers", FORKED)
def test_a_stateful_loader_resumes_exactly(make, workers):
    epochs = [epoch_of(make(), epoch) for epoch in (1, 2)]
    loader = StatefulDataLoader(make(), batch_size=None, **workers)
    loader.dataset.set_epoch(1)
    batches = iter(loader)
    states = [copy.deepcopy(loader.state_dict()), *(copy.deepcopy(loader.state_dict()) for _ in batches)]
    finished = loader.state_dict()

    def restored(state, *epochs):
        loader = StatefulDataLoader(make(), batch_size=None, **workers)
        loader.load_state_dict(copy.deepcopy(state))
        for epoch in epochs:
            if epoch:
                loader.dataset.set_epoch(epoch)
            yield plain(loader)

    for done in (0, 3, len(epochs[0])):
        assert list(restored(states[done], 1, 2)) == [epochs[0][done:], epochs[1]]
    assert list(restored(states[3], None, None)) == [epochs[0][3:], epochs[0]]
    for state in (states[-1], finished):
        assert list(restored(state, 2)) == [epochs[1]]


@pytest.mark.parametrize("workers", FORKED[:2])
def test_a_seek_beyond_a_stateful_loaders_state_holds(make, workers):
    whole, loader = epoch_of(make(), 0), StatefulDataLoader(make(), batch_size=None, **workers)
    list(itertools.islice(loader, 2))
    for step, start in {4: 4, 1: 2}.items():
        resumed = StatefulDataLoader(make(), batch_size=None, **workers)
        resumed.load_state_dict(copy.deepcopy(loader.state_dict()))
        resumed.dataset.seek(step)
        assert plain(resumed) == whole[start:]


def test_the_parent_of_a_worker_gives_no_stale_state(make):
    dataset = make()
    list(DataLoader(dataset, batch_size=None, **FORKED[1]))
    with pytest.raises(BatchwellError, match=r"batch\.info\.state"):
        dataset.state_dict()
    with pytest.raises(BatchwellError, match="num_workers=0"):
        dataset.stats()
    dataset.set_epoch(1)
    assert dataset.state_dict()["epoch"] == 1


def test_a_fresh_worker_notices_data_that_changed_since_the_last_epoch(make, folder):
    loader = DataLoader(make(), batch_size=None, **FORKED[1])
    list(loader)
    write_job(folder, records=41)
    loader.dataset.set_epoch(1)
    with pytest.raises(DataError, match="changed"):
        list(loader)


def test_workers_fork_while_the_parent_streams(make):
    expected, training = epoch_of(make(), 0), iter(make(repeat=True))
    begun = plain(itertools.islice(training, 2))
    assert plain(DataLoader(make(), batch_size=None, **FORKED[2])) == expected
    assert begun + plain(itertools.islice(training, 200)) == plain(itertools.islice(make(repeat=True), 202))


@pytest.mark.parametrize("workers", FORKED[:2])
def test_a_loader_that_would_batch_again_is_refused(make, workers):
    with pytest.raises(SpecError, match="batch_size=None"):
        list(DataLoader(make(), **workers))


def test_a_device_in_a_worker_is_refused(make):
    with pytest.raises(SpecError, match="num_workers=0"):
        list(DataLoader(make(device="meta"), batch_size=None, **FORKED[1]))


def test_copies_and_forked_ranks_each_resume_for_themselves(make):
    expected, dataset = epoch_of(make(), 0), make()
    dataset.load_state_dict(expected[2]["state"])

    def rank():
        assert plain(DataLoader(dataset, batch_size=None, **FORKED[1])) == expected[3:]

    process = multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    process.join()
    assert process.exitcode == 0
    for one in (copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset)), dataset):
        assert plain(one) == expected[3:]


def test_children_that_are_forked_while_threads_stream_get_their_batches(server, folder, caplog):
    """`make hang-test` forks 2,000 times. With channels left open, about one child in forty fails."""
    assert Parent(server.address, folder).fork(10) == {"fine": 10}
    assert "Lost" not in caplog.text


@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_fork_closes_an_open_stream_which_then_goes_on(make, server, prefetch):
    expected = plain(itertools.islice(make(repeat=True), 100))
    before = server.log.count("goes on from a position")
    got = plain(itertools.islice(batches := iter(make(repeat=True, prefetch=prefetch)), 2))
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    assert got + plain(itertools.islice(batches, 98)) == expected
    assert server.log.count("goes on from a position") == before + 1


def test_only_the_first_fork_after_an_epoch_waits_for_grpc(make, monkeypatch):
    waits = []

    def fork_a_while_after_an_epoch():
        list(make())
        time.sleep(0.3)
        with monkeypatch.context() as patch:
            patch.setattr(forks, "time", SimpleNamespace(monotonic=time.monotonic, sleep=waits.append))
            if not (child := os.fork()):
                os._exit(0)
        os.waitpid(child, 0)
        time.sleep(waits[-1])

    for _ in range(3):
        fork_a_while_after_an_epoch()
    assert waits[1:] == [0, 0]


def test_a_write_is_kept_when_another_thread_is_forking(monkeypatch):
    (note := SharedNote()).write({"epoch": 0})
    writer, write = threading.Thread(target=note.write, args=[{"epoch": 1}]), shared_memory._write

    def write_slowly(memory, text):
        if text == b'{"epoch": 0}':
            writer.start()
            writer.join(0.1)
        write(memory, text)

    monkeypatch.setattr(shared_memory, "_write", write_slowly)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    writer.join()
    assert note.read() == {"epoch": 1}
