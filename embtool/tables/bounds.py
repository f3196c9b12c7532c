"""Bounds far above real use. Input beyond them is refused before anything is allocated."""

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
FLOAT32_MAX = 3.4028234663852886e38
EXACT_FLOATS = 2**53  # From here on, neighbouring whole numbers round to the same float64.

MAX_TABLES = 100_000
MAX_SHARDS = 1 << 20
MAX_ROWS = 1 << 48
MAX_BATCH_SIZE = INT32_MAX  # Trainers keep shapes as int32.
MAX_DIM = 1 << 20
MAX_NAME_LENGTH = 1024
MAX_HEADER_BYTES = 100 << 20
MAX_LINE_LENGTH = 16 << 20
