"""One pass over a stream of packets, and how far it has come."""
