"""Which share of the data is this process's."""

import logging
import numbers
import os
import sys
from typing import Any, NamedTuple

import torch.distributed as dist

from batchwell._ranks.mesh import read_mesh
from batchwell.errors import SpecError

_log = logging.getLogger("batchwell")


class Coordinates(NamedTuple):
    rank: int
    world_size: int


ALONE = Coordinates(0, 1)


class Ranks:
    """A dataset's data-parallel coordinates. They are looked up at each use, since a script may ask for a
    `count()` before its framework has made the process group."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any, mesh: Any) -> None:
        if (rank is None) != (world_size is None) and group is None and mesh is None:
            raise SpecError("rank and world_size go together. Pass both, or neither.")
        numbered = rank is not None or world_size is not None
        if numbered + (group is not None) + (mesh is not None) > 1:
            raise SpecError("mesh, group, and rank with world_size all say the same. Pass only one of them.")
        self._given: Coordinates | None = None
        self._make_mesh = mesh if callable(mesh) else None
        self._adopted: Coordinates | None = None
        self._of_last_group: Coordinates | None = None
        self._counted_for: int | None = None
        self._has_warned = False
        # The processes of `group`. Others may be running another job.
        self.group_members: list[int] | None = None
        if numbered:
            self._given = _checked(rank, world_size)
        elif group is not None:
            self._given, self.group_members = _read_group(group), dist.get_process_group_ranks(group)
        elif mesh is not None and not callable(mesh):
            self._given = Coordinates(*read_mesh(mesh))
        self.is_numbered = numbered
        # Whether the user has said that this process reads all the data, whatever the others do.
        self.reads_alone = numbered and self._given == ALONE

    def given(self) -> Coordinates | None:
        """What the user has passed, if anything."""
        if self._make_mesh is not None:
            if (mesh := self._make_mesh()) is None:
                raise SpecError(
                    "The function passed as mesh returned None. Make the mesh before the dataset is first "
                    "iterated or counted."
                )
            self._given, self._make_mesh = Coordinates(*read_mesh(mesh)), None
        return self._given

    def adopt(self, coordinates: Coordinates) -> None:
        """Take a trainer's coordinates, unless the user has passed some."""
        self._adopted = coordinates

    def current(self) -> Coordinates:
        return self.given() or self._adopted or self._of_process_group() or _of_environment()

    def so_far(self) -> Coordinates:
        """The coordinates known so far, used only to choose a replica. The mesh may not exist yet."""
        return self._given or self._adopted or self._of_process_group() or ALONE

    def for_counting(self) -> Coordinates:
        coordinates = self.current()
        self._counted_for = coordinates.world_size
        return coordinates

    def for_streaming(self) -> Coordinates:
        """Return the coordinates, and warn if they were guessed, or if `count()` used another world size."""
        coordinates = self.current()
        if self._counted_for not in (None, coordinates.world_size) and coordinates.rank == 0:
            _log.warning(
                "count() was called before the data-parallel ranks were known. It counted steps for "
                "world_size=%d, and there are %d ranks. The batches are right, but a schedule sized by that "
                "count is not: call count() later (in Lightning, in configure_optimizers).",
                *(self._counted_for, coordinates.world_size),
            )
        self._counted_for = None
        known = self._given or self._adopted or self._of_last_group or os.environ.get("RANK")
        if not (known or self._has_warned) and os.environ.get("SLURM_NTASKS", "1") != "1":
            self._has_warned = True
            _log.warning(
                "There is no process group, so by Slurm's variables this process reads as rank %d of %d. "
                "If that is wrong, pass mesh=, or rank= and world_size= (0 and 1 for all the data).",
                *coordinates,
            )
        return coordinates

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask.
        if has_process_group():
            self.current()
        return vars(self)

    def _of_process_group(self) -> Coordinates | None:
        """Return the process group's coordinates. They are remembered after the group is destroyed."""
        if has_process_group():
            self._of_last_group = _of_framework() or Coordinates(dist.get_rank(), dist.get_world_size())
        return self._of_last_group


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def accelerate_state() -> dict[str, Any]:
    """What the process's `Accelerator` has set up. Empty without one."""
    module = sys.modules.get("accelerate.state")
    return dict(module.AcceleratorState._shared_state) if module else {}


def _of_framework() -> Coordinates | None:
    """accelerate and Megatron keep their parallelism in a global, so their loops need no adapter."""
    if (mesh := accelerate_state().get("device_mesh")) is not None:
        return Coordinates(*read_mesh(mesh))
    if (mesh := accelerate_state().get("ds_device_mesh")) is not None:  # DeepSpeed's tensor groups alone.
        return Coordinates(dist.get_rank() // mesh.size(), dist.get_world_size() // mesh.size())
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.is_initialized():
        return Coordinates(megatron.get_data_parallel_rank(), megatron.get_data_parallel_world_size())
    return None


def _read_group(group: Any) -> Coordinates:
    if not isinstance(group, dist.ProcessGroup):
        raise SpecError(
            f"group is a {type(group).__name__}. Pass the data-parallel process group that this process "
            'belongs to, such as mesh.get_group("dp"), or pass a DeviceMesh as mesh=.'
        )
    return Coordinates(dist.get_rank(group), dist.get_world_size(group))


def _of_environment() -> Coordinates:
    if os.environ.get("RANK") or (os.environ.get("WORLD_SIZE") or "1") != "1":
        return _read_variables("RANK", "WORLD_SIZE")
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _read_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    # A batch script is one process, but it too has SLURM_PROCID=0 and the job's SLURM_NTASKS.
    if os.environ.get("SLURM_PROCID", "0") != "0":
        return _read_variables("SLURM_PROCID", "SLURM_NTASKS")
    return ALONE


def _read_variables(rank_name: str, size_name: str) -> Coordinates:
    rank, world_size = os.environ.get(rank_name), os.environ.get(size_name)
    if not (rank and world_size and rank.isdecimal() and world_size.isdecimal()):
        raise SpecError(
            f"The environment has {rank_name}={rank!r} and {size_name}={world_size!r}. "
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
