"""The orders' names on the wire, and servers and states of the first release. `make upgrade-test` runs it."""

import grpc
import pytest

from batchwell import BatchDataset, SpecError
from batchwell._describe.spec import to_spec
from batchwell.v1.service_pb2 import ResolveRequest
from batchwell.v1.service_pb2_grpc import BatchServiceStub
from tests.support.scripted import Scripted, counting, numbers
from tests.support.small_job import epoch_of, plain, write_job


def test_a_server_that_would_ignore_the_order_is_refused_or_passed_over():
    with Scripted(counting(3), is_current=False) as old, Scripted(counting(3)) as new:
        with pytest.raises(
            SpecError, match=r'first release, and would ignore order. Upgrade.*order="legacy"'
        ):
            list(BatchDataset(old.address))
        assert numbers(BatchDataset([old.address, new.address], timeout=0)) == [0, 1, 2]
        assert numbers(BatchDataset(old.address, order="legacy")) == [0, 1, 2]
    assert [request.spec.order for request in old.requests] == ["streaming", "streaming", ""]


@pytest.mark.parametrize("where", ["spec", "source", "task"])
def test_a_field_of_a_later_release_is_refused(server, folder, where):
    job = write_job(folder)
    spec = to_spec(job | {"data": None, "mixture": {"a": {"data": job["data"], "weight": 1}}, "repeat": True})
    {"spec": spec, "source": spec.mixture["a"], "task": spec.task}[where].MergeFromString(b"\xf8\x07\x01")
    with (
        grpc.insecure_channel(server.address) as channel,
        pytest.raises(grpc.RpcError, match="Upgrade the server"),
    ):
        BatchServiceStub(channel).Resolve(ResolveRequest(spec=spec))


@pytest.fixture
def make(server, folder):
    job = write_job(folder) | {"shuffle_window": 1024}
    return lambda **keywords: BatchDataset(server.address, **job | keywords)


def test_a_state_of_version_1_chooses_the_legacy_order_for_later_epochs_too(make):
    legacy, dataset = make(order="legacy"), make()
    untouched, expected = legacy.state_dict(), plain(legacy)
    assert untouched["version"] == expected[2]["state"]["version"] == 1
    assert plain(dataset) != expected and dataset.state_dict()["version"] == 2
    for state, rest in ((expected[2]["state"], expected[3:]), (untouched, expected)):
        dataset.load_state_dict(state)
        assert plain(dataset) == rest
        assert epoch_of(dataset, 1) == epoch_of(legacy, 1)


def test_a_state_of_another_order_than_the_one_named_is_refused_or_starts_its_epoch_again(make, caplog):
    state, dataset = epoch_of(make(order="legacy"), 1)[2]["state"], make(order="streaming")
    with pytest.raises(SpecError, match='order was "legacy" and is now "streaming"'):
        dataset.load_state_dict(state)
    dataset.load_state_dict(state, strict=False)
    assert caplog.messages == ['The source "data" starts its epoch again: order changed.']
    assert [one["origins"] for one in plain(dataset)] == [one["origins"] for one in epoch_of(make(), 1)]
    with pytest.raises(SpecError, match='order was "global" and is now "streaming"'):
        make().load_state_dict(plain(make(order="global"))[0]["state"])
