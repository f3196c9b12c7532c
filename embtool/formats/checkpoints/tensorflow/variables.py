"""A checkpoint's variables: where the bytes of each lie, and reading them with CRCs checked."""

import math
import threading
from collections import Counter
from dataclasses import dataclass

import numpy as np

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.tensorflow import crc
from embtool.formats.checkpoints.tensorflow.index import Malformed, take_varints, varint
from embtool.rows.readers import FileRows, RowReader
from embtool.storage.interface import CHUNK_BYTES, Blob
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.tables.dtypes import dtype_named, raw_bytes
from embtool.tables.table import RowType

STRING, VARIANT = 7, 21
DTYPE_CODES = {
    "float32": 1,
    "float64": 2,
    "bfloat16": 14,
    "float16": 19,
    "int8": 6,
    "int16": 5,
    "int32": 3,
    "int64": 9,
    "uint8": 4,
    "uint16": 17,
    "uint32": 22,
    "uint64": 23,
}
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}
WHOLE_AXIS = -1
BYTE = RowType(np.dtype(np.uint8), ())
_LONGEST_VARINT = 10

Extents = tuple[tuple[int, int], ...]  # A start and a length for each axis.


def number_type(code: int) -> np.dtype | None:
    return dtype_named(_DTYPE_NAMES[code]) if code in _DTYPE_NAMES else None


@dataclass(frozen=True)
class Piece:
    """A run of bytes in a data file: a slice of a variable or, without `extents`, all of it."""

    extents: Extents | None
    file: int
    offset: int
    size: int
    checksum: int


@dataclass(frozen=True)
class Variable:
    key: str
    dtype: int
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @property
    def is_sliced(self) -> bool:
        return self.pieces[0].extents is not None

    def box(self, piece: Piece) -> tuple[range, ...]:
        """The indices that a piece holds along each axis."""
        extents = piece.extents or [(0, WHOLE_AXIS)] * len(self.shape)
        return tuple(
            range(start, size if length == WHOLE_AXIS else start + length)
            for (start, length), size in zip(extents, self.shape, strict=True)
        )

    def piece_shape(self, piece: Piece) -> tuple[int, ...]:
        return tuple(axis.stop - axis.start for axis in self.box(piece))

    @property
    def row_starts(self) -> list[int]:
        """The first row of each of its partitions."""
        return sorted({rows.start for rows, *_ in map(self.box, self.pieces) if rows})

    def is_covered(self) -> bool:
        """Whether the pieces of a vector or matrix hold each value exactly once.

        They do if their corners, counted with alternating signs, cancel to those of the whole.
        """
        corners: Counter[tuple[int, int]] = Counter()
        boxes = [(self.box(piece), 1) for piece in self.pieces]
        for box, weight in (*boxes, (tuple(map(range, self.shape)), -1)):
            rows, columns = (*box, range(1))[:2]
            for row, sign in ((rows.start, weight), (rows.stop, -weight)):
                corners[row, columns.start] += sign
                corners[row, columns.stop] -= sign
        return not any(corners.values())


