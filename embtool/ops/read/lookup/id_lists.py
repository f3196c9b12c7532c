"""Ids from a caller or from a file: opening them, and reading them as one list."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from embtool.containers.arrays import StoredArray
from embtool.errors import BadInput, listed
from embtool.formats.catalog import open_arrays
from embtool.gradients.inputs import arrays_in_memory, is_binary
from embtool.storage.delimited import Delimited, is_number, parse_integer
from embtool.storage.inputs import Input, locate, open_input
from embtool.storage.text import column_name, lines, text_head
from embtool.tables.ids import check_id, checked_ids
from embtool.tables.table import Table

_ID_COLUMNS = ("id", "ids")
_PLAIN = re.compile(r"[0-9\s]*", re.A)


@dataclass(frozen=True)
class IdArrays:
    """One table's arrays in a file or a mapping: `ids`, and whatever lies beside them."""

    arrays: Mapping[str, StoredArray]
    where: str


Wanted = Iterable[int] | Iterable[Iterable[int]] | Mapping[str, Any] | str | os.PathLike[str]
OpenedIds = IdArrays | Input | Iterable[Any]


@contextlib.contextmanager
def opened_ids(ids: Wanted, table: Table) -> Iterator[OpenedIds]:
    """Arrays, a stream of text, or the caller's own values. A pipe can be opened only once."""
    if isinstance(ids, Mapping):
        yield _for_table(arrays_in_memory(ids, "lookup"), table, "lookup")
    elif not isinstance(ids, str | os.PathLike):
        yield ids
    else:
        with open_input(locate(ids)) as stream:
            if not stream.head:
                raise BadInput(f"{stream.name} is empty.")
            if is_binary(stream):
                yield _for_table(open_arrays(stream.as_file()), table, stream.name)
            else:
                yield stream


def _for_table(arrays: Mapping[str, StoredArray], table: Table, where: str) -> IdArrays:
    if len(arrays) == 1:
        return IdArrays({"ids": next(iter(arrays.values()))}, where)
    prefix = f"{table.name}/"
    own = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
    fitting = [group for group in (own, arrays) if "ids" in group]
    if len(fitting) != 1:
        raise BadInput(f"{where} needs one array, or one named 'ids'. It holds: {listed(arrays)}.")
    return IdArrays(fitting[0], where)


def id_batches(ids: OpenedIds, table: Table, most: int) -> Iterator[np.ndarray]:
    """Checked ids in the order given."""
    if isinstance(ids, IdArrays):
        yield from _from_arrays(ids, table, most)
    elif isinstance(ids, Input):
        values = _from_text(ids, table)
        while len(batch := np.fromiter(itertools.islice(values, most), np.int64)):
            yield batch
    else:
        yield from _from_values(ids, table, most)


def _from_values(ids: Iterable[Any], table: Table, most: int) -> Iterator[np.ndarray]:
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


def _from_text(stream: Input, table: Table) -> Iterator[int]:
    for number, cell in _cells(stream):
        plain = cell.isascii() and cell.isdigit() and len(cell) < 20
        if not plain or (value := int(cell)) >= table.rows:
            where = f"{stream.name}, line {number}"
            check_id(value := parse_integer(cell, f"{where}: table {table.name!r}"), table, where)
        yield value


def _cells(stream: Input) -> Iterator[tuple[int, str]]:
    """Ids between white space, or a column: the only one, or the one headed `id`."""
    if _PLAIN.fullmatch(text_head(stream)):
        return (
            (number, cell) for number, line in enumerate(lines(stream), 1) for cell in line.split()
        )
    sheet = Delimited(stream, columns=_ID_COLUMNS)
    header = [column_name(cell) for cell in sheet.first]
    named = [index for index, name in enumerate(header) if name in _ID_COLUMNS]
    if len(named) > 1:
        raise BadInput(f"{stream.name} has several columns of ids. Keep one.")
    if named:
        return (
            (number, cells[named[0]]) for number, cells in itertools.islice(sheet.rows, 1, None)
        )
    if sheet.width > 1:
        cause = "has several columns" if all(map(is_number, sheet.first)) else "has no column 'id'"
        raise BadInput(f"{stream.name} {cause}. Write one id a line, or head their column 'id'.")
    return ((number, cells[0]) for number, cells in sheet.rows)
