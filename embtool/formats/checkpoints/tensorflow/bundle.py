"""A tensor bundle: the variables that an index lists, and their bytes with CRCs checked."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embtool.containers.tfrecord import mask
from embtool.errors import BrokenSource
from embtool.formats.byte_rows import bytes_of
from embtool.formats.checkpoints.tensorflow import crc, protos
from embtool.formats.checkpoints.tensorflow.index import (
    index_bytes,
    read_index,
    take_varints,
    varint,
)
from embtool.formats.checkpoints.tensorflow.prefixes import data_path, index_path
from embtool.formats.checkpoints.tensorflow.protos import Proto
from embtool.formats.metadata import Malformed, parsing
from embtool.rows.readers import FileRows, LazyRows, RowReader
from embtool.rows.retyped import RetypedRows
from embtool.rows.tiled import TiledRows
from embtool.storage.blobs import CHUNK_BYTES, Blob
from embtool.storage.location import Location
from embtool.tables.bounds import MAX_HEADER_BYTES, MAX_SHARDS
from embtool.tables.dtypes import dtype_named, raw_bytes
from embtool.tables.table import BYTE, RowType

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
# Types that NumPy has, but that no table or slot may have.
_OTHER_VALUES = {8: "complex64", 10: "bool", 18: "complex128"}
WHOLE_AXIS = -1
_LONGEST_VARINT = 10

Extents = tuple[tuple[int, int], ...]  # A start and a length for each axis.
_VERSION = 1
_MOST_AXES = 254


def number_type(code: int) -> np.dtype | None:
    return dtype_named(_DTYPE_NAMES[code]) if code in _DTYPE_NAMES else None


def value_type(code: int) -> np.dtype | None:
    return np.dtype(_OTHER_VALUES[code]) if code in _OTHER_VALUES else number_type(code)


def type_name(code: int) -> str:
    names = {**_DTYPE_NAMES, **_OTHER_VALUES, STRING: "string", VARIANT: "variant"}
    return names.get(code, f"DataType {code}")


@dataclass(frozen=True)
class Slice:
    """A run of bytes in a data file: a slice of a variable or, without `extents`, all of it.

    checksum: None for new bytes, until they have been written.
    """

    extents: Extents | None
    file: int
    offset: int
    size: int
    checksum: int | None


@dataclass(frozen=True)
class Variable:
    key: str
    dtype: int
    shape: tuple[int, ...]
    slices: tuple[Slice, ...]

    @property
    def is_sliced(self) -> bool:
        return self.slices[0].extents is not None

    def box(self, part: Slice) -> tuple[range, ...]:
        """The indices that a slice holds along each axis."""
        extents = part.extents or [(0, WHOLE_AXIS)] * len(self.shape)
        return tuple(
            range(start, size if length == WHOLE_AXIS else start + length)
            for (start, length), size in zip(extents, self.shape, strict=True)
        )

    def slice_shape(self, part: Slice) -> tuple[int, ...]:
        return tuple(axis.stop - axis.start for axis in self.box(part))

    @property
    def row_starts(self) -> list[int]:
        """The first row of each of its partitions."""
        return sorted({rows.start for rows, *_ in map(self.box, self.slices) if rows})

    def is_covered(self) -> bool:
        """Whether the slices of a vector or matrix hold each value exactly once.

        They do if their corners, counted with alternating signs, cancel to those of the whole.
        """
        corners: Counter[tuple[int, int]] = Counter()
        boxes = [(self.box(part), 1) for part in self.slices]
        for box, weight in (*boxes, (tuple(map(range, self.shape)), -1)):
            rows, columns = (*box, range(1))[:2]
            for row, sign in ((rows.start, weight), (rows.stop, -weight)):
                corners[row, columns.start] += sign
                corners[row, columns.stop] -= sign
        return not any(corners.values())


class SliceBytes(RowReader):
    """A slice's bytes. Its one CRC covers them all, so the first use reads them all to check."""

    def __init__(self, file: Blob, variable: Variable, part: Slice) -> None:
        super().__init__(part.size, BYTE)
        self._file = file
        self._variable = variable
        self._piece = part
        self.costs = file.costs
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
        # From a disk, so much stays in the CPU's cache.
        buffer = raw_bytes(BYTE.empty(min(self.rows, self.costs.request_bytes // 2)))
        for position in range(start, self.rows, len(buffer) or 1):
            part = buffer[: self.rows - position]
            self._file.read_into(self._piece.offset + position, part)
            value = crc.extend(value, part)
        return mask(value)

    def _lengths(self) -> tuple[int, int]:
        """Strings start with their lengths as varints, but the CRC takes those at fixed width."""
        value, position, left = 0, 0, math.prod(self._variable.slice_shape(self._piece))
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
    data = bytes_of(stored)
    return data[take_varints(data, 0, 1)[1] + 4 :]


def variable_rows(variable: Variable, parts: Sequence[RowReader]) -> RowReader:
    """The rows of an array of numbers, put together from the bytes of its slices."""
    dtype = value_type(variable.dtype)
    assert dtype is not None
    tiles = []
    for part, stored in zip(variable.slices, parts, strict=True):
        if part.size:
            box = variable.box(part)
            row_type = RowType(dtype, tuple(map(len, box[1:])))
            tiles.append(([axis.start for axis in box], _as_rows(stored, row_type)))
    return TiledRows(variable.shape[0], RowType(dtype, variable.shape[1:]), tiles)


def _as_rows(stored: RowReader, row_type: RowType) -> RowReader:
    if not isinstance(stored, SliceBytes):
        return RetypedRows(stored, row_type)
    count = stored.rows // row_type.nbytes
    return LazyRows(count, row_type, functools.partial(stored.checked_rows, row_type), stored.costs)


class Bundle:
    """An opened checkpoint. Its index has been checked against the sizes of its data files."""

    def __init__(self, prefix: Location) -> None:
        self.prefix = prefix
        self.index = index_path(prefix)
        self.variables, self.file_count = parse_index(self.index.open())
        ends: dict[int, int] = {}
        for variable in self.variables.values():
            for part in variable.slices:
                ends[part.file] = max(ends.get(part.file, 0), part.offset + part.size)
        self.files: dict[int, Blob] = {}
        for number, end in ends.items():
            if not (path := data_path(prefix, number, self.file_count)).is_file():
                raise BrokenSource(f"{path} is missing. Copy all files of the checkpoint.")
            self.files[number] = path.open().part(0, end)

    def stored(self, variable: Variable) -> list[SliceBytes]:
        return [SliceBytes(self.files[part.file], variable, part) for part in variable.slices]

    def string(self, key: str) -> bytes | None:
        """The value of a scalar string, if the key has one."""
        variable = self.variables.get(key)
        if variable is None or (variable.dtype, variable.shape) != (STRING, ()):
            return None
        return read_string(self.stored(variable)[0])

    def rows(self, variable: Variable) -> RowReader:
        return variable_rows(variable, self.stored(variable))


def parse_index(index: Blob) -> tuple[dict[str, Variable], int]:
    """The variables by key, and the number of data files."""
    entries = read_index(index)
    with parsing(index.name):
        header = protos.parse("Header", entries.get(b"", b""))
        if not 1 <= header.num_shards <= MAX_SHARDS:
            raise Malformed("its header does not count its data files")
        if header.endianness or header.version.min_consumer > _VERSION:
            kind = "big-endian" if header.endianness else "in a newer format"
            raise BrokenSource(f"{index.name} is {kind}, which embtool does not read.")
        found = [_variable(key, entries) for key in entries if key[:1] not in (b"", b"\0")]
        for variable in found:
            if not all(0 <= part.file < header.num_shards for part in variable.slices):
                raise Malformed(f"{variable.key!r} lies in a file that it does not have")
    return {variable.key: variable for variable in found}, header.num_shards


def _variable(key: bytes, entries: dict[bytes, bytes]) -> Variable:
    entry, name = protos.parse("Entry", entries[key]), key.decode(errors="surrogateescape")
    variable = Variable(name, entry.dtype, _shape(entry), ())
    if min(variable.shape, default=0) < 0 or len(variable.shape) > _MOST_AXES:
        raise Malformed(f"{name!r} has an impossible shape")
    parts = []
    listed: list[Extents | None] = [_extents(item, variable) for item in entry.slices]
    for extents in listed or [None]:
        # A slice that names no bounds lies in the variable's own entry.
        own_key = key if extents is None or _is_whole(extents) else slice_key(key, extents)
        if own_key not in entries:
            raise Malformed(f"a slice of {name!r} is missing")
        stored = entry if own_key == key else protos.parse("Entry", entries[own_key])
        bounds = None if own_key == key else extents
        parts.append(Slice(bounds, stored.shard_id, stored.offset, stored.size, stored.crc32c))
        _check_slice(variable, parts[-1], (stored.dtype, _shape(stored)))
    variable = replace(variable, slices=tuple(parts))
    if len(variable.shape) in (1, 2) and not variable.is_covered():
        raise Malformed(f"the slices of {name!r} overlap or leave gaps")
    return variable


def _shape(entry: Proto) -> tuple[int, ...]:
    return tuple(dim.size for dim in entry.shape.dim)


def _is_whole(extents: Extents) -> bool:
    return all(extent == (0, WHOLE_AXIS) for extent in extents)


def _extents(stored: Proto, variable: Variable) -> Extents:
    extents = tuple(
        (item.start, item.length if item.HasField("length") else WHOLE_AXIS)
        for item in stored.extent
    )
    if len(extents) != len(variable.shape) or not all(
        (start, length) == (0, WHOLE_AXIS) or 0 <= start <= start + length <= size
        for (start, length), size in zip(extents, variable.shape, strict=True)
    ):
        raise Malformed(f"a slice of {variable.key!r} lies outside it")
    return extents


def _check_slice(variable: Variable, part: Slice, stored: tuple[int, tuple[int, ...]]) -> None:
    """`stored` is the dtype and the shape in the part's own entry."""
    shape, dtype = variable.slice_shape(part), value_type(variable.dtype)
    if (
        stored != (variable.dtype, shape)
        or min(part.offset, part.size) < 0
        or (dtype is not None and part.size != math.prod(shape) * dtype.itemsize)
    ):
        raise Malformed(f"the size of {variable.key!r} does not fit its shape")


def slice_key(key: bytes, extents: Extents) -> bytes:
    """The key of a slice's own entry, in an encoding that sorts as its parts do."""
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    if any(byte in key for byte in escapes):
        key = b"".join(escapes.get(byte, bytes([byte])) for byte in key)
    bounds = b"".join(_sortable(number) for extent in extents for number in extent)
    return b"\x00" + key + b"\x00\x01\x01" + bytes([len(extents)]) + bounds


def _sortable(number: int) -> bytes:
    """TensorFlow's ordered code: two's complement, with a leading bit flipped for each byte."""
    size = max(number, ~number).bit_length() // 7 + 1
    leading_bits = ((1 << size) - 1) << (7 * size)
    return ((number % 256**size) ^ leading_bits).to_bytes(size, "big")


def bundle_index(variables: Iterable[Variable], file_count: int) -> bytes:
    """The index file of these variables."""
    entries = {b"": protos.new("Header", num_shards=file_count, version={"producer": _VERSION})}
    for variable in variables:
        key = variable.key.encode(errors="surrogateescape")
        if variable.is_sliced:
            entries[key] = _entry(variable.dtype, variable.shape)
        for part in variable.slices:
            entry = _entry(variable.dtype, variable.slice_shape(part))
            entry.shard_id, entry.offset = part.file, part.offset
            entry.size, entry.crc32c = part.size, part.checksum or 0
            if part.extents is None:
                entries[key] = entry
                continue
            entries[slice_key(key, part.extents)] = entry
            entries[key].slices.add(
                extent=[
                    {"start": start, "length": None if length == WHOLE_AXIS else length}
                    for start, length in part.extents
                ]
            )
    return index_bytes({key: entry.SerializeToString() for key, entry in entries.items()})


def _entry(dtype: int, shape: tuple[int, ...]) -> Proto:
    return protos.new("Entry", dtype=dtype, shape={"dim": [{"size": size} for size in shape]})
