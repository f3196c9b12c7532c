"""The length of each row, for rows of any dtype and magnitude."""

import numpy as np

_LEAST_EXACT = 1e-150  # Below this, the squares of a float64 row lose digits.


def row_norms(values: np.ndarray, wide: np.ndarray | None = None) -> np.ndarray:
    """The Euclidean norm of each row, in float64. It is NaN for a row that holds a NaN.

    wide: the values as float64, if the caller has made them already.
    """
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64, copy=False) if wide is None else wide
        wide = wide if wide.ndim == 2 else wide[:, None]
        norms = np.sqrt(np.einsum("ij,ij->i", wide, wide))
        if values.itemsize < wide.itemsize:  # The squares of narrower numbers always fit.
            return norms
        if (extreme := np.isinf(norms) | (norms < _LEAST_EXACT)).any():
            extreme &= wide.any(axis=1)
            norms[extreme] = np.hypot.reduce(wide[extreme], axis=1, initial=0)
    return norms
