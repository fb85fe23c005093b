"""The dataset that a trainer holds."""

import logging
import numbers
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from batchwell._agreement import Agreement
from batchwell._batch import Batch, Info
from batchwell._connection import DEFAULT_TIMEOUT, Connection
from batchwell._context_parallel import refuse_lost_masks
from batchwell._credentials import Tls
from batchwell._cursor import Cursor
from batchwell._delivery import Arrival
from batchwell._hf_datasets import with_datasets_saved
from batchwell._iteration import Iteration, Stream
from batchwell._ranks import Coordinates, Ranks
from batchwell._releases import with_order
from batchwell._spec import to_spec
from batchwell._state import State
from batchwell._stats import Tally
from batchwell._wrappers import refuse_harmful_wrapper
from batchwell.errors import BatchwellError, SpecError
from batchwell.v1 import service_pb2, spec_pb2

_CLIENT_KEYWORDS = "rank world_size group mesh auth_token tls timeout prefetch device pin_memory"

_log = logging.getLogger("batchwell")


class BatchDataset(IterableDataset[Batch]):
    """One rank's ready batches, streamed from a batchwell server.

    Args:
        address: "HOST:PORT" or a list of them. Default: BATCHWELL_ADDRESS, else a private local server.
        mesh: a `DeviceMesh`, or a function that returns one, which has the data-parallel coordinates.
        rank, world_size, group: those coordinates as two numbers, or as a process group. With none of these:
            the trainer's, else torch.distributed's, else the launcher's variables, else 0 and 1.
        auth_token: the server's bearer token. Default: BATCHWELL_AUTH_TOKEN.
        tls: True, a CA file, or a dict of the files "ca", "cert" and "key".
        timeout: seconds to go on trying while no server answers.
        prefetch: batches to keep ready. 0 starts no thread.
        device, pin_memory: where the tensors arrive.
        **spec: what to read and how to batch it: data, tokenizer, task, max_length, batch_size and more.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        mesh: Any = None,
        auth_token: str | None = None,
        tls: Tls = None,
        timeout: float = DEFAULT_TIMEOUT,
        prefetch: int = 32,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        **spec: Any,
    ) -> None:
        if isinstance(dtype := spec.get("dense_mask"), torch.dtype):
            spec["dense_mask"] = str(dtype).removeprefix("torch.")
        spec = with_datasets_saved(
            spec, is_private=address is None and not os.environ.get("BATCHWELL_ADDRESS")
        )
        self._spec = to_spec(spec, other_keywords=_CLIENT_KEYWORDS.split())
        self._ranks = Ranks(rank, world_size, group, mesh)
        self._agreement = Agreement(self._ranks, self._spec.batch_size)
        self._arrival = Arrival(_whole_number("prefetch", prefetch), _read_device(device), pin_memory)
        self._connection = Connection(address, auth_token=auth_token, tls=tls, timeout=timeout)
        self._cursor = Cursor(State(starts_legacy=self._spec.order == "legacy"))
        self._vocab_size: int | None = None
        self._counts: dict[tuple[int, bool, int], int] = {}
        self._tally = Tally()

    def __iter__(self) -> Iterator[Batch]:
        """One epoch from its start, or from the position that was just loaded."""
        worker = get_worker_info()
        refuse_harmful_wrapper()
        if worker and (self._arrival.pin_memory or self._arrival.device):
            raise SpecError(
                "device= and pin_memory= can't work in a DataLoader worker. Pass num_workers=0, which is "
                "faster too, or use the DataLoader's own pin_memory and batch.to(device)."
            )
        if worker and worker.id:
            return iter(())
        if self._spec.repeat and isinstance(self._cursor.place, Info):
            _log.warning("A new iterator starts the endless stream again. Keep the first one to go on.")
        refuse_lost_masks(self._spec)
        rank, world_size = coordinates = self._ranks.for_streaming()
        self._tally = Tally(warns=rank == 0, warned=self._tally.warned)
        request = service_pb2.StreamBatchesRequest(spec=self._spec, rank=rank, world_size=world_size)
        check = partial(self._agreement.check, coordinates)
        return Iteration(Stream(self._connection, request, self._arrival, check), self._cursor, self._tally)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. A loaded position is kept only by its own epoch."""
        epoch = _whole_number("epoch", epoch)
        if not self._spec.repeat:
            self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out. It is equal on all ranks, and JSON-safe."""
        self._refuse_in_parent(
            "state_dict()", "Save batch.info.state, or use torchdata's StatefulDataLoader."
        )
        return self._cursor.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next iteration start at a saved place, under any world size and batch size.

        A changed spec or changed data is refused, unless `strict` is False: then every source that is
        unchanged keeps its position. Unless the spec names an order, a state of the legacy one goes on in it.
        """
        state = State.from_dict(state_dict)
        if (worker := get_worker_info()) and worker.id:
            return
        if state.fingerprint:
            resume = service_pb2.Resume(
                fingerprint=state.fingerprint, position=state.position, allow_changes=not strict
            )
            response = self._resolve(state, resume)
            for warning in response.warnings:
                _log.warning("%s", warning)
            position = response.position if state.position else b""
            state = State(state.epoch, state.step, position, dict(response.resolution.fingerprint))
        elif self._spec.order:
            state = State(state.epoch, starts_legacy=self._spec.order == "legacy")
        if state.fingerprint != self._cursor.start.fingerprint and self._cursor.start.fingerprint:
            self._counts.clear()
        self._cursor.load(state)

    def count(self) -> int:
        """The exact steps of the current epoch. The server passes over the data once, and caches it."""
        if self._spec.repeat:
            raise SpecError("An endless stream has no count. Ask a dataset with repeat=False.")
        start, (rank, world_size) = self._cursor.start, self._ranks.for_counting()
        if (key := (start.epoch, start.is_legacy, world_size)) not in self._counts:
            spec = with_order(self._spec, legacy_state=start.is_legacy)
            request = service_pb2.SurveyRequest(
                spec=spec, world_size=world_size, epoch=start.epoch, totals_only=True
            )
            [totals] = deque(self._connection.survey(request, rank), maxlen=1)
            self._counts[key] = totals.steps
        return self._counts[key]

    def stats(self) -> dict[str, Any]:
        """What became of the records, from the start of the latest iteration to the last batch handed out.

        Over all ranks: "read", which is "delivered" plus the "dropped" and "skipped" of every reason,
        and "cut" and "noted". Of this rank alone: "batches" and "waited_seconds".
        """
        self._refuse_in_parent("stats()", "Pass num_workers=0, which is faster too.")
        return self._tally.report()

    @property
    def vocab_size(self) -> int:
        """The tokenizer's full length, added tokens included."""
        return self._vocab_size or self._resolve(self._cursor.start).resolution.vocab_size

    def __repr__(self) -> str:
        return f"<BatchDataset of {self._spec.task.name or 'no'} batches from {self._connection}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spec": self._spec.SerializeToString()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _spec=spec_pb2.Spec.FromString(state["_spec"]))

    @property
    def _coordinates(self) -> Coordinates:
        return self._ranks.current()

    def _refuse_in_parent(self, method: str, remedy: str) -> None:
        if get_worker_info() is None and self._cursor.is_with_worker:
            raise BatchwellError(
                f"A DataLoader worker streams this dataset, so {method} is unknown here. {remedy}"
            )

    def _resolve(self, state: State, resume: service_pb2.Resume | None = None) -> service_pb2.ResolveResponse:
        rank = self._ranks.so_far().rank
        spec = with_order(self._spec, legacy_state=state.is_legacy)
        response = self._connection.resolve(service_pb2.ResolveRequest(spec=spec, resume=resume), rank)
        self._vocab_size = response.resolution.vocab_size
        return response


def _whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < 1 << 63:
        raise SpecError(f"{name} is {value!r}. Pass an integer from 0.")
    return int(value)


def _read_device(device: torch.device | str | int | None) -> torch.device | None:
    try:
        read = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise SpecError(f'device is {device!r} ({error}). Pass one such as "cuda" or "cpu".') from None
    if read and read.type == "cuda" and not torch.cuda.is_available():
        raise SpecError(f"device is {device!r}, and torch finds no CUDA device here. Leave device out.")
    return None if read and read.type == "cpu" else read
