"""Bytes that were computed once, kept in Redis or in memory, over the store. Losing them costs only time."""
