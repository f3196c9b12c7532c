"""The entries of an index as variables, and back. TensorFlow calls this a tensor bundle."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.tensorflow import protos
from embtool.formats.checkpoints.tensorflow.index import Malformed, index_bytes, read_index
from embtool.formats.checkpoints.tensorflow.prefixes import data_path, index_path
from embtool.formats.checkpoints.tensorflow.variables import (
    WHOLE_AXIS,
    Extents,
    Piece,
    PieceBytes,
    Variable,
    VariableRows,
    number_type,
)
from embtool.rows.readers import RowReader
from embtool.storage.interface import Blob, Location
from embtool.tables.bounds import MAX_SHARDS

_VERSION = 1
_MOST_AXES = 254


class Bundle:
    """An opened checkpoint. Its index has been checked against the sizes of its data files."""

    def __init__(self, prefix: Location) -> None:
        self.prefix = prefix
        self.index = index_path(prefix)
        entries = read_index(self.index)
        try:
            self.file_count = self._read_header(entries)
            found = (_variable(key, entries) for key in entries if key[:1] not in (b"", b"\0"))
            self.variables = {variable.key: variable for variable in found}
        except Malformed as error:
            raise self.damaged(error) from None
        self.files = self._open_files()

    def damaged(self, cause: object) -> BrokenSource:
        return BrokenSource(f"{self.index} is damaged: {cause}.")

    def _read_header(self, entries: dict[bytes, bytes]) -> int:
        header = protos.parse("Header", entries.get(b"", b""))
        if not 1 <= header.num_shards <= MAX_SHARDS:
            raise Malformed("its header does not count its data files")
        if header.endianness or header.version.min_consumer > _VERSION:
            kind = "big-endian" if header.endianness else "in a newer format"
            raise BrokenSource(f"{self.index} is {kind}, which embtool does not read.")
        return header.num_shards

    def _open_files(self) -> dict[int, Blob]:
        ends: dict[int, int] = {}
        for variable in self.variables.values():
            for piece in variable.pieces:
                if not 0 <= piece.file < self.file_count:
                    raise self.damaged(f"{variable.key!r} lies in a file that it does not have")
                ends[piece.file] = max(ends.get(piece.file, 0), piece.offset + piece.size)
        files = {}
        for number, end in ends.items():
            if not (path := data_path(self.prefix, number, self.file_count)).is_file():
                raise BrokenSource(f"{path} is missing. Copy all files of the checkpoint.")
            files[number] = path.open().part(0, end)
        return files

    def stored(self, variable: Variable) -> list[PieceBytes]:
        return [PieceBytes(self.files[piece.file], variable, piece) for piece in variable.pieces]

    def rows(self, variable: Variable) -> RowReader:
        return VariableRows(variable, self.stored(variable))


def _variable(key: bytes, entries: dict[bytes, bytes]) -> Variable:
    entry, name = protos.parse("Entry", entries[key]), key.decode(errors="surrogateescape")
    variable = Variable(name, entry.dtype, _shape(entry), ())
    if min(variable.shape, default=0) < 0 or len(variable.shape) > _MOST_AXES:
        raise Malformed(f"{name!r} has an impossible shape")
    pieces = []
    slices: list[Extents | None] = [_extents(item, variable) for item in entry.slices]
    for extents in slices or [None]:
        # A slice that names no bounds lies in the variable's own entry.
        own_key = key if extents is None or _is_whole(extents) else slice_key(key, extents)
        if own_key not in entries:
            raise Malformed(f"a slice of {name!r} is missing")
        stored = entry if own_key == key else protos.parse("Entry", entries[own_key])
        bounds = None if own_key == key else extents
        pieces.append(Piece(bounds, stored.shard_id, stored.offset, stored.size, stored.crc32c))
        _check_piece(variable, pieces[-1], (stored.dtype, _shape(stored)))
    variable = replace(variable, pieces=tuple(pieces))
    if len(variable.shape) in (1, 2) and not variable.is_covered():
        raise Malformed(f"the slices of {name!r} overlap or leave gaps")
    return variable


def _shape(entry: Any) -> tuple[int, ...]:
    return tuple(dim.size for dim in entry.shape.dim)


def _is_whole(extents: Extents) -> bool:
    return all(extent == (0, WHOLE_AXIS) for extent in extents)


def _extents(stored: Any, variable: Variable) -> Extents:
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


def _check_piece(variable: Variable, piece: Piece, stored: tuple[int, tuple[int, ...]]) -> None:
    """`stored` is the dtype and the shape in the piece's own entry."""
    shape, dtype = variable.piece_shape(piece), number_type(variable.dtype)
    if (
        stored != (variable.dtype, shape)
        or min(piece.offset, piece.size) < 0
        or (dtype is not None and piece.size != math.prod(shape) * dtype.itemsize)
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
    size = max(number, ~number).bit_length() // 7 + 1
    return ((number % 256**size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def bundle_index(variables: Iterable[Variable], file_count: int) -> bytes:
    """The index file of these variables."""
    entries = {b"": protos.new("Header", num_shards=file_count, version={"producer": _VERSION})}
    for variable in variables:
        key = variable.key.encode(errors="surrogateescape")
        if variable.is_sliced:
            entries[key] = _entry(variable.dtype, variable.shape)
        for piece in variable.pieces:
            entry = _entry(variable.dtype, variable.piece_shape(piece))
            entry.shard_id, entry.offset = piece.file, piece.offset
            entry.size, entry.crc32c = piece.size, piece.checksum
            if piece.extents is None:
                entries[key] = entry
                continue
            entries[slice_key(key, piece.extents)] = entry
            entries[key].slices.add(
                extent=[
                    {"start": start, "length": None if length == WHOLE_AXIS else length}
                    for start, length in piece.extents
                ]
            )
    return index_bytes({key: entry.SerializeToString() for key, entry in entries.items()})


def _entry(dtype: int, shape: tuple[int, ...]) -> Any:
    return protos.new("Entry", dtype=dtype, shape={"dim": [{"size": size} for size in shape]})
