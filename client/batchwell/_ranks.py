"""Which share of the data is this process's."""

import numbers
import os
from typing import Any, NamedTuple

import torch.distributed as dist

from batchwell.errors import SpecError


class Coordinates(NamedTuple):
    rank: int
    world_size: int


def given_coordinates(rank: int | None, world_size: int | None, group: Any) -> Coordinates | None:
    if group is None:
        if (rank is None) != (world_size is None):
            raise SpecError("rank and world_size go together. Pass both, or neither.")
        return None if rank is None else _checked(rank, world_size)
    if rank is not None or world_size is not None:
        raise SpecError("group already says what rank and world_size say. Pass one or the other.")
    if not isinstance(group, dist.ProcessGroup):
        raise SpecError(
            f"group is a {type(group).__name__}. Pass the data-parallel process group that this process "
            'belongs to, such as mesh.get_group("dp").'
        )
    return Coordinates(dist.get_rank(group), dist.get_world_size(group))


def distributed_coordinates() -> Coordinates | None:
    if dist.is_available() and dist.is_initialized():
        return Coordinates(dist.get_rank(), dist.get_world_size())
    return None


def environment_coordinates() -> Coordinates:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank and (world_size or "1") == "1":
        return Coordinates(0, 1)
    if not (rank and world_size and rank.isdecimal() and world_size.isdecimal()):
        raise SpecError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}. "
            "Set both to integers, or pass rank= and world_size=."
        )
    return _checked(int(rank), int(world_size))


def _checked(rank: Any, world_size: Any) -> Coordinates:
    whole = all(isinstance(one, numbers.Integral) and not isinstance(one, bool) for one in (rank, world_size))
    if not (whole and 0 <= rank < world_size < 1 << 32):
        raise SpecError(
            f"rank is {rank!r} and world_size is {world_size!r}. Pass integers, with 0 <= rank < world_size."
        )
    return Coordinates(int(rank), int(world_size))
