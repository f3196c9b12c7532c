"""What the host works out for the kernels: distinct ids, and shapes from a short list."""

import numpy as np

from embtool.tables.bounds import INT32_MAX
from embtool.tables.ids import sorted_with_order, starts_of_runs
from embtool.units import ceil_div

NOWHERE = INT32_MAX  # Past the end of any array, so kernels drop what goes there.
_STAGED_VALUES = 1 << 18
_MOST_STAGED_ROWS = 4096


def staged_rows(dim: int) -> int:
    """How many rows go to the device at a time: so few that they stay in a CPU's cache."""
    return min(1 << (max(4, _STAGED_VALUES // dim).bit_length() - 1), _MOST_STAGED_ROWS)


def padded_size(count: int, chunk: int) -> int:
    """Round up to whole chunks, whose number is a power of two or three quarters of one."""
    chunks = max(1, ceil_div(count, chunk))
    size = 1 << (chunks - 1).bit_length()
    return chunk * (size // 4 * 3 if chunks <= size // 4 * 3 else size)


def distinct_with_places(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct ids, and each id's index among them."""
    ordered, order = sorted_with_order(ids)
    first = starts_of_runs(ordered)
    places = np.empty(len(ids), np.int32)
    places[order] = first.cumsum(dtype=np.int32) - 1
    return ordered.compress(first), places
