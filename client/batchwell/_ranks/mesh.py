"""The data-parallel coordinates in a `DeviceMesh`, from the names of its dimensions."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from batchwell.errors import SpecError

# Along these dimensions, each process reads different rows.
_DATA = frozenset(
    {"dp", "ddp", "fsdp", "hsdp", "dp_replicate", "dp_shard", "replicate", "shard"}
    | {"data", "data_parallel", "batch"}
)
# Along these dimensions, all processes read the same rows.
_SHARED = frozenset(
    {"tp", "tensor", "tensor_parallel", "mp", "model", "model_parallel"}
    | {"cp", "context", "context_parallel", "pp", "pipeline", "pipeline_parallel"}
)


def read_mesh(mesh: Any) -> tuple[int, int]:
    """The rank and world size. A mesh of one dimension is data-parallel unless its name says otherwise."""
    if not isinstance(mesh, DeviceMesh):
        raise SpecError(
            f"mesh is a {type(mesh).__name__}. Pass a DeviceMesh, or a function that returns one."
        )
    if (place := mesh.get_coordinate()) is None:
        raise SpecError("This process is not part of the mesh. Pass the mesh that it belongs to.")
    names = [name.lower() for name in mesh.mesh_dim_names or [""] * mesh.ndim]
    if mesh.ndim == 1 and not _SHARED & {names[0], *names[0].split("_")}:
        return place[0], mesh.size()
    rank, world_size = 0, 1
    for name, index, size in zip(names, place, mesh.shape, strict=True):
        if name in _DATA:
            rank, world_size = rank * size + index, world_size * size
        elif name not in _SHARED and size > 1:
            which = f'dimension "{name}"' if name else "unnamed dimensions"
            raise SpecError(
                f"batchwell can't tell whether the processes along the mesh's {which} read the same rows. "
                'Name the dimensions "dp", "tp", "cp" and "pp", or pass the data-parallel part alone, '
                'such as mesh["dp"].'
            )
    if not _DATA.intersection(names) and mesh.size() < dist.get_world_size():
        raise SpecError(
            f"The mesh has no data-parallel dimension ({', '.join(names)}), and covers {mesh.size()} of "
            f"{dist.get_world_size()} processes. All would read the same rows. Pass the whole mesh."
        )
    return rank, world_size
