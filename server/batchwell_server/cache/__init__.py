"""Caches computed bytes in Redis or in memory, in front of the store. Losing a value costs only time."""
