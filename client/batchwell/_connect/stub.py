"""The service's calls on one channel."""

from typing import NamedTuple

import grpc

from batchwell.v1.service_pb2 import StreamBatchesRequest, StreamBatchesResponse
from batchwell.v1.service_pb2_grpc import BatchServiceStub


class Received(NamedTuple):
    response: StreamBatchesResponse
    # Its size on the wire. Asking the message for that would serialize all its tokens again.
    nbytes: int


class Stub(BatchServiceStub):
    """As the generated one, but `StreamBatches` gives a `Received` for each response."""

    def __init__(self, channel: grpc.Channel) -> None:
        super().__init__(channel)
        self.StreamBatches = channel.unary_stream(
            "/batchwell.v1.BatchService/StreamBatches",
            StreamBatchesRequest.SerializeToString,
            lambda data: Received(StreamBatchesResponse.FromString(data), len(data)),
        )
