import gc
import logging
import subprocess
import sys
import time

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from batchwell.v1 import service_pb2, service_pb2_grpc, spec_pb2
from batchwell_server.core.spec import Spec
from batchwell_server.jobs.tokenizers import Tokenizers
from batchwell_server.service.calls import is_worth_logging
from batchwell_server.service.programs import LOADER
from batchwell_server.sources.roots import DataRoots
from batchwell_server.workers.pool import WorkerPool
from tests.support.data import BERT, GPT2, write_jsonl
from tests.support.servers import Server
from tests.support.streams import narrow_channel
from tests.support.waiting import asynchronous


def health(address):
    command = [sys.executable, "-m", "batchwell_server", "health", "--server", address]
    return subprocess.run(command, capture_output=True, timeout=60).returncode


def test_standard_health_checks_and_reflection_answer(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "batchwell.v1.BatchService"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
        assert "batchwell.v1.BatchService" in ProtoReflectionDescriptorDatabase(channel).get_services()


@pytest.mark.parametrize(("max_length", "sizes"), [(3, [4, 28, 18]), (8, [50])])
def test_the_generated_stub_streams_several_batches_a_message(server, folder, max_length, sizes):
    spec = spec_pb2.Spec(
        data=[write_jsonl(folder / "text.jsonl", [{"text": "one two"}] * 100)],
        tokenizer=GPT2,
        task=spec_pb2.Task(name="causal"),
        max_length=max_length,
        batch_size=2,
    )
    with grpc.insecure_channel(server.address) as channel:
        request = service_pb2.StreamBatchesRequest(spec=spec, world_size=1)
        first, *rest = service_pb2_grpc.BatchServiceStub(channel).StreamBatches(request)
    assert (first.resolution.files, first.resolution.bytes, first.resolution.vocab_size) == (1, 2000, 50257)
    assert [len(message.run.steps) for message in rest] == sizes
    assert [message.run.last for message in rest] == [False] * (len(sizes) - 1) + [True]


@asynchronous
async def test_a_tokenizers_file_stays_only_while_something_holds_the_tokenizer(tmp_path):
    spec = Spec(sources=(), tokenizer=BERT, task="mlm", max_length=8, batch_size=1)
    async with WorkerPool(1, LOADER, timeout=120, memory_bytes=1 << 30) as pool:
        loaded = await Tokenizers(pool, pool, DataRoots([str(tmp_path)]), tmp_path, False).get(spec)
    gc.collect()
    assert list(tmp_path.iterdir()) == [loaded.candidates_path]
    del loaded
    assert not list(tmp_path.iterdir())


def test_sigterm_stops_a_replica_and_its_workers_cleanly(tmp_path):
    with Server(data_root=tmp_path, env={"BATCHWELL_MAX_STREAMS": "5"}) as server:
        assert health(server.address) == 0
        workers = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert server.log.endswith("Stopped\n")
        assert len(workers) == 3
        assert not any(worker.is_running() for worker in workers)
        assert health(server.address) == 1


def test_a_client_that_leaves_during_a_send_causes_no_traceback(server):
    """gRPC sends reflection's answers itself, as it does the status of our streams. Here they are stuck."""
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol="batchwell.v1.BatchService")
    for _ in range(10):
        with narrow_channel(server.address) as channel:
            call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                iter([request] * 50)
            )
            next(call)
            time.sleep(0.05)
            call.cancel()
            time.sleep(0.05)
    server.check_log()


@pytest.mark.parametrize("error", [KeyError("a bug"), grpc.aio.InternalError("Failed grpc_call_start_batch")])
def test_grpcs_other_errors_are_still_logged(error):
    assert is_worth_logging(logging.makeLogRecord({"exc_info": (type(error), error, None)}))
