"""The durable tier under the cache: values in a folder or an object store."""
