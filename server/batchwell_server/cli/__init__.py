"""The `batchwell` command."""
