"""The parts of `batchwell.transformers`."""
