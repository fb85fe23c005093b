"""Packets to batches of tensors on their device.

`prepare` runs in the prefetch thread. It makes the tensors, unless the trainer takes batches as fast as they
come. `hand_out` does the rest in the trainer's thread, one batch at a time. That includes the L x L masks,
which are too large to build ahead or to copy.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from batchwell._batch import Batch, Info
from batchwell._expand.encodings import NO_PIXELS, Array, Intervals, absent_keys, expand_packet
from batchwell._expand.origins import Contents
from batchwell._expand.pixels import restore_pixels, restore_pixels_on_device
from batchwell._state import State
from batchwell.v1.run_pb2 import Run, Tensor

# A long packet is prepared in portions, so that its first batch does not wait for its last.
_PORTION_BATCHES = 16
_HURRIED_SECONDS = 0.001
_AVERAGED_BATCHES = 32

_log = logging.getLogger("batchwell")


@dataclass
class Arrival:
    """How far ahead batches are prepared, and on which device."""

    prefetch: int
    device: torch.device | None  # None: the CPU.
    pin_memory: bool
    # The trainer's time for a batch, as a running mean. With gradient accumulation, most batches take none.
    batch_seconds: float = 2 * _HURRIED_SECONDS

    @property
    def hurried(self) -> bool:
        """Whether the trainer takes batches as fast as they come.

        It is then faster to make each batch on demand, since its data stays in the CPU's cache.
        """
        return self.batch_seconds < _HURRIED_SECONDS

    def note_pace(self, batches: int, seconds: float) -> None:
        """The trainer has spent `seconds` on its latest `batches`."""
        weight = min(batches / _AVERAGED_BATCHES, 1)
        self.batch_seconds += weight * (seconds / batches - self.batch_seconds)


@dataclass(frozen=True)
class Portion:
    """Some batches of a packet."""

    # The state at which the stream began, with what the server resolved about the job.
    start: State
    batches: Iterable[Batch] = ()
    # Per batch: the records that its step delivers, and the step's counters with the first record of each.
    steps: Sequence[tuple[int, tuple[Mapping[str, int], Mapping[str, str]] | None]] = ()
    # The keys whose masks are still to be built.
    masks: Sequence[str] = ()
    copied: torch.cuda.Event | None = None
    # The approximate memory that the portion holds while it waits, including on the device.
    nbytes: int = 0
    # Counters that are added after these batches.
    counters: Mapping[str, int] | None = None


class Delivery:
    """Create it in the trainer's thread, since "cuda" means that thread's current device."""

    def __init__(self, arrival: Arrival) -> None:
        device, pin_memory = arrival.device, arrival.pin_memory
        self._stream = None
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            device = self._stream.device
        elif pin_memory and not torch.cuda.is_available():
            _log.warning("pin_memory=True does nothing here, as there is no CUDA device.")
            pin_memory = False
        self._arrival = arrival
        self._device = device
        self._pins = pin_memory or self._stream is not None
        self._cuda_index = torch.cuda.current_device() if pin_memory and self._stream is None else -1

    def prepare(
        self, packet: Run, start: State, pixel_data: Array = NO_PIXELS, message_bytes: int = 0
    ) -> Iterator[Portion]:
        """This uses up the packet: its tensors are taken out of it."""
        batches = self._batches(packet, pixel_data, start)
        steps = [
            (step.records, (dict(step.counters), dict(step.firsts)) if step.counters else None)
            for step in packet.steps
        ]
        masks = [tensor.name for tensor in packet.tensors if tensor.HasField("intervals")]
        # Read all this before the first portion, since the trainer's thread may then be using the packet.
        # Protobuf's pure-Python messages change when they are read, so two threads must not share one.
        counters = dict(packet.counters) if packet.last or packet.counters else None
        packet_bytes = message_bytes + pixel_data.nbytes
        if self._pins or (self._arrival.prefetch and not self._arrival.hurried):
            for first in range(0, len(steps), _PORTION_BATCHES):
                made, copied = self._make(islice(batches, _PORTION_BATCHES))
                nbytes = sum(map(_tensor_bytes, made)) + packet_bytes * len(made) // len(steps)
                yield Portion(start, made, steps[first : first + _PORTION_BATCHES], masks, copied, nbytes)
        else:
            yield Portion(start, batches, steps, masks, nbytes=packet_bytes)
        if counters is not None:
            yield Portion(start, counters=counters)

    def hand_out(self, portion: Portion) -> Iterable[Batch]:
        if not portion.masks and portion.copied is None:
            return portion.batches
        return (self._finish(batch, portion.masks, portion.copied) for batch in portion.batches)

    def _make(self, batches: Iterator[Batch]) -> tuple[list[Batch], torch.cuda.Event | None]:
        if self._stream is not None:
            with torch.cuda.stream(self._stream):
                return list(batches), self._stream.record_event()
        if self._pins:
            with torch.cuda.device(self._cuda_index):  # Or pinning would open a context on device 0.
                return list(batches), None
        return list(batches), None

    def _finish(self, batch: Batch, masks: Sequence[str], copied: torch.cuda.Event | None) -> Batch:
        if copied is not None:
            self._await_copy(batch, copied)
        finished = batch.copy()  # Copy it, so that only the trainer keeps the large mask alive.
        for name in masks:
            finished[name] = build_mask(batch[name], pinned=self._pins and self._device is None)
        return finished

    def _batches(self, packet: Run, pixel_data: Array, start: State) -> Iterator[Batch]:
        """Yield the batches lazily: the packet is expanded at the first, and tensors are made per batch."""
        columns, absent = expand_packet(packet, self._to_tensors, pixel_data), absent_keys(packet)
        packet.ClearField("tensors")  # A trainer may keep a batch's info long after its tensors.
        contents = Contents(packet)
        for index, values in enumerate(zip(*columns.values(), strict=True)):
            batch = Batch(zip(columns, values))  # noqa: B905
            for key in absent.get(index, ()):
                del batch[key]
            batch.info = Info(contents, index, start)
            yield batch

    def _to_tensors(self, tensor: Tensor, values: Iterator[Any]) -> Iterator[Any]:
        convert = self._place if self._pins or self._device else torch.from_numpy
        if tensor.HasField("intervals"):
            return (one._replace(firsts=convert(one.firsts), stops=convert(one.stops)) for one in values)
        if tensor.HasField("pixels"):
            if self._stream is not None:
                return (restore_pixels_on_device(one, convert) for one in values)
            values = map(restore_pixels, values)
        if tensor.dtype == "bfloat16":
            return (convert(one).bfloat16() for one in values)
        return values if tensor.dtype.startswith("python") else map(convert, values)

    def _place(self, array: Any) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._pins:
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=self._pins) if self._device else tensor

    def _await_copy(self, batch: Batch, copied: torch.cuda.Event) -> None:
        """Make the trainer's stream wait for the copy, and keep the memory from reuse until it is done."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        for value in batch.values():
            for part in value if isinstance(value, Intervals) else (value,):
                if isinstance(part, torch.Tensor):
                    part.record_stream(stream)


def _tensor_bytes(batch: Batch) -> int:
    parts = (
        part for value in batch.values() for part in (value if isinstance(value, Intervals) else (value,))
    )
    return sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))


def build_mask(intervals: Intervals, pinned: bool = False) -> torch.Tensor:
    """The mask, on the device of its intervals.

    >>> build_mask(Intervals(torch.tensor([[0], [1]]), torch.tensor([[2], [2]]), 3, "bool"))
    tensor([[False, False,  True],
            [ True, False,  True]])
    """
    keys = torch.arange(intervals.keys, dtype=torch.int32, device=intervals.firsts.device)
    mask: torch.Tensor = keys < intervals.firsts
    mask |= keys >= intervals.stops
    if intervals.dtype != "bool":
        dtype = getattr(torch, intervals.dtype)
        zero = torch.zeros((), dtype=dtype, device=mask.device)
        mask = torch.where(mask, zero + torch.finfo(dtype).min, zero)
    return mask.pin_memory() if pinned else mask
