import copy
import pickle

import pytest
import torch.distributed as dist
from accelerate.data_loader import IterableDatasetShard
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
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


def test_a_mesh_is_read_by_the_names_of_its_dimensions():
    def of(**sizes):
        return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def coordinates(mesh):
        return asked(lambda address: BatchDataset(address, mesh=mesh))

    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        assert coordinates(of(dp=4, tp=2)) == coordinates(of(dp=4, tp=2)["dp"]) == (2, 4)
        assert coordinates(of(pp=2, dp=4)) == (1, 4)
        assert coordinates(of(dp_replicate=2, cp=2, dp_shard=2)) == (3, 4)
        assert coordinates(of(tp=8)) == (0, 1)
        assert coordinates(init_device_mesh("cpu", (8,))) == (5, 8)
        for mesh, remedy in [
            (init_device_mesh("cpu", (4, 2)), "unnamed dimensions"),
            (of(dp=4, ep=2), 'dimension "ep"'),
            (of(dp=4, tp=2)["tp"], "Pass the whole mesh"),
            (lambda: None, "Make the mesh before"),
        ]:
            with pytest.raises(SpecError, match=remedy):
                coordinates(mesh)
    finally:
        dist.destroy_process_group()


def test_deepspeeds_tensor_groups_under_accelerate_share_a_rank(join_as_rank_3_of_4, monkeypatch):
    join_as_rank_3_of_4()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    monkeypatch.setitem(AcceleratorState._shared_state, "ds_device_mesh", mesh)
    assert asked(BatchDataset) == (1, 2)


def test_a_function_for_the_mesh_is_called_at_the_first_iteration(join_as_rank_3_of_4):
    def make(address):
        dataset = BatchDataset(address, mesh=lambda: mesh)
        join_as_rank_3_of_4()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return dataset

    assert asked(make) == (1, 2)


@pytest.mark.parametrize(
    ("variables", "coordinates"),
    [
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"}, (2, 3)),
        ({"SLURM_PROCID": "2"}, (2, 8)),
        ({"SLURM_PROCID": "0"}, (0, 1)),
    ],
    ids=["srun with fewer tasks than its job", "srun", "the batch script"],
)
def test_slurms_variables_are_used_with_a_warning(variables, coordinates, monkeypatch, caplog):
    for name, value in {"SLURM_NTASKS": "8", **variables}.items():
        monkeypatch.setenv(name, value)
    assert asked(BatchDataset) == coordinates
    assert "reads as rank {} of {}".format(*coordinates) in caplog.text
