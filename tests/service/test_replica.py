import subprocess
import sys

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from batchwell.v1 import service_pb2, service_pb2_grpc, spec_pb2
from tests.support.data import GPT2, write_jsonl
from tests.support.servers import Server


def health(address):
    command = [sys.executable, "-m", "batchwell_server", "health", "--server", address]
    return subprocess.run(command, capture_output=True, timeout=60).returncode


def test_standard_health_checks_and_reflection_answer(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "batchwell.v1.BatchService"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
        assert "batchwell.v1.BatchService" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_the_generated_stub_streams_several_batches_a_message(server, folder):
    spec = spec_pb2.Spec(
        data=[write_jsonl(folder / "text.jsonl", [{"text": "one two"}] * 100)],
        tokenizer=GPT2,
        task=spec_pb2.Task(name="causal"),
        max_length=8,
        batch_size=2,
    )
    with grpc.insecure_channel(server.address) as channel:
        request = service_pb2.StreamBatchesRequest(spec=spec, world_size=1)
        first, *rest = service_pb2_grpc.BatchServiceStub(channel).StreamBatches(request)
    assert (first.resolution.files, first.resolution.bytes, first.resolution.vocab_size) == (1, 2000, 50257)
    assert [(len(message.run.steps), message.run.last) for message in rest] == [(32, False), (18, True)]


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
