"""The arrays in a `.safetensors` file: a length, a JSON header, and the arrays back to back."""

import json
import math
from typing import TypedDict

import numpy as np

from embtool.containers.arrays import StoredArray, array_in_file
from embtool.errors import BadInput, BrokenSource
from embtool.storage.blobs import Blob
from embtool.storage.location import Location
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.tables.dtypes import dtype_named

LENGTH_BYTES = 8
METADATA = "__metadata__"
_DTYPES = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
CODES = {name: code for code, name in _DTYPES.items()}


class _Entry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return record


def open_safetensors(path: Location) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """The arrays and the metadata."""
    file = path.open()
    return parse_header(file, file.size)


def parse_header(file: Blob, size: int) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """Of a file that has, or is going to have, `size` bytes."""
    length = int.from_bytes(file.read(0, LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise BadInput(
            f"{file.name} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}."
        )
    start = LENGTH_BYTES + length
    if start > size:
        raise file.cut_short()
    try:
        header = json.loads(file.read(LENGTH_BYTES, length), object_pairs_hook=_without_repeats)
        metadata = dict(header.pop(METADATA, None) or {})
        arrays = {key: _array(file, start, key, entry) for key, entry in header.items()}
        end = 0
        for low, high in sorted(entry["data_offsets"] for entry in header.values()):
            if low != end or high < low:
                raise ValueError("its arrays overlap or leave gaps")
            end = high
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BrokenSource(f"{file.name} has a damaged header: {error}.") from None
    if start + end != size:
        cause = "is cut short" if start + end > size else "has bytes after its last array"
        raise BrokenSource(f"{file.name} {cause}: it has {size:,} bytes, not {start + end:,}.")
    return arrays, metadata


def _array(file: Blob, start: int, key: str, entry: _Entry) -> StoredArray:
    shape, (low, high) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, low, high)):
        raise ValueError(f"{key!r} has a bad shape or offset")
    if entry["dtype"] not in _DTYPES:  # Booleans, say, or 8-bit floats: listed but never read.
        return array_in_file(file, start + low, shape, np.dtype("V1"))
    dtype = dtype_named(_DTYPES[entry["dtype"]])
    if math.prod(shape) * dtype.itemsize != high - low:
        raise ValueError(f"the shape of {key!r} does not fit its offsets")
    return array_in_file(file, start + low, shape, dtype)
