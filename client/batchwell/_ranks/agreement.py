"""Check that the processes of a job read one stream, and each its own share of it.

The check is not a collective operation. A script may look at a batch on one rank alone, and Megatron reads
only on some ranks, so waiting for the others could hang. Each process compares itself with the first one to
arrive, through the process group's key-value store. A process that differs raises, and the launcher then ends
the job.
"""

import hashlib
import inspect
import json
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from batchwell._ranks.ranks import Coordinates, Ranks, has_process_group
from batchwell._state import State
from batchwell.errors import SpecError
from batchwell.v1.spec_pb2 import Spec

_SWITCH = "BATCHWELL_CHECK_RANKS"
_IF_MEANT = f"If that is meant, set {_SWITCH}=0."
_SHOWN_DIFFERENCES = 5
_WRAPPING_PACKAGES = ("batchwell", "torch", "torchdata", "tqdm", "rich")

_log = logging.getLogger("batchwell")

# How many datasets each place in the program has made.
_made: Counter[str] = Counter()
_started = time.time()


class Agreement:
    """One dataset's check. It runs once for each place in the program that iterates the dataset.

    Datasets of different processes are compared only if they were both made and iterated at the same place.
    """

    def __init__(self, ranks: Ranks, spec: Spec) -> None:
        self._ranks = ranks
        self._batch_size = spec.batch_size
        place = _place_in_program()
        _made[place] += not ranks.reads_alone
        self._name = f"{place}/{_made[place]}"
        self._checked: set[str] = set()

    def check(self, coordinates: Coordinates, start: State, fingerprint: Mapping[str, str]) -> None:
        """Call this when the first batch has arrived, in the thread that asked for that batch."""
        if self._ranks.reads_alone or not _can_check():
            return
        if (place := "a worker" if get_worker_info() else _place_in_program()) in self._checked:
            return
        self._checked.add(place)
        # Without torchrun the store lives in process 0, which may have finished its work.
        with suppress(dist.DistNetworkError, dist.DistStoreError):
            store = _store_for(f"{self._name}/{place}")
            # torchrun's store outlives a restart, and only the machine that caused the restart counts it. So
            # ignore entries that were written before this process started.
            if float(store.compare_set("time", "", str(time.time()))) >= _started:
                self._compare(store, coordinates, start, fingerprint)

    def _compare(
        self, store: Any, coordinates: Coordinates, start: State, fingerprint: Mapping[str, str]
    ) -> None:
        if get_worker_info():
            # A rank that has looked at a batch is an iteration ahead, so only the files must be the same.
            files = {name: value for name, value in fingerprint.items() if name.startswith("data")}
            if difference := _compare_with_first(store, "all", files):
                raise _disagreement(difference)
            return
        stream = {
            # Leave out the listings, which hold the modification times of each host's copies. The "data"
            # entries cover the same files.
            **{name: value for name, value in sorted(fingerprint.items()) if not name.startswith("listing")},
            "batch_size": self._batch_size,
            "world_size": coordinates.world_size,
        }
        position = f"#{_digest(start.position)}" if start.position else "the epoch's start"
        facts = stream | {"epoch": start.epoch, "step": start.step, "position": position}
        # With group=, or with rank= and world_size=, the processes may make up several jobs.
        members = self._ranks.group_members
        job = _digest(members or stream) if members or self._ranks.is_numbered else "all"
        if difference := _compare_with_first(store, job, facts):
            raise _disagreement(difference)
        difference = _compare_with_first(store, "all", facts)
        if not members:
            _check_share(store, job, coordinates, difference)
        if difference:
            _log.warning("%s That is fine only if they belong to separate jobs.", difference)


def _can_check() -> bool:
    if os.environ.get(_SWITCH) == "0" or not has_process_group():
        return False
    # A store has had `clone` since torch 2.8.
    if get_worker_info() and not hasattr(dist.distributed_c10d._get_default_store(), "clone"):
        return False
    return dist.get_world_size() > 1 and dist.get_backend() != "fake"


def _place_in_program() -> str:
    """Identify the call stack, ignoring loaders and progress bars, which some ranks may not use."""
    calls: list[object] = []
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        # A rank that resumes may call its trainer from another line.
        if module == "batchwell._adapters.progress":
            return "a trainer"
        if module.partition(".")[0] not in _WRAPPING_PACKAGES:
            calls.append((frame.f_code.co_qualname, frame.f_lineno))
        frame = frame.f_back
    return _digest(calls)


def _store_for(place: str) -> Any:
    """Return a view of the store whose keys are unique to this visit to the place."""
    store = dist.distributed_c10d._get_default_store()
    if get_worker_info():  # It must not use the connection that it shares with its parent.
        store = store.clone()  # type: ignore[attr-defined]
    prefix = f"batchwell/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{dist.get_world_size()}/{place}"
    visit = store.add(f"{prefix}/visits of {dist.get_rank()}", 1)
    return dist.PrefixStore(f"{prefix}/{visit}", store)  # type: ignore[attr-defined]


def _compare_with_first(store: Any, key: str, facts: Mapping[str, object]) -> str:
    """Return a sentence on how this process differs from the first to arrive, or "" if it doesn't."""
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


def _check_share(store: Any, job: str, coordinates: Coordinates, difference: str) -> None:
    """Refuse a job in which so many processes read one rank that another rank has no reader.

    The n-th reader of each rank belongs to set n. A full set has `world_size` readers, so the number of
    processes limits how many sets there can be.
    """
    (rank, world_size), processes = coordinates, dist.get_world_size()
    readers = store.add(f"{job}/readers of {rank}", 1)
    starts_set = store.add(f"{job}/set {readers}", 1) == 1
    if starts_set and store.add("sets", 1) > math.ceil(processes / world_size):
        if difference:
            raise _disagreement(difference)
        raise SpecError(
            f"Too many of the {processes} processes read as rank {rank} of {world_size}, so another "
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
