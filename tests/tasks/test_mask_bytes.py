"""An L x L mask costs O(L) bytes on the wire and in Redis, and one that no trainer could hold is refused."""

import grpc
import pytest

from batchwell._describe.spec import to_spec
from batchwell.errors import SpecError
from batchwell.v1 import service_pb2
from tests.support.data import GPT2, write_jsonl
from tests.support.glm import save_glm_tokenizer
from tests.support.tasks import batch_of
from tests.support.waiting import wait_until

ROWS = 8


@pytest.fixture(scope="module")
def tokenizer(server):
    return str(save_glm_tokenizer(server.data_root / "mask-bytes"))


def receive(server, **keywords):
    """Each packet that has a batch, after its size as gRPC delivers it."""
    request = service_pb2.StreamBatchesRequest(spec=to_spec(keywords), world_size=1)
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_stream("/batchwell.v1.BatchService/StreamBatches")
        messages = list(call(request.SerializeToString()))
    packets = [(len(data), service_pb2.StreamBatchesResponse.FromString(data).run) for data in messages]
    return [(size, packet) for size, packet in packets if packet.steps]


@pytest.mark.parametrize(
    "keywords",
    [
        {"task": "glm"},
        {"task": "glm", "padding_side": "left"},
        {"task": "glm_infill"},
        {"task": "prefix_lm"},
        {"task": {"mlm": {"attention": "causal"}}},
        {"task": {"mlm": {"attention": "reverse"}}},
        {"task": "causal", "layout": "pack", "dense_mask": "float32"},
    ],
    ids=str,
)
@pytest.mark.parametrize("length", [256, 8192])
def test_a_batch_with_a_square_mask_takes_a_few_bytes_a_slot(server, folder, tokenizer, keywords, length):
    halves = ["a" * (length // 3 + 3 * row) for row in range(ROWS)]
    records = [{"text": half * 2, "prompt": half, "response": half} for half in halves]
    redis = server.redis.client
    before = set(redis.keys())
    ((on_wire, packet),) = receive(
        server,
        data=write_jsonl(folder / "data.jsonl", records),
        tokenizer=tokenizer,
        max_length=length,
        pad_to_multiple_of=length,
        batch_size=ROWS,
        **keywords,
    )
    (mask,) = (tensor for tensor in packet.tensors if tensor.name == "attention_mask")
    assert (mask.dimensions, [step.rows for step in packet.steps]) == (4, [ROWS])

    def stored(layer):
        return sum(map(redis.strlen, set(redis.keys(f"batchwell:{layer}:*")) - before))

    wait_until(lambda: stored("chunk") and stored("run") >= on_wire)
    slots = ROWS * length
    assert mask.ByteSize() < slots / 2
    assert on_wire < 4 * slots
    assert stored("*") < 6 * slots


@pytest.mark.parametrize(
    ("keywords", "size"),
    [
        ({"dense_mask": "float32", "layout": "pack"}, 64),
        ({"dense_mask": "bool", "keys": "megatron"}, 16),
        ({"dense_mask": "bfloat16", "pad_to_multiple_of": 131_072}, 32),
        ({"task": "prefix_lm", "layout": "pack"}, 64),
    ],
)
def test_a_mask_that_no_trainer_could_hold_is_refused(server, folder, keywords, size):
    record = {"prompt": "Why?", "response": "Because.", "text": "Because."}
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 131_072, "batch_size": 1} | keywords
    data = write_jsonl(folder / "a.jsonl", [record])
    with pytest.raises(grpc.RpcError, match=f"1 x 131,072 x 131,072 .* takes {size} GiB.*Lower max_length"):
        receive(server, data=data, **spec)


def test_padded_rows_are_refused_only_when_they_are_long(server, folder):
    spec = {"tokenizer": GPT2, "task": "causal", "max_length": 131_072, "dense_mask": "float64"}
    assert batch_of(server, folder, [{"text": " a" * 9}], **spec)["attention_mask"].shape == (1, 1, 10, 10)
    with pytest.raises(SpecError, match="1 x 100,001 x 100,001 float64 values takes 75 GiB"):
        batch_of(server, folder, [{"text": " a" * 100_000}], **spec)
