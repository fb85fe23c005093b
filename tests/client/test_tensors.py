"""Each encoding against a slow, obvious expansion."""

import itertools
import random

import pytest
import torch

from batchwell import BatchDataset, BatchwellError
from batchwell._deliver.delivery import Arrival, Delivery
from batchwell.v1.run_pb2 import Intervals, Ramps, Run, Scatter, Selection, Step, Tensor
from tests.support.scripted import RESOLUTION, Scripted, integers, numbered_packet

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


def packet_of(shapes, dtype="int64", **tensors):
    common = {"dtype": dtype, "dimensions": len(shapes[0]), "shapes": integers(shapes)}
    return Run(
        steps=[Step()] * len(shapes), tensors=[Tensor(name=k, **common, **v) for k, v in tensors.items()]
    )


def deliver(packet, device=None, pin_memory=False):
    packet = Run.FromString(packet.SerializeToString())
    delivery = Delivery(Arrival(0, device and torch.device(device), pin_memory))
    return [batch for portion in delivery.prepare(packet, {}) for batch in delivery.hand_out(portion)]


def cut(rng, size):
    return [b - a for a, b in itertools.pairwise([0, *sorted(rng.choices(range(size + 1), k=7)), size])]


def constants(values):
    return Ramps(
        lengths=integers([1] * len(values)), firsts=integers(values), slopes=integers([0] * len(values))
    )


def mask_packet(dtype):
    intervals = Intervals(firsts=constants([0, 0, 2, 0, 1]), stops=constants([2, 2, 3, 1, 2]))
    return packet_of([[1, 1, 3, 3], [1, 1, 2, 2]], dtype, mask={"intervals": intervals})


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("seed", range(12))
def test_every_encoding_expands_to_its_definition(width, seed):
    rng, top = random.Random(seed), min(256**width, 2**62)
    shapes = [[rng.randint(1, 3), rng.choice([0, 1, 5, 300])] for _ in range(3)] + [[1, 2]]
    if seed >= 8:
        shapes = [[3, 70]] * 4
    size = sum(rows * columns for rows, columns in shapes)

    def draw(count):
        return [rng.choice([0, top - 1, rng.randrange(top)]) for _ in range(count)]

    plain, stretches, firsts = draw(size), cut(rng, size), draw(8)
    slopes = [rng.choice([[0], [1], [0, 1]][seed % 3]) for _ in range(8)]
    kept = [index % 2 for index, length in enumerate(stretches) for _ in range(length)]
    fill = rng.choice([-100, 0, 70_000])
    values = list(itertools.compress(plain, kept))
    packet = packet_of(
        shapes,
        plain={"integers": integers(plain, width)},
        ramps={"ramps": Ramps(lengths=integers(stretches), firsts=integers(firsts), slopes=integers(slopes))},
        scatter={"scatter": Scatter(lengths=integers(stretches), values=integers(values, width), fill=fill)},
        no_fill={"scatter": Scatter(lengths=integers([0, size]), values=integers(plain, width), fill=fill)},
        selection={"selection": Selection(lengths=integers(stretches), tensor="plain", fill=fill)},
    )
    chosen = [value if keep else fill for value, keep in zip(plain, kept, strict=True)]
    ramps = [f + s * i for n, f, s in zip(stretches, firsts, slopes, strict=True) for i in range(n)]
    expected = {"plain": plain, "ramps": ramps, "scatter": chosen, "no_fill": plain, "selection": chosen}
    batches = deliver(packet)
    for name, flat in expected.items():
        assert [list(batch[name].shape) for batch in batches] == shapes
        assert [value for batch in batches for value in batch[name].flatten().tolist()] == flat, name


@pytest.mark.parametrize("longest", [3, 200])
@pytest.mark.parametrize("count", [1, 2, 40, 41])
def test_a_scatter_of_short_or_long_stretches_may_end_in_either_kind(longest, count):
    rng = random.Random(count)
    lengths = [1, *(rng.randint(0, longest) for _ in range(count - 1))]
    expected = [rng.randrange(999) if at % 2 else -100 for at, n in enumerate(lengths) for _ in range(n)]
    values = integers([value for value in expected if value >= 0])
    scatter = Scatter(lengths=integers(lengths), values=values, fill=-100)
    [batch] = deliver(packet_of([[len(expected)]], labels={"scatter": scatter}))
    assert batch["labels"].tolist() == expected


def test_a_batchs_info_holds_none_of_its_packets_tensors():
    [batch] = deliver(packet_of([[10_000]], ids={"integers": integers(range(10_000))}))
    assert batch.info._contents._packet.ByteSize() < 100


@pytest.mark.parametrize("shapes", [[[2, 50]] * 3, [[1, 100], [3, 33], [1, 101]]])
def test_a_selection_of_nearly_everything_has_its_few_holes_across_batches(shapes):
    nearly_all = Selection(lengths=integers([1, 97, 4, 0, 1, 196, 1]), tensor="ids", fill=-100)
    batches = deliver(
        packet_of(shapes, ids={"integers": integers(range(300))}, labels={"selection": nearly_all})
    )
    labels = [value for batch in batches for value in batch["labels"].flatten().tolist()]
    assert labels == [-100 if index in (0, 98, 99, 100, 101, 102, 299) else index for index in range(300)]


