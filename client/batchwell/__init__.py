"""Ready training batches from a batchwell server."""

from batchwell.errors import AccessError, BatchwellError, DataError, SpecError, UnavailableError

__all__ = ["AccessError", "BatchwellError", "DataError", "SpecError", "UnavailableError"]
