"""Processes that do the heavy work, so that the front end never blocks and a crash costs one call."""
