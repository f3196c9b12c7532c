"""A named array of a container, wherever its bytes lie."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from embtool.errors import BadInput, BrokenSource
from embtool.rows.readers import FileRows, LazyRows, MemoryRows, RowReader
from embtool.storage.blobs import Blob, Costs
from embtool.tables.table import RowType

_PICKLED = np.dtype(object, metadata={"pickled": True})  # HDF5's strings are objects too.


@dataclass(frozen=True)
class StoredArray:
    """An array of any rank in a file. `rows(n)` reads it with its first n axes as the rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[int], RowReader]

    def __str__(self) -> str:
        return f"{list(self.shape)} {self.dtype.name}"


def array_in_memory(values: np.ndarray) -> StoredArray:
    def rows(lead: int) -> RowReader:
        return MemoryRows(values.reshape(math.prod(values.shape[:lead]), *values.shape[lead:]))

    return StoredArray(values.shape, values.dtype, rows)


def arrays_in_memory(arrays: Mapping[str, ArrayLike], where: str) -> dict[str, StoredArray]:
    """A caller's own arrays, as if from a file."""
    try:
        return {key: array_in_memory(np.asarray(values)) for key, values in arrays.items()}
    except ValueError:
        raise BadInput(f"{where}: the rows of an array differ in length.") from None


def array_in_file(
    file: Blob, offset: int, shape: tuple[int, ...], dtype: np.dtype, fortran: bool = False
) -> StoredArray:
    def rows(lead: int) -> RowReader:
        if fortran and len(shape) > 1:
            flat = FileRows(file, offset, math.prod(shape), RowType(dtype, ()))
            return _FortranRows(flat, shape[:lead], shape[lead:])
        return FileRows(file, offset, math.prod(shape[:lead]), RowType(dtype, shape[lead:]))

    return StoredArray(shape, dtype, rows)


def lazy_array(
    shape: tuple[int, ...], dtype: np.dtype, make: Callable[[], StoredArray], costs: Costs
) -> StoredArray:
    """An array that is costly to reach: each reader calls `make` when it is first read."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")

    def rows(lead: int) -> RowReader:
        row_type = RowType(native, shape[lead:])
        return LazyRows(math.prod(shape[:lead]), row_type, lambda: make().rows(lead), costs)

    return StoredArray(shape, dtype, rows)


def pickled_array(shape: tuple[int, ...], where: object) -> StoredArray:
    """An array of Python objects. It is listed, so that its absence changes no meaning."""

    def refuse(lead: int) -> RowReader:
        raise BadInput(f"{where} holds pickled objects, which embtool never loads.")

    return StoredArray(shape, _PICKLED, refuse)


def is_pickled(array: StoredArray) -> bool:
    return array.dtype.metadata == _PICKLED.metadata


def check_fits(shape: Sequence[int], dtype: np.dtype, available: int, where: object) -> None:
    """A header is believed only as far as there are bytes behind it."""
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or needed > available:
        raise BrokenSource(
            f"{where} is cut short: {list(shape)} {dtype.name} takes {needed:,} bytes, "
            f"but only {max(available, 0):,} are there."
        )


class _FortranRows(RowReader):
    """Rows of an array whose first axis varies fastest: each column lies in one piece."""

    def __init__(self, flat: RowReader, lead: tuple[int, ...], rest: tuple[int, ...]) -> None:
        super().__init__(math.prod(lead), RowType(flat.row_type.dtype, rest))
        self.costs = flat.costs
        self._flat = flat
        self._lead = lead

    def read(self, start: int, out: np.ndarray) -> None:
        if len(self._lead) > 1:
            self.gather(np.arange(start, start + len(out)), out)
            return
        for first, column in self._columns(out):
            column[...] = self._flat.slice(first + start, first + start + len(out))

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        places = np.ravel_multi_index(np.unravel_index(ids, self._lead), self._lead, order="F")
        order = np.argsort(places)
        for first, column in self._columns(out):
            column[order] = self._flat.take(first + places[order])

    def _columns(self, out: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
        for number, index in enumerate(np.ndindex(self.row_type.shape[::-1])):
            yield number * self.rows, out[(slice(None), *index[::-1])]
