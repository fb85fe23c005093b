"""Raw streams of batches, for tests that hold many, or that send what the client never would."""

import grpc

from batchwell._connect.releases import with_order
from batchwell._describe.spec import to_spec
from batchwell.v1.service_pb2 import StreamBatchesRequest
from batchwell.v1.service_pb2_grpc import BatchServiceStub

# A channel buffers megabytes. With these it buffers little, so what a test reads later was sent later.
NARROW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def narrow_channel(address):
    return grpc.insecure_channel(address, [*NARROW, ("grpc.use_local_subchannel_pool", 1)])


def open_stream(channel, spec, rank=0, world_size=1, **fields):
    request = StreamBatchesRequest(spec=with_order(to_spec(spec)), rank=rank, world_size=world_size, **fields)
    return BatchServiceStub(channel).StreamBatches(request, timeout=200)
