"""Lists of ids from a caller or from a file, in batches."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from embtool.core.errors import BadInput, listed
from embtool.core.ids import check_id, checked_ids
from embtool.core.tables import Table
from embtool.storage.delimited import Delimited, is_number, parse_integer
from embtool.storage.files import spooled
from embtool.storage.inputs import Input, is_stream, open_input
from embtool.storage.text import column_name, lines, text_head

Ids = Iterable[int] | np.ndarray | str | os.PathLike[str]
_ID_COLUMNS = ("id", "ids")
_PLAIN = re.compile(r"[0-9\s]*", re.A)


def id_batches(ids: Ids, table: Table, most: int) -> Iterator[np.ndarray]:
    """Checked ids in the order given. A path names a file of them: text, `.npy` or `.npz`."""
    if isinstance(ids, str | os.PathLike):
        yield from _from_file(Path(ids), table, most)
        return
    if not isinstance(ids, np.ndarray):
        ids = list(ids)
        for value in ids:
            if isinstance(value, int):  # Before NumPy turns a huge one into a float.
                check_id(value, table, "lookup")
    flat = np.asarray(ids).reshape(-1)
    for start in range(0, len(flat), most):
        yield checked_ids(flat[start : start + most], table, "lookup")


def _from_file(path: Path, table: Table, most: int) -> Iterator[np.ndarray]:
    with open_input(path) as stream:
        if not stream.head:
            raise BadInput(f"{stream.name} is empty.")
        if "\0" not in text_head(stream):
            values = _from_text(stream, table)
            while len(batch := np.fromiter(itertools.islice(values, most), np.int64)):
                yield batch
        elif is_stream(path):
            with spooled(stream.buffered()) as copy:
                yield from _from_arrays(copy, stream.name, table, most)
        else:
            yield from _from_arrays(path, stream.name, table, most)


def _from_arrays(path: Path, name: str, table: Table, most: int) -> Iterator[np.ndarray]:
    from embtool.formats.catalog import open_arrays

    arrays = open_arrays(path)
    keys = [key for key in arrays if len(arrays) == 1 or key in ("ids", f"{table.name}/ids")]
    if len(keys) != 1:
        raise BadInput(f"{name} needs one array, or one named 'ids'. It holds: {listed(arrays)}.")
    array = arrays[keys[0]]
    for chunk in array.rows(len(array.shape)).chunks(most):
        yield checked_ids(chunk, table, name)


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
