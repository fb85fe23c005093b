"""The dataset that a trainer holds."""

import copy
import logging
import numbers
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from batchwell._adapters.wrappers import refuse_harmful_wrapper
from batchwell._batch import Batch, Info
from batchwell._connect.connection import DEFAULT_TIMEOUT, Connection
from batchwell._connect.credentials import Tls
from batchwell._connect.releases import with_order
from batchwell._deliver.delivery import Arrival
from batchwell._deliver.stats import Tally
from batchwell._describe.hf_datasets import with_datasets_saved
from batchwell._describe.spec import to_spec
from batchwell._ranks.agreement import Agreement
from batchwell._ranks.context_parallel import refuse_lost_masks
from batchwell._ranks.ranks import Coordinates, Ranks
from batchwell._receive.cursor import Cursor
from batchwell._receive.iteration import Iteration, Stream
from batchwell._state import State
from batchwell.errors import BatchwellError, SpecError
from batchwell.v1 import service_pb2, spec_pb2

_CLIENT_KEYWORDS = "rank world_size group mesh auth_token tls timeout prefetch device pin_memory allow"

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
        allow: as in `load_state_dict`, for the states that a trainer loads by itself.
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
        allow: Iterable[str] = (),
        **spec: Any,
    ) -> None:
        if isinstance(dtype := spec.get("dense_mask"), torch.dtype):
            spec["dense_mask"] = str(dtype).removeprefix("torch.")
        spec = with_datasets_saved(
            spec, is_private=address is None and not os.environ.get("BATCHWELL_ADDRESS")
        )
        self._spec = to_spec(spec, other_keywords=_CLIENT_KEYWORDS.split())
        self._ranks = Ranks(rank, world_size, group, mesh)
        self._agreement = Agreement(self._ranks, self._spec)
        self._arrival = Arrival(_whole_number("prefetch", prefetch), _read_device(device), pin_memory)
        self._connection = Connection(address, auth_token=auth_token, tls=tls, timeout=timeout)
        self._cursor = Cursor(State(starts_legacy=self._spec.order == "legacy"))
        self._allowed = _read_allow(allow)
        self._loaded = State()
        # The world size for which `seek` counted the steps to the next start.
        self._sought_for: int | None = None
        # Where the latest `seek` led, and that place if a state was loaded before it was used.
        self._sought: State | None = None
        self._overruled_seek: State | None = None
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
        coordinates = self._ranks.for_streaming()
        if self._sought_for not in (None, coordinates.world_size):
            raise SpecError(
                f"seek() was called before the data-parallel ranks were known, so it counted steps for "
                f"world_size={self._sought_for}, and there are {coordinates.world_size} ranks. "
                "Call it later, or pass rank= and world_size=."
            )
        self._tally = Tally(warns=coordinates.rank == 0, warned=self._tally.warned)
        return Iteration(self._stream(coordinates), self._cursor, self._tally, self._seek_again)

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
        return self._cursor.state.to_dict()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, *, allow: Iterable[str] = ()
    ) -> None:
        """Make the next iteration start at a saved place, under any world size and batch size.

        A changed spec or changed data is refused, but for what `allow` names: keywords, "files" or "sources".
        `strict=False` allows everything. Each source then keeps what it can of its position. Unless the spec
        names an order, a state of the legacy one goes on in it.
        """
        state, allowed = State.from_dict(state_dict), self._allowed + _read_allow(allow)
        if (worker := get_worker_info()) and worker.id:
            return
        if state.fingerprint:
            resume = service_pb2.Resume(
                fingerprint=state.fingerprint,
                position=state.position,
                allow_changes=not strict,
                allow=allowed,
                step=state.step,
                epoch=state.epoch,
            )
            response = self._resolve(state, resume)
            for warning in response.warnings:
                _log.warning("%s", warning)
            state = state.resolved(response.resolution)
            if state.position:
                epoch = state.epoch if self._spec.repeat or state.is_legacy else response.place.epoch
                state = state.at(epoch, state.step, response.position, response.place.accounts)
            else:
                state = state.at_start_of(state.epoch)
        elif self._spec.order:
            state = State(state.epoch, starts_legacy=self._spec.order == "legacy")
        if state.fingerprint != self._cursor.start.fingerprint and self._cursor.start.fingerprint:
            self._counts.clear()
        self._overruled_seek = self._unused_seek
        self._cursor.load(state)
        self._loaded, self._sought, self._sought_for = state, None, None

    def seek(self, step: int) -> None:
        """Make the next iteration start at that step of the current epoch, or of the endless stream.

        It sets out from the present place, else from the state that was loaded, else from the start:
        the first of them that is not beyond the step. The steps that are skipped count as given,
        for `stages`, `max_tokens` and `stats()`.
        """
        step, cursor = _whole_number("step", step), self._cursor
        places = [cursor.start] if cursor.is_with_worker else [cursor.state, cursor.start]
        first = replace(cursor.start.at_start_of(cursor.start.epoch), epoch=self._epoch)
        # What came before a loaded state may have had another spec or batch shape.
        if self._spec.repeat or self._loaded.epoch == first.epoch:
            places.append(self._loaded)
        place = next((place for place in places if place.position and place.step <= step), first)
        if place.step < step and (place := self._seek_from(place, step)).step < step:
            raise SpecError(
                f"The stream has only {place.step:,} steps, so it can't go on at step {step:,}. "
                "Pass a smaller one."
            )
        cursor.load(place)
        self._sought, self._sought_for = cursor.start, self._coordinates.world_size

    def count(self) -> int:
        """The exact steps of the current epoch. The server passes over the data once, and caches it."""
        if self._is_endless:
            raise SpecError(
                "An endless stream has no count. Ask a dataset with repeat=False, or with max_tokens."
            )
        start, (rank, world_size) = self._cursor.start, self._ranks.for_counting()
        if (key := (self._epoch, start.is_legacy, world_size)) not in self._counts and self._spec.max_tokens:
            first = replace(start.at_start_of(start.epoch), epoch=self._epoch)
            self._counts[key] = self._seek_from(first, None).step
        elif key not in self._counts:
            spec = with_order(self._spec, legacy_state=start.is_legacy)
            request = service_pb2.SurveyRequest(
                spec=spec,
                world_size=world_size,
                epoch=start.epoch,
                totals_only=True,
                fingerprint=start.fingerprint,
            )
            [totals] = deque(self._connection.survey(request, rank), maxlen=1)
            self._counts[key] = totals.steps
        return self._counts[key]

    def stats(self) -> dict[str, Any]:
        """What became of the records, from the start of the latest iteration to the last batch handed out.

        Over all ranks: "read", which is "delivered" plus the "dropped" and "skipped" of every reason,
        and "cut" and "noted". Of this rank alone: "batches" and "waited_seconds".
        Since the run began, over all ranks: "sources", with the "tokens", "examples" and "passes" of each.
        "skipped_files" names those that give nothing, since they are excluded, empty or gone.
        """
        self._refuse_in_parent("stats()", "Pass num_workers=0, which is faster too.")
        state = self._cursor.state
        return self._tally.report() | {
            "sources": state.ledger.report(),
            "skipped_files": list(state.skipped_files),
        }

    @property
    def vocab_size(self) -> int:
        """The tokenizer's full length, added tokens included."""
        return self._vocab_size or self._resolve(self._cursor.start).resolution.vocab_size

    @property
    def label_names(self) -> list[str]:
        """A classifier's labels, in the order of their ids. Pass them to its other datasets as `labels`."""
        return list(self._resolve(self._cursor.start).resolution.label_names)

    @property
    def label_config(self) -> dict[str, Any]:
        """What a classifier's config must know of them: `from_pretrained(name, **dataset.label_config)`."""
        resolution = self._resolve(self._cursor.start).resolution
        if not (names := list(resolution.label_names)):
            raise SpecError(f"The task {self._spec.task.name} has no labels to name. Leave out label_config.")
        config = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
        return config | ({"problem_type": resolution.problem_type} if resolution.problem_type else {})

    def __repr__(self) -> str:
        return f"<BatchDataset of {self._spec.task.name or 'no'} batches from {self._connection}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spec": self._spec.SerializeToString()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _spec=spec_pb2.Spec.FromString(state["_spec"]))

    @property
    def _coordinates(self) -> Coordinates:
        return self._ranks.current()

    @property
    def _is_endless(self) -> bool:
        return self._spec.repeat and not self._spec.max_tokens

    @property
    def _epoch(self) -> int:
        return 0 if self._spec.repeat else self._cursor.start.epoch

    @property
    def _unused_seek(self) -> State | None:
        return self._sought if self._sought == self._cursor.start else None

    def _by_source(self) -> dict[str, "BatchDataset"]:
        """The examples of a finite mixture, as a dataset for each source. Empty for any other spec."""
        if self._spec.repeat or self._spec.max_tokens or len(self._spec.mixture) < 2:
            return {}
        parts = {name: copy.copy(self) for name in sorted(self._spec.mixture)}
        for name, part in parts.items():
            for other in set(parts) - {name}:
                del part._spec.mixture[other]
            part._cursor, part._counts = Cursor(State(self._epoch)), {}
        return parts

    def _stream(self, coordinates: Coordinates) -> Stream:
        rank, world_size = coordinates
        request = service_pb2.StreamBatchesRequest(spec=self._spec, rank=rank, world_size=world_size)
        return Stream(self._connection, request, self._arrival, partial(self._agreement.check, coordinates))

    def _seek_again(self) -> None:
        """A trainer loads its checkpoint after the user's `seek`, which holds if it leads further."""
        sought, self._overruled_seek = self._overruled_seek, None
        if sought and (self._spec.repeat or sought.epoch >= self._epoch):
            self.set_epoch(sought.epoch)
            if sought.step > self._cursor.start.step:
                self.seek(sought.step)

    def _seek_from(self, start: State, step: int | None) -> State:
        """The place before that step, or at the end of the stream."""
        request = service_pb2.SeekRequest(
            start=self._stream(self._coordinates).request_from(start), step=step
        )
        response = self._connection.seek(request)
        place = response.place
        return start.resolved(response.resolution).at(place.epoch, place.step, place.position, place.accounts)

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


def _read_allow(allow: Any) -> list[str]:
    names = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    if not all(isinstance(name, str) for name in names):
        raise SpecError(f'allow is {allow!r}. Pass a list of names, such as ["weight", "max_length"].')
    return names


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
