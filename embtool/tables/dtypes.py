"""The number types that arrays may have, bfloat16 included."""

import numpy as np

from embtool.errors import unknown

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


def dtype_named(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    if name not in FLOATS + INTEGERS:
        raise unknown("dtype", name, FLOATS)
    return np.dtype(name)


def is_float(dtype: np.dtype) -> bool:
    return dtype.name in FLOATS


def is_number(dtype: np.dtype) -> bool:
    """Whether embtool can store this dtype. Booleans and complex numbers do not count."""
    return dtype.name in FLOATS + INTEGERS


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    """What values of this dtype are computed in, and what their new slots are stored as."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def raw_bytes(values: np.ndarray) -> memoryview:
    """The memory of a contiguous array. Works for bfloat16, which has no buffer format."""
    assert values.flags.c_contiguous
    return values.reshape(-1).view(np.uint8).data


def bits(values: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, so that NaN payloads and -0 compare exactly."""
    return values.view(f"u{values.dtype.itemsize}")


def per_row(mask: np.ndarray) -> np.ndarray:
    """Which rows hold a true value."""
    return mask if mask.ndim == 1 else np.asarray(mask.any(axis=1))
