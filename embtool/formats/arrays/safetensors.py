"""The `.safetensors` format: a length, a JSON header, and the arrays back to back.

Its library maps whole files and writes from memory, so the rows are streamed here instead.
"""

import json
import math
from typing import TypedDict

import numpy as np

from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, BrokenSource
from embtool.formats.arrays.details import details_text, with_details
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.arrays.tables import array_in_file, keyed_readers, source_from_arrays
from embtool.formats.interface import Destination, Format, Hints, StoredArray
from embtool.storage.interface import Blob, Location
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.tables.dtypes import dtype_named
from embtool.units import round_up

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}


class _Entry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def _recognises(path: Location, head: bytes) -> bool:
    return head[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{" and b"\0" in head[:_LENGTH_BYTES]


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return record


def _open(path: Location) -> tuple[dict[str, StoredArray], dict[str, str]]:
    file = path.open()
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise BadInput(
            f"{path} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}."
        )
    start, size = _LENGTH_BYTES + length, file.size
    if start > size:
        raise file.cut_short()
    try:
        header = json.loads(file.read(_LENGTH_BYTES, length), object_pairs_hook=_without_repeats)
        metadata = dict(header.pop(_METADATA, None) or {})
        arrays = {key: _array(file, start, key, entry) for key, entry in header.items()}
        end = 0
        for low, high in sorted(entry["data_offsets"] for entry in header.values()):
            if low != end or high < low:
                raise ValueError("its arrays overlap or leave gaps")
            end = high
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BrokenSource(f"{path} has a damaged header: {error}.") from None
    if start + end != size:
        cause = "is cut short" if start + end > size else "has bytes after its last array"
        raise BrokenSource(f"{path} {cause}: it has {size:,} bytes, not {start + end:,}.")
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


def _read(path: Location, hints: Hints) -> Source:
    arrays, metadata = _open(path)
    source = source_from_arrays(path, FORMAT.name, arrays)
    return source.with_tables(
        with_details(table, metadata.get(f"embtool/{name}"), path)
        for name, table in source.tables.items()
    )


def _write(source: Source, destination: Destination) -> Sink:
    # Widest first, so that every array starts at a multiple of its item size.
    by_width = sorted(
        keyed_readers(source).items(), key=lambda item: -item[1].row_type.dtype.itemsize
    )
    details = {f"embtool/{name}": details_text(spec) for name, spec in source.specs.items()}
    header: dict[str, object] = {_METADATA: details}
    end = 0
    for key, reader in by_width:
        start, end = end, end + reader.rows * reader.row_type.nbytes
        header[key] = {
            "dtype": _CODES[reader.row_type.dtype.name],
            "shape": [reader.rows, *reader.row_type.shape],
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text = text.ljust(round_up(len(text), _LENGTH_BYTES))
    prologue = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return StreamSink(destination.file(), dict(by_width), prologue)


FORMAT = Format(
    "safetensors",
    _recognises,
    _read,
    _write,
    (".safetensors",),
    arrays=lambda path: _open(path)[0],
    has_scales=True,
)
