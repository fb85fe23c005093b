"""Which share of the data is this process's, and whether the ranks agree."""
