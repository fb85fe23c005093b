"""A packet's compact encodings to arrays. The server's commands use this too, so it needs no torch."""
