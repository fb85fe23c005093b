import copy
import pickle

import pytest
import torch.distributed as dist
from accelerate.data_loader import IterableDatasetShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from batchwell import BatchDataset, SpecError
from tests.support.scripted import Scripted, counting


def asked(make):
    with Scripted(counting(1)) as server:
        list(make(server.address))
    return server.requests[0].rank, server.requests[0].world_size


@pytest.fixture
def join_as_rank_3_of_4():
    yield lambda: dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    dist.destroy_process_group()


def test_coordinates_are_given_or_from_the_environment_or_zero_of_one(monkeypatch):
    assert asked(BatchDataset) == (0, 1)
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(SpecError, match="RANK=None and WORLD_SIZE='8'"):
        asked(BatchDataset)
    monkeypatch.setenv("RANK", "5")
    assert asked(BatchDataset) == (5, 8)
    assert asked(lambda address: BatchDataset(address, rank=1, world_size=2)) == (1, 2)


def test_a_process_group_that_starts_after_construction_decides(join_as_rank_3_of_4, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "9")

    def make(address):
        dataset = copy.deepcopy(BatchDataset(address))
        join_as_rank_3_of_4()
        return dataset

    assert asked(make) == (3, 4)
    assert asked(lambda address: BatchDataset(address, group=dist.new_group([1, 3]))) == (1, 2)


def test_a_spawned_worker_gets_the_coordinates_of_its_parents_process_group():
    def make(address):
        dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
        pickled = pickle.dumps(BatchDataset(address))
        dist.destroy_process_group()
        return pickle.loads(pickled)

    assert asked(make) == (1, 2)


def test_a_second_sharding_is_refused():
    dataset = BatchDataset("unix:/nowhere", rank=0, world_size=2)
    with pytest.raises(SpecError, match=r"out of accelerator\.prepare"):
        list(IterableDatasetShard(dataset, num_processes=2))
