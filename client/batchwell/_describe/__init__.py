"""Turn the keywords of `BatchDataset` into a spec."""
