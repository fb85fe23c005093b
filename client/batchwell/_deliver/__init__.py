"""Arrays to batches on their device, and the counts that a trainer sees."""
