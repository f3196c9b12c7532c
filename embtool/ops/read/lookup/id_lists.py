"""Ids from a caller or from a file: opening them, and reading them as one list."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from embtool.containers.arrays import StoredArray, arrays_in_memory
from embtool.containers.detect import Container, open_container
from embtool.containers.options import RecordOptions
from embtool.errors import BadInput, listed
from embtool.storage.inputs import PathLike
from embtool.tables.ids import check_id, checked_ids
from embtool.tables.table import Table


@dataclass(frozen=True)
class IdArrays:
    """One table's arrays in a file or a mapping: `ids`, and whatever lies beside them."""

    arrays: Mapping[str, StoredArray]
    where: str


Given = Iterable[int] | Iterable[Iterable[int]]
Wanted = Given | Mapping[str, ArrayLike] | PathLike
OpenedIds = IdArrays | Container | Given


@contextlib.contextmanager
def opened_ids(ids: Wanted, table: Table, options: RecordOptions) -> Iterator[OpenedIds]:
    """Arrays, a file of records, or the caller's own values. A pipe can be opened only once."""
    if isinstance(ids, Mapping):
        yield _for_table(arrays_in_memory(ids, "lookup"), table, "lookup")
    elif not isinstance(ids, str | os.PathLike):
        yield ids
    else:
        with open_container(ids, options) as file:
            yield _for_table(file.arrays(), table, file.name) if file.has_arrays else file


def _for_table(arrays: Mapping[str, StoredArray], table: Table, where: str) -> IdArrays:
    if len(arrays) == 1 and not next(iter(arrays)).endswith("/ids"):
        return IdArrays({"ids": next(iter(arrays.values()))}, where)
    prefix = f"{table.name}/"
    own = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
    fitting = [group for group in (own, arrays) if "ids" in group]
    if len(fitting) != 1:
        raise BadInput(
            f"{where} needs one array, or one named 'ids' or {prefix + 'ids'!r}. "
            f"It holds: {listed(arrays)}."
        )
    return IdArrays(fitting[0], where)


def id_batches(ids: OpenedIds, table: Table, most: int) -> Iterator[np.ndarray]:
    """Checked ids in the order given."""
    if isinstance(ids, IdArrays):
        yield from _from_arrays(ids, table, most)
    elif isinstance(ids, Container):
        from embtool.ops.read.lookup.id_files import file_ids

        for some in file_ids(ids, table):
            yield from (some[start : start + most] for start in range(0, len(some), most))
    else:
        yield from _from_values(ids, table, most)


def _from_values(ids: Iterable[object], table: Table, most: int) -> Iterator[np.ndarray]:
    if not isinstance(ids, np.ndarray):
        ids = list(ids)
        for value in ids:
            if isinstance(value, int):  # Before NumPy turns a huge one into a float.
                check_id(value, table, "lookup")
    try:
        flat = np.asarray(ids).reshape(-1)
    except ValueError:
        raise BadInput("lookup: lists of unequal lengths are bags: give a combiner.") from None
    for start in range(0, len(flat), most):
        yield checked_ids(flat[start : start + most], table, "lookup")


def _from_arrays(given: IdArrays, table: Table, most: int) -> Iterator[np.ndarray]:
    if "weights" in given.arrays:
        raise BadInput(f"{given.where} has weights, but no offsets. Add them, or pass --combiner.")
    ids = given.arrays["ids"]
    for chunk in ids.rows(len(ids.shape)).chunks(most):
        yield checked_ids(chunk, table, given.where)
