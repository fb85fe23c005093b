"""The gRPC contract, generated from `proto/batchwell/v1`."""
