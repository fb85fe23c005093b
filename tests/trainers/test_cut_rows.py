"""torch, Megatron and torchtitan cut the rows for context parallelism themselves."""

from collections import Counter

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from batchwell import BatchDataset
from tests.support.parallel import needs, torchtitan_loader
from tests.support.tiny_models import CHATS
from tests.support.training import EXAMPLES

pytestmark = pytest.mark.slow

SPEC = {"data": EXAMPLES / "data/chats.jsonl", "task": "sft", "max_length": 256}


def trained(tokens, positions, labels):
    triples = zip(*(tensor.flatten().tolist() for tensor in (tokens, positions, labels)), strict=True)
    return Counter(triple for triple in triples if triple[2] != -100)


def cut_by_torch(tokenizer, keywords):
    from torch.distributed.tensor.experimental._context_parallel import _attention, _load_balancer

    dist.init_process_group("gloo")
    mesh, steps = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp")), []
    shape = {"batch_size": 2, "shift_labels": True, "position_offset": 0}
    for batch in BatchDataset(**SPEC, **shape, **keywords, tokenizer=tokenizer, mesh=mesh):
        if "cu_seq_lens_q" in batch:
            lengths = [batch["cu_seq_lens_q"].diff().tolist()]
            balancer = _load_balancer._PerDocumentHeadTailLoadBalancer(lengths, 2, "cpu")
        else:
            balancer = _load_balancer._HeadTailLoadBalancer(batch["input_ids"].shape[1], 2, "cpu")
        tensors = [batch[key] for key in ("input_ids", "position_ids", "shift_labels")]
        steps.append(trained(*_attention._context_parallel_shard(mesh["cp"], tensors, [1] * 3, balancer)))
    return steps


def cut_by_megatron(tokenizer, keywords):
    from megatron.core import parallel_state, utils

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    steps = []
    for batch in BatchDataset(**SPEC, **keywords, tokenizer=tokenizer, batch_size=2, keys="megatron"):
        piece = utils.get_batch_on_this_cp_rank(batch)
        labels = piece["labels"].masked_fill(piece["loss_mask"] == 0, -100)
        steps.append(trained(piece["tokens"], piece["position_ids"], labels))
    return steps


def cut_as_by_torchtitan(tokenizer, keywords):
    """It takes torch's head-tail order over the flat microbatch."""
    from torch.distributed.tensor.experimental._context_parallel import _attention, _load_balancer

    dist.init_process_group("gloo")
    mesh, steps = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp")), []
    loader = torchtitan_loader()
    spec = {"data": SPEC["data"], "task": "sft", "tokenizer": tokenizer, **keywords}
    sizes = {"max_context_length": 256, "num_tokens_per_microbatch": 512}
    config = loader.Config(spec=spec, repeat=False)
    for batch in config.build(dp_world_size=2, dp_rank=mesh["dp"].get_local_rank(), **sizes):
        tensors = [batch.input, batch.positions, batch.labels]
        balancer = _load_balancer._HeadTailLoadBalancer(512, 2, "cpu")
        steps.append(trained(*_attention._context_parallel_shard(mesh["cp"], tensors, [0] * 3, balancer)))
    return steps


def by_hand(tiny, chat):
    ids, labels = [], []
    for message in chat:
        turn = tiny.tokenizer.encode(f"<{message['role']}>{message['content']}<end>")
        ids += turn
        labels += [-100, *(token if message["role"] == "assistant" else -100 for token in turn[1:])]
    return Counter((ids[at], at, label) for at, label in enumerate(labels[1:]) if label != -100)


@pytest.mark.parametrize(
    ("cut", "layout", "keywords"),
    [
        (cut_by_torch, "pad", {"pad_to_multiple_of": 4}),
        (cut_by_torch, "pack", {"flatten": True, "align_examples": 4}),
        (cut_by_megatron, "pad", {}),
        (cut_by_megatron, "pack", {"dense_mask": "bool"}),
        pytest.param(cut_as_by_torchtitan, "pack", {}, marks=needs("torchtitan")),
    ],
)
def test_the_pieces_of_a_step_hold_each_label_once_beside_its_token(
    cut, layout, keywords, launch, tiny, examples_server
):
    pieces = launch(4, cut, tiny.folder, {"layout": layout, **keywords})
    alignment = {"align_examples": keywords.get("align_examples")}
    alone = BatchDataset(
        examples_server.address, **SPEC, **alignment, tokenizer=tiny.folder, layout=layout, batch_size=4
    )
    for batch, *step in zip(alone, *pieces, strict=True):
        chats = [CHATS[number] for number in tiny.asked(batch["input_ids"].tolist())]
        assert sum(step, Counter()) == sum((by_hand(tiny, chat) for chat in chats), Counter())
