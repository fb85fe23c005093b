"""The limits on input, set above what real datasets need. `docs/data.md` states them."""

MAX_FILES = 1_000_000
# After decompression.
MAX_RECORD_BYTES = 64 << 20
# Even on_error="skip" searches only this far for the end of a record.
MAX_SKIPPED_BYTES = 1 << 30
MAX_NESTING = 100
# Of an image's file, and of the image before it is decoded.
MAX_IMAGE_BYTES = 48 << 20
MAX_IMAGE_PIXELS = 80_000_000
# For `pixel_values` as they are sent, per image and per batch.
MAX_PROCESSED_IMAGE_BYTES = 128 << 20
MAX_BATCH_PIXEL_BYTES = 1 << 30
# What a zstd or xz archive may ask its reader to keep in memory.
MAX_LOOKBACK_BYTES = 128 << 20
# An Arrow record batch or a Parquet page is read in one piece.
MAX_READ_BYTES = 1 << 30
# For the temporary copy of content that can only be read from its start, but needs random access.
MAX_COPY_BYTES = 16 << 30
# For the temporary file of a Parquet row group, and for all of those that a worker has.
MAX_SPILL_BYTES = 256 << 20
MAX_SPILLED_BYTES = 8 << 30
