"""Files to extents to chunks of records."""
