"""Turns rows of tokens into padded tensors, in the compact encodings of `run.proto`."""
