"""The limits on input, set above what people really bring. `docs/data.md` states them."""

MAX_FILES = 1_000_000
# After decompression.
MAX_RECORD_BYTES = 64 << 20
# Even on_error="skip" searches only this far for the end of a record.
MAX_SKIPPED_BYTES = 1 << 30
MAX_NESTING = 100
# Of an image's file, and of the image before it is decoded.
MAX_IMAGE_BYTES = 48 << 20
MAX_IMAGE_PIXELS = 80_000_000
# Of the bytes that `pixel_values` travel as, for one image and for one batch.
MAX_PROCESSED_IMAGE_BYTES = 128 << 20
MAX_BATCH_PIXEL_BYTES = 1 << 30
# What a zstd or xz archive may ask its reader to keep in memory.
MAX_LOOKBACK_BYTES = 128 << 20
# An Arrow record batch or a Parquet page is read in one piece.
MAX_READ_BYTES = 1 << 30
# Content that can be read only from its start, but is needed in another order, is copied to a temporary file.
MAX_COPY_BYTES = 16 << 30
