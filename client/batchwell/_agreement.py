"""Check that the processes of a job read one stream, and each its own share of it.

The check is no collective. A script may look at a batch on one rank alone, and Megatron reads only on some
ranks, so waiting for the others could hang. Each process compares itself with the first that came, through
the process group's key-value store. The one that differs raises, and the launcher then ends the job.
"""

import hashlib
import inspect
import json
import logging
import math
import os
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from batchwell._ranks import Coordinates, Ranks, has_process_group
from batchwell._state import State
from batchwell.errors import SpecError
from batchwell.v1.spec_pb2 import Spec

_SWITCH = "BATCHWELL_CHECK_RANKS"
_IF_MEANT = f"If that is meant, set {_SWITCH}=0."
_SHOWN_DIFFERENCES = 5

_log = logging.getLogger("batchwell")


class Agreement:
    """One dataset's check. It runs once for each place in the program that iterates the dataset."""

    def __init__(self, ranks: Ranks, spec: Spec) -> None:
        self._ranks = ranks
        self._batch_size = spec.batch_size
        self._spec_digest = _digest(spec.SerializeToString(deterministic=True))
        self._checked: set[str] = set()

    def check(self, coordinates: Coordinates, start: State, fingerprint: Mapping[str, str]) -> None:
        """Call it when the first batch has come, in the thread that asked for it."""
        if self._ranks.reads_alone or not _can_check():
            return
        # In a worker, all datasets are iterated from one line. So only those with one spec are compared.
        place = self._spec_digest if get_worker_info() else _place_in_program()
        if place in self._checked:
            return
        self._checked.add(place)
        store, processes = _store_for(place), dist.get_world_size()
        facts = {
            # The entries "data" stand for the listings, which also hold the times of each host's copies.
            **{name: value for name, value in fingerprint.items() if not name.startswith("listing")},
            "batch_size": self._batch_size,
            "world_size": coordinates.world_size,
            "epoch": start.epoch,
            "step": start.step,
            "position": f"#{_digest(start.position)}" if start.position else "the epoch's start",
        }
        if get_worker_info():
            # A rank that has looked at a batch is an iteration ahead, so only the files must be the same.
            files = {name: value for name, value in fingerprint.items() if name.startswith("data")}
            if difference := _compare_with_first(store, "all", files):
                raise _disagreement(difference)
        elif (members := self._ranks.group_members) is None:
            if difference := _compare_with_first(store, "all", facts):
                raise _disagreement(difference)
            _check_share(store, coordinates, processes)
        elif difference := _compare_with_first(store, _digest(members), facts):
            raise _disagreement(difference)
        elif difference := _compare_with_first(store, "all", facts):
            _log.warning("%s They are in different groups, which is fine only for separate jobs.", difference)


def _can_check() -> bool:
    if os.environ.get(_SWITCH) == "0" or not has_process_group():
        return False
    if get_worker_info() and not hasattr(
        dist.distributed_c10d._get_default_store(), "clone"
    ):  # Before torch 2.8.
        return False
    return dist.get_world_size() > 1 and dist.get_backend() != "fake"


def _place_in_program() -> str:
    """The calls that led here. They tell which datasets of different processes belong together."""
    calls: list[object] = []
    frame = inspect.currentframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("batchwell."):
            # Only the innermost line counts: a rank that resumes may call its trainer from another one.
            calls.append(frame.f_code.co_qualname if calls else frame.f_lineno)
        frame = frame.f_back
    return _digest(calls)


def _store_for(place: str) -> Any:
    """Keys of their own for this visit to the place. torchrun's store can outlive a restart."""
    store = dist.distributed_c10d._get_default_store()
    if get_worker_info():  # It must not use the connection that it shares with its parent.
        store = store.clone()  # type: ignore[attr-defined]
    prefix = f"batchwell/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{dist.get_world_size()}/{place}"
    visit = store.add(f"{prefix}/visits of {dist.get_rank()}", 1)
    return dist.PrefixStore(f"{prefix}/{visit}", store)  # type: ignore[attr-defined]


def _compare_with_first(store: Any, key: str, facts: Mapping[str, object]) -> str:
    """How this process differs, in a sentence, or ""."""
    first, theirs = json.loads(store.compare_set(key, "", json.dumps([dist.get_rank(), facts])))
    differences = [
        f"{name} is {facts.get(name, 'not set')!s:.200} here and {theirs.get(name, 'not set')!s:.200} there"
        for name in facts | theirs
        if facts.get(name) != theirs.get(name)
    ]
    shown = "; ".join(differences[:_SHOWN_DIFFERENCES])
    return shown and f"Process {dist.get_rank()} disagrees with process {first}: {shown}."


def _disagreement(difference: str) -> SpecError:
    return SpecError(
        f"{difference} Examples would repeat or go missing. Give every rank the same spec (the seed too) and "
        f"the same files, and load the same state on all of them. {_IF_MEANT}"
    )


def _check_share(store: Any, coordinates: Coordinates, processes: int) -> None:
    """If no rank is taken too often, none is left out."""
    rank, world_size = coordinates
    if store.add(f"readers of {rank}", 1) > (share := math.ceil(processes / world_size)):
        raise SpecError(
            f"More than {share} of the {processes} processes read as rank {rank} of {world_size}, so another "
            "rank's examples are read by none. Leave out rank and world_size, or pass mesh=. The rank must "
            f"be the data-parallel one, and not the local one. {_IF_MEANT}"
        )
    if world_size > processes and dist.get_rank() == 0:
        _log.warning(
            "world_size is %d, and the process group has %d processes. Unless another group reads the other "
            "ranks, their examples are never trained on.",
            *(world_size, processes),
        )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
