"""Lets accelerate's parallelism run on CPU processes.

Two things are replaced. accelerate takes the processes for GPUs. And torch's ring attention, which has only
GPU kernels, becomes an attention over the gathered keys. The mesh, FSDP2, the cutting of the batch and the
dropping of masks are the frameworks' own.
"""

import importlib.util
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F

from tests.support.training import EXAMPLES, run_script


def needs(package):
    reason = f"Only make parallel-test installs {package}."
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=reason)


def run_as_on_gpus(*positional, **keywords):
    """As `run_script`."""
    _take_processes_for_gpus()
    _replace_ring_attention()
    return run_script(*positional, **keywords)


def run_with_deepspeed(*positional, **keywords):
    """Its collectives go through gloo, and not through an operator that it would first compile."""
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    return run_as_on_gpus(*positional, **keywords)


def torchtitan_loader():
    """torchtitan's own collator imports all its models, and with them GPU libraries. The loader uses none."""
    sys.modules["torchtitan.models.deepseek_v3.mtp"] = SimpleNamespace(get_mtp_token_counts=None)
    return runpy.run_path(f"{EXAMPLES}/torchtitan_loader.py")["BatchwellLoader"]


def places_of(piece_rank, pieces, length):
    """Of a row's 2C equal parts, process r has part r and then part 2C - 1 - r."""
    parts = torch.arange(length).chunk(2 * pieces)
    return torch.cat([parts[piece_rank], parts[2 * pieces - 1 - piece_rank]])


def _take_processes_for_gpus():
    from accelerate import Accelerator, DistributedType, PartialState
    from accelerate.state import AcceleratorState

    set_up = AcceleratorState.__init__

    def set_up_with_plugins(state, *positional, fsdp_plugin=None, **keywords):
        PartialState(cpu=True)
        set_up(state, *positional, **keywords | {"cpu": not keywords.get("deepspeed_plugin")})
        if fsdp_plugin:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = set_up_with_plugins
    Accelerator.multi_device = property(lambda one: one.distributed_type == DistributedType.MULTI_CPU)


def _replace_ring_attention():
    from torch.distributed.tensor.experimental._context_parallel import _attention

    attend = F.scaled_dot_product_attention

    def enable(seq_dim, mesh):
        def attend_to_whole_row(query, key, value, attn_mask=None, is_causal=False, **keywords):
            assert is_causal and attn_mask is None, "Ring attention takes no mask."
            length = mesh.size() * query.shape[2]
            places = places_of(mesh.get_local_rank(), mesh.size(), length)

            def whole(piece):
                zeros = piece.new_zeros(*piece.shape[:2], length, piece.shape[3])
                return differentiable.all_reduce(zeros.index_copy(2, places, piece), group=mesh.get_group())

            return attend(
                query, whole(key), whole(value), places[:, None] >= torch.arange(length), **keywords
            )

        F.scaled_dot_product_attention = attend_to_whole_row

    _attention._enable_context_parallel_dispatcher_impl = enable
    _attention._disable_context_parallel_dispatcher_impl = lambda: setattr(F, attend.__name__, attend)
