"""The length of each row, for rows of any dtype and magnitude."""

import numpy as np

_LEAST_EXACT = 1e-150  # Below this, the squares of a float64 row lose digits.


def row_norms(values: np.ndarray) -> np.ndarray:
    """The Euclidean norm of each row, in float64. It is NaN for a row that holds a NaN."""
    with np.errstate(all="ignore"):
        wide = (values if values.ndim == 2 else values[:, None]).astype(np.float64, copy=False)
        norms = np.sqrt(np.einsum("ij,ij->i", wide, wide))
        if (extreme := np.isinf(norms) | (norms < _LEAST_EXACT)).any():
            extreme &= wide.any(axis=1)
            norms[extreme] = np.hypot.reduce(wide[extreme], axis=1, initial=0)
    return norms
