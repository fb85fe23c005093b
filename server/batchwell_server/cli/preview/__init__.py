"""Real batches, decoded for a terminal or a page."""
