"""Turn arrays into batches on their device, and keep the counts that a trainer sees."""
