"""Increments: the rows that changed between two versions, in `.h5`, `.npz` or `.safetensors`.

No key is named as a table's would be, and opening one as a source is refused.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields

import numpy as np

from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container
from embtool.engine.sink import Sink
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput
from embtool.formats.arrays import h5, npz, safetensors
from embtool.formats.arrays.key_arrays import checked_keys
from embtool.formats.byte_rows import json_of, json_reader
from embtool.formats.interface import Destination, Format
from embtool.formats.metadata import Malformed, parsing, reading_back
from embtool.rows.readers import RowReader
from embtool.rows.sorting.edits import RowEdit
from embtool.rows.sorting.key_lists import KeyText
from embtool.tables.bounds import MAX_HEADER_BYTES, MAX_ROWS
from embtool.tables.table import ID, PARAMETERS, ROW_SCALES, RowType, Table

FORMATS = {item.name: item for item in (h5.FORMAT, npz.FORMAT, safetensors.FORMAT)}
_MARK, _ABOUT, _IDS, _NEW = "embtool_increment", "about", "changed_ids", "new_"
_KEY_ARRAYS = ("added_key_ends", "added_key_text")


@dataclass(frozen=True)
class Vocabulary:
    """Of a table whose rows were added, dropped or moved.

    hashes: of the arrays that say which, and of those with the added keys, if it has keys.
    """

    base_rows: int
    hashes: Mapping[str, str]


@dataclass(frozen=True)
class Header:
    """Of one table: its size, its new step, and hashes.

    base: of each whole array before the change. int8 counts as the float32 that it loads as.
    ids, values: of the changed ids, and of each array's new rows.
    keys: of all the keys before the change, if the table has any.
    """

    rows: int
    step: int
    changed: int
    base: Mapping[str, str]
    ids: str
    values: Mapping[str, str]
    keys: str | None = None
    vocabulary: Vocabulary | None = None


@dataclass(frozen=True)
class ChangedRows:
    header: Header
    ids: RowReader
    values: Mapping[str, RowReader]
    edit: RowEdit | None = None
    added_keys: KeyText | None = None


def vocabulary_arrays(edit: RowEdit | None, added_keys: KeyText | None) -> dict[str, RowReader]:
    arrays = dict(vars(edit)) if edit else {}
    if added_keys is not None:
        arrays.update(zip(_KEY_ARRAYS, added_keys.readers(), strict=True))
    return arrays


@dataclass(frozen=True)
class Increment:
    """`name` is that of its file."""

    name: str
    since: int
    version: int
    tables: Mapping[str, ChangedRows]


def writer(increment: Increment, format: Format, destination: Destination) -> Sink:
    headers = {name: asdict(table.header) for name, table in increment.tables.items()}
    # Earlier releases pass over `keys` here, but refuse a header that has a `vocabulary`.
    keys = {name: header.pop("keys") for name, header in headers.items()}
    for header in headers.values():
        if header["vocabulary"] is None:
            del header["vocabulary"]
    versions = {"since": increment.since, "version": increment.version}
    about = {**versions, "tables": headers, "keys": keys}
    text = json_reader(about)
    # The mark comes first, so that it lies in the bytes by which a file is recognised.
    groups: dict[str, Mapping[str, RowReader]] = {_MARK: {_ABOUT: text}}
    for name, table in increment.tables.items():
        new = {_NEW + array: reader for array, reader in table.values.items()}
        vocabulary = vocabulary_arrays(table.edit, table.added_keys)
        groups[name] = {**groups.get(name, {}), _IDS: table.ids, **new, **vocabulary}
    readers = {f"{name}/{key}": item for name, some in groups.items() for key, item in some.items()}
    with reading_back(destination.path):
        _parse("it", {key: _as_array(reader) for key, reader in readers.items()})
    if format is h5.FORMAT:
        if odd := [name for name in groups if {"", "."} & set(name.split("/"))]:
            raise BadInput(f"HDF5 cannot hold the name {odd[0]!r}. Write .npz or .safetensors.")
        return h5.ArraysWriter(readers, destination, lambda file: file.attrs.create(_MARK, 1))
    # The other two write whatever readers a table has, and need no more of it than a name.
    shape = {PARAMETERS: RowType(np.dtype(np.float32), (1,))}
    tables = {name: SourceTable(Table(name, 0, shape), group) for name, group in groups.items()}
    assert format.write
    return format.write(Source(_MARK, format.name, (), tables), destination)


def _as_array(reader: RowReader) -> StoredArray:
    shape = (reader.rows, *reader.row_type.shape)
    return StoredArray(shape, reader.row_type.dtype, lambda _: reader)


def find_increment(container: Container) -> Increment | None:
    """The increment that the container holds, if it is one."""
    if _MARK.encode() not in container.head or not container.has_arrays:
        return None
    arrays = container.arrays()
    return _parse(container.name, arrays) if f"{_MARK}/{_ABOUT}" in arrays else None


def _parse(name: str, arrays: Mapping[str, StoredArray]) -> Increment:
    text = arrays[f"{_MARK}/{_ABOUT}"]
    with parsing(name):
        if len(text.shape) != 1 or text.shape[0] > MAX_HEADER_BYTES:
            raise Malformed("its description is too large")
        about = json_of(text.rows(1))
        tables = {}
        for table, record in about["tables"].items():
            vocabulary = Vocabulary(**record.pop("vocabulary")) if "vocabulary" in record else None
            header = Header(**record, keys=about.get("keys", {}).get(table), vocabulary=vocabulary)
            tables[table] = _changed_rows(table, header, arrays, name)
        return Increment(name, int(about["since"]), int(about["version"]), tables)


def _changed_rows(
    name: str, header: Header, arrays: Mapping[str, StoredArray], file: str
) -> ChangedRows:
    ids = arrays[f"{name}/{_IDS}"].rows(1)
    values = {array: arrays[f"{name}/{_NEW}{array}"].rows(1) for array in header.values}
    is_quantized = values[PARAMETERS].row_type.dtype == np.int8
    scales = {ROW_SCALES} if is_quantized else set()
    if not (
        ids.row_type == ID
        and PARAMETERS in header.base
        and header.base.keys() | scales == values.keys()
        and all(values[key].row_type == RowType(np.dtype(np.float32), ()) for key in scales)
        and {reader.rows for reader in (ids, *values.values())} == {header.changed}
        and all(type(number) is int for number in (header.rows, header.step, header.changed))
    ):
        raise Malformed("its arrays do not fit its description")
    if header.vocabulary is None:
        return ChangedRows(header, ids, values)
    edit = RowEdit(*(arrays[f"{name}/{field.name}"].rows(1) for field in fields(RowEdit)))
    counts = header.rows, header.vocabulary.base_rows
    if not all(type(count) is int and 0 < count <= MAX_ROWS for count in counts) or any(
        reader.row_type != ID for reader in vars(edit).values()
    ):
        raise Malformed("its lists of rows do not fit its description")
    keys = None
    if header.keys is not None:
        ends, text = (arrays[f"{name}/{array}"] for array in _KEY_ARRAYS)
        keys = checked_keys(ends, text, edit.added_ids.rows, f"{file}: table {name!r}")
    return ChangedRows(header, ids, values, edit, keys)
