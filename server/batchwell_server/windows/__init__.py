"""Chunks to windows: what is shuffled together and laid out in rows."""
