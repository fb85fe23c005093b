"""The batchwell service. Nothing here is public: use the `batchwell` command and client."""
