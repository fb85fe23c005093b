"""Epochs, steps and the saved position of one call of `Trainer.train`."""

import math
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from batchwell._adapters.progress import Progress
from batchwell._adapters.trainer.input import TrainerInput
from batchwell._batch import Batch
from batchwell._dataset import BatchDataset
from batchwell.errors import SpecError

# In trainer_state.json, under "stateful_callbacks", this key holds {"state": the dataset's state, "rows": the
# rows done in the current epoch}. Users keep those files, so these names must not change.
STATE_KEY = "batchwell"


class Training(TrainerCallback):
    """Replaces Trainer's own tracking of progress, which assumes that all epochs are equally long."""

    def __init__(self, dataset: BatchDataset, trainer: Any, checkpoint: str | None) -> None:
        args = trainer.args
        if dataset._is_endless and args.max_steps <= 0:
            raise SpecError(
                "An endless stream has no epochs to count. Pass max_steps, or repeat=False, or max_tokens."
            )
        self.input = TrainerInput(trainer, dataset, trains=True)
        self.progress = Progress(dataset)
        by_epochs = args.max_steps <= 0 and not dataset._spec.repeat
        self.epochs = math.ceil(args.num_train_epochs) if by_epochs else sys.maxsize
        self._args = args
        self._step_rows = dataset._spec.batch_size * dataset._coordinates.world_size
        self._rows = self.progress.place.step * self._step_rows
        self._earlier_updates = 0
        self._counts: dict[int, int] = {}
        self._taken = 0
        # The batches taken since Trainer began its loop over this epoch.
        self.batches_taken = 0
        if checkpoint:
            self._resume(checkpoint)
        self.input.check_model()

    def count_updates(self) -> int:
        """Count the updates of the whole run. Without `max_steps`, the server counts each epoch's steps."""
        if self._args.max_steps > 0:
            return int(self._args.max_steps)
        dataset, accumulation = self.progress.dataset, int(self._args.gradient_accumulation_steps)
        if dataset._spec.repeat:  # Its max_tokens ends it.
            place = self.progress.place
            left = dataset._seek_from(place, None).step - place.step
            return self._earlier_updates + math.ceil(left / accumulation)
        updates, done = self._earlier_updates, self._rows // self._step_rows
        for epoch in range(self.progress.place.epoch, self.epochs):
            dataset.set_epoch(epoch)
            steps = self._counts[epoch] = dataset.count()
            wanted = math.ceil(min(self._args.num_train_epochs - epoch, 1) * math.ceil(steps / accumulation))
            updates += max(math.ceil((min(wanted * accumulation, steps) - done) / accumulation), 0)
            done = 0
        if not updates:
            raise SpecError('The data fills no step. Pass a smaller batch_size, or last_step="fill".')
        return updates

    def first_epoch(self, state: TrainerState) -> int:
        return self.progress.place.epoch if state.global_step < state.max_steps else self.epochs

    def take(self, batches: Iterator[Batch], count: int) -> list[Batch]:
        update = list(islice(batches, count))
        self._taken = len(update)
        self.batches_taken += len(update)
        return update

    def on_epoch_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.batches_taken = 0
        self._record(state)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        ended = self.progress.commit(self._taken)
        self._rows = 0 if ended else self._rows + self._taken * self._step_rows
        control.should_epoch_stop |= ended
        control.should_training_stop |= self.progress.is_spent
        self._record(state)

    def on_epoch_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._rows and not control.should_training_stop:  # A callback has cut the epoch short.
            self.progress.start_epoch(self.progress.place.epoch + 1)
            self._rows = 0

    def _record(self, state: TrainerState) -> None:
        place = self.progress.place
        state.stateful_callbacks[STATE_KEY] = {"state": place.to_dict(), "rows": self._rows}
        state.epoch = place.epoch + self._rows / self._step_rows / (self._counts.get(place.epoch) or math.inf)

    def _resume(self, checkpoint: str) -> None:
        state = TrainerState.load_from_json(str(Path(checkpoint, "trainer_state.json")))
        self._earlier_updates = state.global_step
        if self._args.ignore_data_skip:
            if not self.progress.place.position:
                self.progress.start_epoch(int(state.epoch or 0))
        elif saved := state.stateful_callbacks.get(STATE_KEY):
            self.progress.load(saved["state"])
            place, was = self.progress.place, saved["state"]  # A seek may lie between them.
            rows, step = (saved["rows"], was["step"]) if place.epoch == was["epoch"] else (0, 0)
            self._rows = rows + (place.step - step) * self._step_rows
        else:
            raise SpecError(
                f"{checkpoint} holds no position of a BatchDataset, so another trainer saved it. "
                "Pass ignore_data_skip=True to go on from the start of its epoch."
            )


class EpochLength(int):
    """Trainer's `steps_in_epoch`, for epochs whose length is not known ahead.

    Before transformers 5.27, Trainer steps the optimizer on a short update only if the number of its last
    batch equals `steps_in_epoch`. So this int also compares equal to the number of the last batch that was
    taken.
    """

    _training: Training

    def __new__(cls, most_batches: int, training: Training) -> "EpochLength":
        length = super().__new__(cls, most_batches)
        length._training = training
        return length

    def __eq__(self, batches: object) -> bool:
        return batches in (int(self), self._training.batches_taken)

    __hash__ = int.__hash__