def test_a_tensor_can_stand_under_a_second_key():
    packet = packet_of([[2], [1]], first={"integers": integers([7, 8, 9])})
    packet.tensors.add(name="second", same_as="first")
    assert [{key: value.tolist() for key, value in batch.items()} for batch in deliver(packet)] == [
        {"first": [7, 8], "second": [7, 8]},
        {"first": [9], "second": [9]},
    ]


def test_ramps_are_right_where_their_narrow_sums_wrap_around():
    ramps = Ramps(lengths=integers([1000] * 200), firsts=integers([2] * 200), slopes=integers([1] * 200))
    [batch] = deliver(packet_of([[200, 1000]], positions={"ramps": ramps}))
    assert torch.equal(batch["positions"], torch.arange(2, 1002).expand(200, -1))


@pytest.mark.parametrize("dtype", ["int64", "int32", "bool", "float32", "float16", "bfloat16", "float64"])
def test_tensors_have_their_type_and_their_own_memory(dtype):
    everything = Selection(lengths=integers([0, 8]), tensor="ids")
    packet = packet_of(
        [[2, 2]] * 2, dtype, ids={"integers": integers([1] * 8)}, labels={"selection": everything}
    )
    for tensor in [tensor for batch in deliver(packet) for tensor in batch.values()]:
        assert tensor.dtype == getattr(torch, dtype) and tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == 4 * tensor.itemsize
        assert tensor.all()
        tensor.zero_()


@pytest.mark.parametrize(("dtype", "expected"), [("python_int", "[0, 1]"), ("python_bool", "[False, True]")])
def test_plain_values_are_plain(dtype, expected):
    batches = deliver(packet_of([[], []], dtype, value={"integers": integers([0, 1])}))
    assert repr([batch["value"] for batch in batches]) == expected


@pytest.mark.parametrize("name", ["bool", "float32", "float16", "bfloat16", "float64"])
def test_a_mask_blocks_the_keys_outside_each_interval(name):
    dtype = getattr(torch, name)
    x = True if name == "bool" else torch.finfo(dtype).min
    first, second = (batch["mask"] for batch in deliver(mask_packet(name)))
    assert first.dtype == dtype and first.is_contiguous()
    assert first.tolist() == [[[[0, 0, x], [0, 0, x], [x, x, 0]]]]
    assert second.tolist() == [[[[0, x], [x, 0]]]]


def test_a_mask_is_built_on_its_device_and_never_on_the_way():
    length = 1 << 20  # 4 TiB as float32.
    ramps = Ramps(lengths=integers([length]), firsts=integers([0]), slopes=integers([1]))
    packet = packet_of(
        [[1, 1, length, length]], "float32", mask={"intervals": Intervals(firsts=ramps, stops=ramps)}
    )
    [batch] = deliver(packet, "meta")
    assert batch["mask"].is_meta and batch["mask"].shape == (1, 1, length, length)


@pytest.mark.parametrize(("dtype", "encoding"), [("int64", {}), ("float8", {"integers": integers([1])})])
def test_a_newer_servers_encoding_asks_for_an_upgrade(dtype, encoding):
    with pytest.raises(BatchwellError, match="Upgrade batchwell"):
        deliver(packet_of([[1]], dtype, ids=encoding))


def test_values_that_do_not_fit_their_shapes_are_refused():
    with pytest.raises(BatchwellError, match="3 values for a tensor's 2 places"):
        deliver(packet_of([[1, 2]], ids={"integers": integers([1, 2, 3])}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a CUDA device.")
def test_pin_memory_without_cuda_only_warns(caplog):
    assert not deliver(mask_packet("bool"), pin_memory=True)[0]["mask"].is_pinned()
    assert "pin_memory=True does nothing" in caplog.text


@needs_cuda
@pytest.mark.parametrize("packet", [mask_packet("bfloat16"), numbered_packet([1, 2], width=9).run])
def test_pinned_and_cuda_tensors_equal_plain_ones(packet):
    for plain, pinned, cuda in zip(
        deliver(packet), deliver(packet, pin_memory=True), deliver(packet, "cuda"), strict=True
    ):
        for name, tensor in plain.items():
            assert pinned[name].is_pinned() and torch.equal(pinned[name], tensor)
            assert cuda[name].is_cuda and torch.equal(cuda[name].cpu(), tensor)


@needs_cuda
def test_copies_ahead_of_a_busy_device_overwrite_no_batch():
    def script(request, context):
        yield RESOLUTION
        yield from (numbered_packet([number], width=1 << 16, last=number == 99) for number in range(100))

    with Scripted(script) as server:
        load, sums = torch.ones(2048, 2048, device="cuda"), []
        for batch in BatchDataset(server.address, device="cuda", prefetch=2):
            torch.mm(load, load)
            sums.append(batch["input_ids"].sum())
    assert torch.stack(sums).tolist() == [number << 16 for number in range(100)]
