"""Refusing the wrappers of other libraries that would silently spoil a stream of ready batches."""

import inspect

from batchwell.errors import SpecError

_ACCELERATE = (
    "A BatchDataset already gives each rank its own batches. accelerate would share them out again or read "
    "ahead, and lose some. Leave the dataset and its DataLoader out of accelerator.prepare(), "
    "and use batchwell.transformers.Trainer in place of transformers.Trainer."
)
_LIGHTNING = (
    "Lightning would train on the first epoch again and again, and resume a batch late. "
    "Pass trainer.fit(module, datamodule=batchwell.lightning.DataModule(dataset))."
)
_REFUSALS = {
    "IterableDatasetShard.__iter__": _ACCELERATE,
    "DataLoaderDispatcher.__iter__": _ACCELERATE,
    "_FitLoop.setup_data": _LIGHTNING,
}


def refuse_harmful_wrapper() -> None:
    """Refuse a wrapper that is iterating the dataset. Call it from `__iter__`, as it inspects the stack."""
    frame = inspect.currentframe()
    # batchwell's own adapters iterate through `Progress`, which keeps the epoch and the position.
    while frame and frame.f_globals.get("__name__") != "batchwell._adapters.progress":
        if refusal := _REFUSALS.get(frame.f_code.co_qualname):
            raise SpecError(refusal)
        frame = frame.f_back
