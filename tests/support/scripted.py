"""A gRPC server in this process that follows a script: for what a real server can't be made to do on cue."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from batchwell._connect.status import CHECKS_FIELDS
from batchwell.v1 import run_pb2, service_pb2, service_pb2_grpc

RESOLUTION = service_pb2.StreamBatchesResponse(
    resolution=service_pb2.Resolution(fingerprint={"spec": "one"}, vocab_size=11)
)


def integers(values, width=8):
    data = b"".join(int(value).to_bytes(width, "little") for value in np.ravel(values))
    return run_pb2.Integers(width=width, data=data)


def numbered_packet(numbers, *, epoch=0, width=1, counters=None, last=False):
    """Each batch is one row that is filled with its step's number. A position is the next step's number."""
    steps = [
        run_pb2.Step(epoch=epoch, number=n, position=b"%d" % (n + 1), rows=1, records=1, tokens=width)
        for n in numbers
    ]
    ids = run_pb2.Tensor(
        name="input_ids",
        dtype="int64",
        dimensions=2,
        shapes=integers([1, width] * len(steps)),
        integers=run_pb2.Integers(width=2, data=np.repeat(numbers, width).astype("<u2").tobytes()),
    )
    origins = run_pb2.Origins(row_examples=integers([0] * len(steps), 1))
    packet = run_pb2.Run(steps=steps, tensors=[ids], origins=origins, last=last)
    (packet.steps[0] if steps else packet).counters.update(counters or {})
    return service_pb2.StreamBatchesResponse(run=packet)


def numbers(batches, count=None):
    """What the batches of `numbered_packet` hold."""
    return [batch["input_ids"][0, 0].item() for batch in itertools.islice(batches, count)]


def counting(steps):
    """The script of a sound stream, with one batch per packet."""

    def script(request, context):
        yield RESOLUTION
        for number in range(int(request.position or 0), steps):
            yield numbered_packet([number], epoch=request.epoch)
        yield numbered_packet([], last=True)

    return script


class Scripted(service_pb2_grpc.BatchServiceServicer):
    def __init__(self, script, *, listen="127.0.0.1:0", credentials=None, is_current=True):
        self.is_current = is_current
        self.script, self.requests, self.contexts, self.metadata = script, [], [], []
        self.server = grpc.server(ThreadPoolExecutor(8), options=[("grpc.http2.max_ping_strikes", 0)])
        service_pb2_grpc.add_BatchServiceServicer_to_server(self, self.server)
        if credentials:
            self.port = self.server.add_secure_port(listen, credentials)
        else:
            self.port = self.server.add_insecure_port(listen)
        self.address = f"{listen.rpartition(':')[0]}:{self.port}"
        self.server.start()

    def StreamBatches(self, request, context):
        self.requests.append(request)
        self.contexts.append(context)
        self.metadata.append(dict(context.invocation_metadata()))
        context.send_initial_metadata([(CHECKS_FIELDS, "1")] * self.is_current)
        return self.script(request, context)

    def Resolve(self, request, context):
        context.send_initial_metadata([(CHECKS_FIELDS, "1")] * self.is_current)
        return service_pb2.ResolveResponse(resolution=RESOLUTION.resolution)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.server.stop(None).wait()
