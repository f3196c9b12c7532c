"""The scalars in which trainers count their steps."""

import numpy as np

from embtool.errors import BadInput
from embtool.rows.readers import RowReader


def step_in(counter: RowReader) -> int:
    """A value that is negative or not finite counts as no step."""
    return max(0, int(np.nan_to_num(counter.slice(0, 1)[0], posinf=0)))


def counter_at(step: int, dtype: np.dtype, key: str) -> np.ndarray:
    """The value of the counter `key`, as an array of one row."""
    if dtype.kind in "iu" and step > np.iinfo(dtype).max:
        raise BadInput(f"step {step:,} does not fit the checkpoint's {dtype} counter, {key!r}.")
    return np.array([step], dtype)
