"""What a trainer is handed."""

from typing import Any, NoReturn, Self

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from batchwell._expand.encodings import read_floats
from batchwell._expand.origins import Contents, Origin, Span
from batchwell._state import State
from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Run


class Info:
    """What a batch is, apart from its tensors. Every field is decoded when it is asked for."""

    __slots__ = ("_contents", "_index", "_start", "_weights_were_read")

    def __init__(self, contents: Contents, index: int, start: State) -> None:
        self._contents = contents
        self._index = index
        # It tells the adapters that a loss of the user's own takes care of the weights.
        self._weights_were_read = False
        self._start = start

    @property
    def epoch(self) -> int:
        return self._contents.step(self._index).epoch

    @property
    def step(self) -> int:
        """Counted from 0 in each epoch. An endless stream never starts it again."""
        return self._contents.step(self._index).number

    @property
    def tokens(self) -> int:
        """Real tokens of the whole step, over all ranks."""
        return self._contents.step(self._index).tokens

    @property
    def loss_tokens(self) -> int:
        """Labels of the whole step that enter the loss, over all ranks: what to divide a summed loss by."""
        return self._contents.step(self._index).loss_tokens

    @property
    def loss_weight_sum(self) -> float:
        """The sum of the whole step's loss weights, over all ranks. With no weights it is `loss_tokens`."""
        step = self._contents.step(self._index)
        return step.loss_weight_sum if step.HasField("loss_weight_sum") else float(step.loss_tokens)

    @property
    def loss_weights(self) -> torch.Tensor | None:
        """float32 on the CPU, in line with `labels`, and 0 where nothing enters the loss.

        It is None, on all ranks, if the spec has no `loss_weight` and no message in the step has a weight.
        """
        self._weights_were_read = True
        return self._loss_weights()

    def _loss_weights(self) -> torch.Tensor | None:
        step = self._contents.step(self._index)
        if not step.HasField("loss_weights"):
            return None
        return torch.from_numpy(read_floats(step.loss_weights)).view(step.rows, -1)

    @property
    def filler(self) -> torch.Tensor:
        """One bool per row, on the CPU: True where the row only evens out the ranks in the last step."""
        step = self._contents.step(self._index)
        return torch.arange(step.rows, device="cpu") >= step.rows - step.filler_rows

    @property
    def origins(self) -> list[Origin]:
        """The source, file and record of each example, in the order of rows and then from left to right."""
        return [example.origin for example in self._contents.examples(self._index)]

    @property
    def spans(self) -> list[Span]:
        """For each entry of `origins`, `(row, start, end)`: its tokens are `input_ids[row, start:end]`."""
        return self._contents.spans(self._index)

    @property
    def columns(self) -> dict[str, list[Any]]:
        """Each column that `keep` names, with a JSON value or None for each entry of `origins`."""
        return self._contents.columns(self._index)

    @property
    def references(self) -> list[str]:
        """For a batch of prompts, each row's answer in the data, or "". Empty for other batches."""
        return self._contents.references(self._index)

    @property
    def state(self) -> dict[str, Any]:
        """The dataset's `state_dict()` just after this batch."""
        return self._place().to_dict()

    def _place(self) -> State:
        step = self._contents.step(self._index)
        return self._start.at(step.epoch, step.number + 1, step.position, step.accounts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_info, (self._contents.alone(self._index).SerializeToString(), self._start)

    def __repr__(self) -> str:
        fields = ("epoch", "step", "tokens", "loss_tokens")
        return f"Info({', '.join(f'{name}={getattr(self, name)}' for name in fields)})"


def _load_info(packet: bytes, start: State) -> Info:
    return Info(Contents(Run.FromString(packet)), 0, start)


class Batch(dict[str, Any]):
    """Exactly the model's keyword arguments: `model(**batch)`.

    A batch from a dataset also has `info`. One that is built anew, as `Batch({...})`, has none.
    """

    info: Info

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """A batch with its tensors on that device. Their types stay as they are."""
        moved = self.copy()
        for key, value in self.items():
            if isinstance(value, torch.Tensor):
                moved[key] = value.to(device=device, non_blocking=non_blocking)
        return moved

    def copy(self) -> Self:
        """A batch of the same tensors and info."""
        copied = type(self)(self)
        vars(copied).update(vars(self))
        return copied


def _refuse_to_collate(batches: Any, *, collate_fn_map: Any = None) -> NoReturn:
    raise SpecError(
        "A BatchDataset yields whole batches, and this DataLoader would batch them again. "
        "Pass DataLoader(dataset, batch_size=None), or iterate over the dataset itself."
    )


default_collate_fn_map[Batch] = _refuse_to_collate
