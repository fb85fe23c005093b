"""Bytes that were computed once, kept in Redis or in memory. Losing them costs only time."""
