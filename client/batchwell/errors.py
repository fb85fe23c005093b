"""The errors that batchwell raises, on the server and in the trainer alike."""


class BatchwellError(Exception):
    """The base of every batchwell error."""


class SpecError(BatchwellError):
    """The spec or a saved state is wrong."""


class DataError(BatchwellError):
    """A file or a record can't be read."""


class AccessError(BatchwellError):
    """The server refuses this client, or a path outside its data roots."""


class UnavailableError(BatchwellError):
    """No server answered in time. The only error that a retry can mend."""


class _SourceUnavailableError(UnavailableError):
    """The server is well, but the host of the data does not answer it."""

    # How long the server has tried.
    seconds = 0.0
