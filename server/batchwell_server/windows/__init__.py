"""Builds windows from chunks. A window's examples are shuffled together and laid out in rows."""
