"""Bounds far above real use. Input beyond them is refused before anything is allocated."""

MAX_TABLES = 100_000
MAX_SHARDS = 1 << 20
MAX_ROWS = 1 << 48
MAX_BATCH_SIZE = (1 << 31) - 1  # Trainers keep shapes as int32.
MAX_DIM = 1 << 20
MAX_NAME_LENGTH = 1024
MAX_HEADER_BYTES = 100 << 20
MAX_LINE_LENGTH = 16 << 20