class PieceBytes(RowReader):
    """A piece's bytes. Its one CRC covers them all, so the first use reads them all to check."""

    def __init__(self, file: Blob, variable: Variable, piece: Piece) -> None:
        super().__init__(piece.size, BYTE)
        self._file = file
        self._variable = variable
        self._piece = piece
        self._checked = variable.dtype == VARIANT  # Opaque: it travels with its own CRC.
        self._lock = threading.Lock()

    def read(self, start: int, out: np.ndarray) -> None:
        self.checked_rows(BYTE).read(start, out)

    def checked_rows(self, row_type: RowType) -> RowReader:
        with self._lock:
            if not self._checked and self._checksum() != self._piece.checksum:
                box = self._variable.box(self._piece)
                rows = f", rows {box[0].start:,} to {box[0].stop - 1:,}," if box else ""
                raise BrokenSource(
                    f"{self._file.name} is damaged: {self._variable.key!r}{rows} "
                    "fails its CRC check."
                )
            self._checked = True
        return FileRows(self._file, self._piece.offset, self.rows // row_type.nbytes, row_type)

    def _checksum(self) -> int | None:
        try:
            value, start = self._lengths() if self._variable.dtype == STRING else (0, 0)
        except Malformed:
            return None
        buffer = raw_bytes(BYTE.empty(min(self.rows, CHUNK_BYTES // 8)))  # Stays in the cache.
        for position in range(start, self.rows, len(buffer) or 1):
            part = buffer[: self.rows - position]
            self._file.read_into(self._piece.offset + position, part)
            value = crc.extend(value, part)
        return crc.mask(value)

    def _lengths(self) -> tuple[int, int]:
        """Strings start with their lengths as varints, but the CRC takes those at fixed width."""
        value, position, left = 0, 0, math.prod(self._variable.piece_shape(self._piece))
        while left:
            count = min(left, CHUNK_BYTES // _LONGEST_VARINT)
            size = min(count * _LONGEST_VARINT, self.rows - position)
            data = bytes(self._file.read(self._piece.offset + position, size))
            lengths, used = take_varints(data, 0, count)
            fixed = b"".join(_fixed_width(length) for length in lengths)
            value, position, left = crc.extend(value, fixed), position + used, left - count
        return value, position


def _fixed_width(length: int) -> bytes:
    return (length % (1 << 64)).to_bytes(8 if length >> 32 else 4, "little")


def string_bytes(text: bytes) -> tuple[bytes, int]:
    """A scalar string as it is stored, and its checksum."""
    length = _fixed_width(len(text))
    body = crc.checksum(length).to_bytes(4, "little") + text
    return varint(len(text)) + body, crc.checksum(length + body)


def read_string(stored: RowReader) -> bytes:
    """The value of a scalar string, from its stored bytes."""
    if stored.rows > 10 * MAX_HEADER_BYTES:
        raise Malformed(f"a record of {stored.rows:,} bytes is too large")
    data = stored.slice(0, stored.rows).tobytes()
    return data[take_varints(data, 0, 1)[1] + 4 :]


class VariableRows(RowReader):
    """The rows of a vector or matrix of numbers, put together from slices of any shape."""

    def __init__(self, variable: Variable, pieces: list[PieceBytes]) -> None:
        dtype = number_type(variable.dtype)
        assert dtype is not None
        super().__init__(variable.shape[0], RowType(dtype, variable.shape[1:]))
        self._parts = [
            (variable.box(piece), stored)
            for piece, stored in zip(variable.pieces, pieces, strict=True)
            if piece.size
        ]
        self._starts = np.array([box[0].start for box, _ in self._parts])
        self._stops = np.array([box[0].stop for box, _ in self._parts])
        self._checked: dict[int, tuple[range, tuple[slice, ...], RowReader]] = {}

    def _part(self, number: int) -> tuple[range, tuple[slice, ...], RowReader]:
        """A slice's rows, its columns, and a reader."""
        if number not in self._checked:
            (rows, *rest), stored = self._parts[number]
            reader = stored.checked_rows(RowType(self.row_type.dtype, tuple(map(len, rest))))
            self._checked[number] = rows, tuple(slice(at.start, at.stop) for at in rest), reader
        return self._checked[number]

    def read(self, start: int, out: np.ndarray) -> None:
        stop = start + len(out)
        for number in np.flatnonzero((self._starts < stop) & (self._stops > start)).tolist():
            rows, columns, reader = self._part(number)
            low, high = max(start, rows.start), min(stop, rows.stop)
            if reader.row_type == self.row_type:
                reader.read(low - rows.start, out[low - start : high - start])
                continue
            for first in range(low, high, reader.chunk_rows):
                last = min(first + reader.chunk_rows, high)
                values = reader.slice(first - rows.start, last - rows.start)
                out[(slice(first - start, last - start), *columns)] = values

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        lows, highs = np.searchsorted(ids, self._starts), np.searchsorted(ids, self._stops)
        for number in np.flatnonzero(lows < highs).tolist():
            rows, columns, reader = self._part(number)
            some = slice(lows[number], highs[number])
            first, last = int(ids[some.start]), int(ids[some.stop - 1])
            if reader.row_type == self.row_type and last - first == some.stop - some.start - 1:
                reader.read(first - rows.start, out[some])  # A run of ids, in a mod shard.
            else:
                out[(some, *columns)] = reader.take(ids[some] - rows.start)
