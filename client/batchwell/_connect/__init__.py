"""Reaching a replica, and going on with another when it fails."""
