"""Ready training batches from a batchwell server."""

import importlib
from typing import TYPE_CHECKING, Any

from batchwell.errors import AccessError, BatchwellError, DataError, SpecError, UnavailableError

if TYPE_CHECKING:
    from batchwell._adapters.isolation import check_isolation
    from batchwell._adapters.weighted_loss import weighted_loss
    from batchwell._batch import Batch
    from batchwell._dataset import BatchDataset

__all__ = [
    "AccessError",
    "Batch",
    "BatchDataset",
    "BatchwellError",
    "DataError",
    "SpecError",
    "UnavailableError",
    "check_isolation",
    "weighted_loss",
]

# These need torch, and the server imports this package without it.
_LAZY = {
    "Batch": "_batch",
    "BatchDataset": "_dataset",
    "check_isolation": "_adapters.isolation",
    "weighted_loss": "_adapters.weighted_loss",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"batchwell.{_LAZY[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"batchwell.{name} needs PyTorch. Install it: pip install torch", name="torch"
        ) from error
