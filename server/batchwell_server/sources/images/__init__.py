"""A record's images: where they stand in its conversation, where their files are, and their sizes."""
