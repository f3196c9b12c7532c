"""The variables that are no tables. They pass through as bytes, with their own checksums."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from embtool.engine.source import Extras
from embtool.formats.checkpoints.tensorflow import crc
from embtool.formats.checkpoints.tensorflow.bundle import Bundle
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME, VALUE
from embtool.formats.checkpoints.tensorflow.variables import (
    DTYPE_CODES,
    STRING,
    Piece,
    Variable,
    number_type,
    string_bytes,
)
from embtool.rows.readers import MemoryRows, RowReader
from embtool.tables.dtypes import raw_bytes

GLOBAL_STEP = "global_step"
# A count of saves, which numbers the files of an object checkpoint, is not among them.
_COUNTERS = (
    GLOBAL_STEP,
    *(path + VALUE for path in (GLOBAL_STEP, "optimizer/iter", "optimizer/_iterations", "step")),
)


@dataclass(frozen=True)
class Carried:
    """A variable with the bytes of each of its pieces, whose places are not yet known."""

    variable: Variable
    blobs: Sequence[RowReader]

    @classmethod
    def scalar(cls, key: str, dtype: int, data: bytes, checksum: int) -> "Carried":
        variable = Variable(key, dtype, (), (Piece(None, 0, 0, len(data), checksum),))
        return cls(variable, [MemoryRows(np.frombuffer(data, np.uint8))])

    @classmethod
    def string(cls, key: str, text: bytes) -> "Carried":
        return cls.scalar(key, STRING, *string_bytes(text))

    @classmethod
    def counter(cls, key: str, step: int, dtype: int = DTYPE_CODES["int64"]) -> "Carried":
        data = bytes(raw_bytes(np.array([step]).astype(number_type(dtype))))
        return cls.scalar(key, dtype, data, crc.checksum(data))


def find_step(bundle: Bundle) -> tuple[str | None, int]:
    """The key of the variable that counts steps, if there is one, and its value."""
    for variable in filter(None, map(bundle.variables.get, _COUNTERS)):
        dtype = number_type(variable.dtype)
        if not variable.shape and dtype is not None and dtype.kind == "i":
            stored = bundle.stored(variable)[0]
            return variable.key, max(0, int(stored.slice(0, stored.rows).view(dtype)[0]))
    return None, 0


def pack(bundle: Bundle, variables: Iterable[Variable], counter: str | None, step: int) -> Extras:
    records, blobs = [], []
    for variable in variables:
        pieces = [[piece.extents, piece.checksum] for piece in variable.pieces]
        records.append([variable.key, variable.dtype, variable.shape, pieces])
        blobs += bundle.stored(variable)
    about = {"prefix": bundle.prefix.name, "counter": counter, "step": step, "variables": records}
    return Extras(FORMAT_NAME, about, {str(number): blob for number, blob in enumerate(blobs)})


def unpack(extras: Extras) -> Iterator[Carried]:
    count = 0
    for key, dtype, shape, records in extras.about["variables"]:
        blobs = [extras.blobs[str(count + number)] for number in range(len(records))]
        pieces = tuple(
            Piece(extents and tuple(map(tuple, extents)), 0, 0, blob.rows, checksum)
            for (extents, checksum), blob in zip(records, blobs, strict=True)
        )
        count += len(blobs)
        yield Carried(Variable(key, dtype, tuple(shape), pieces), blobs)
