"""Increments: the rows that changed between two versions, in `.h5`, `.npz` or `.safetensors`.

No key is named as a table's would be, and opening one as a source is refused.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np

from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, BrokenSource
from embtool.formats.arrays import h5, npz, safetensors
from embtool.formats.interface import Destination, Format, Hints
from embtool.rows.readers import MemoryRows, RowReader
from embtool.storage.interface import Location
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.tables.table import PARAMETERS, RowType, Table

CONTAINERS = {item.name: item for item in (h5.FORMAT, npz.FORMAT, safetensors.FORMAT)}
ID = RowType(np.dtype(np.int64), ())
_MARK, _ABOUT, _IDS, _NEW = "embtool_increment", "about", "changed_ids", "new_"


class NotATable(BadInput):
    def __init__(self, path: Location) -> None:
        super().__init__(
            f"{path} holds only the rows that changed between two versions, not whole tables. "
            "Apply it to a copy of the older version: embtool load SET FILE"
        )
        self.path = path


@dataclass(frozen=True)
class Header:
    """Of one table: its size, its new step, and hashes.

    base: of each whole array before the change.
    ids, values: of the changed ids, and of each array's new rows.
    """

    rows: int
    step: int
    changed: int
    base: Mapping[str, str]
    ids: str
    values: Mapping[str, str]


@dataclass(frozen=True)
class ChangedRows:
    header: Header
    ids: RowReader
    values: Mapping[str, RowReader]


@dataclass(frozen=True)
class Increment:
    since: int
    version: int
    tables: Mapping[str, ChangedRows]


def writer(increment: Increment, container: Format, destination: Destination) -> Sink:
    headers = {name: asdict(table.header) for name, table in increment.tables.items()}
    about = {"since": increment.since, "version": increment.version, "tables": headers}
    text = MemoryRows(np.frombuffer(json.dumps(about).encode(), np.uint8))
    # The mark comes first, so that it lies in the bytes by which a file is recognised.
    groups: dict[str, Mapping[str, RowReader]] = {_MARK: {_ABOUT: text}}
    for name, table in increment.tables.items():
        new = {_NEW + array: reader for array, reader in table.values.items()}
        groups[name] = {**groups.get(name, {}), _IDS: table.ids, **new}
    if container is h5.FORMAT:
        return _hdf5_writer(groups, destination)
    # The other two write whatever readers a table has, and need no more of it than a name.
    shape = {PARAMETERS: RowType(np.dtype(np.float32), (1,))}
    tables = {name: SourceTable(Table(name, 0, shape), group) for name, group in groups.items()}
    assert container.write
    return container.write(Source(_MARK, FORMAT.name, (), tables), destination)


def _hdf5_writer(groups: Mapping[str, Mapping[str, RowReader]], destination: Destination) -> Sink:
    readers: dict[str, RowReader] = {}
    for name, group in groups.items():
        if {"", "."} & set(name.split("/")):
            raise BadInput(f"HDF5 cannot hold the name {name!r}. Write .npz or .safetensors.")
        readers |= {f"{name}/{key}": reader for key, reader in group.items()}
    return h5.ArraysWriter(readers, destination, lambda file: file.attrs.create(_MARK, 1))


def _arrays(container: Container) -> Mapping[str, StoredArray]:
    return container.arrays() if _MARK.encode() in container.head and container.has_arrays else {}


def open_increment(path: Location) -> Increment:
    with open_container(path) as container:
        arrays = _arrays(container)
    if (text := arrays.get(f"{_MARK}/{_ABOUT}")) is None:
        raise BadInput(f"{path} is not from store --since. Load tables and increments apart.")
    try:
        if len(text.shape) != 1 or text.shape[0] > MAX_HEADER_BYTES:
            raise ValueError
        about = json.loads(text.rows(1).slice(0, text.shape[0]).tobytes())
        tables = {
            name: _changed_rows(name, Header(**header), arrays)
            for name, header in about["tables"].items()
        }
        return Increment(int(about["since"]), int(about["version"]), tables)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BrokenSource(f"{path} is damaged: its arrays do not fit its description.") from None


def _changed_rows(name: str, header: Header, arrays: Mapping[str, StoredArray]) -> ChangedRows:
    ids = arrays[f"{name}/{_IDS}"].rows(1)
    values = {array: arrays[f"{name}/{_NEW}{array}"].rows(1) for array in header.base}
    if not (
        ids.row_type == ID
        and PARAMETERS in values
        and header.values.keys() == values.keys()
        and {reader.rows for reader in (ids, *values.values())} == {header.changed}
        and all(type(number) is int for number in (header.rows, header.step, header.changed))
    ):
        raise ValueError
    return ChangedRows(header, ids, values)


def _refuse(container: Container, hints: Hints) -> Source:
    raise NotATable(container.file())


FORMAT = Format(
    "increment",
    {Kind.HDF5, Kind.ZIP, Kind.SAFETENSORS},
    _refuse,
    claims=lambda container: f"{_MARK}/{_ABOUT}" in _arrays(container),
    specificity=100,
)
