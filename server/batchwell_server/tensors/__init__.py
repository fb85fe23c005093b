"""Rows of tokens to padded tensors, in the compact encodings of `run.proto`."""
