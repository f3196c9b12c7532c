"""The files of TensorFlow Recommenders Addons: bare keys, and bare rows in the same order."""

import numpy as np

from embtool.containers.detect import Container
from embtool.containers.text import read_json
from embtool.engine.source import Source, by_name
from embtool.errors import BadInput, BrokenSource
from embtool.formats.checkpoints.hashed.join import KeyedPart, keyed_table
from embtool.formats.checkpoints.hashed.names import ADDONS, KEYS, VALUES, hash_tables
from embtool.formats.interface import Hints
from embtool.rows.readers import FileRows
from embtool.storage.location import Location
from embtool.tables.dtypes import FLOATS, dtype_named
from embtool.tables.table import PARAMETERS, RowType

_DTYPES = {"keys": ("int64", "int32"), "values": FLOATS}


def read(container: Container, hints: Hints) -> Source:
    folder = container.location
    named = (name.rpartition("-")[0] for name in container.names if name.endswith((KEYS, VALUES)))
    stems = sorted({stem for stem in named if ADDONS.fullmatch(stem)})
    dtypes = _dtypes(hints.spec, folder)
    parts = {stem: _part(folder, stem, *dtypes) for stem in stems}
    tables = [
        keyed_table(
            item.name,
            {array: [parts[stem] for stem in own] for array, own in item.stems.items()},
            item.optimizer,
        )
        for item in hash_tables(stems, folder)
        if any(parts[stem].keys.rows for stem in item.stems[PARAMETERS])
    ]
    if not tables:
        raise BadInput(f"{folder} holds no hash table that has a key.")
    paths = tuple(folder / (stem + ending) for stem in stems for ending in (KEYS, VALUES))
    return Source(container.name, "tfra", paths, by_name(tables))


def _dtypes(spec: Location | None, folder: Location) -> tuple[np.dtype, np.dtype]:
    usual = '{"keys": "int64", "values": "float32"}'
    if spec is None:
        raise BadInput(
            f"the files of {folder} do not record their dtypes, and wrong ones would give wrong "
            f"rows. Give them in a JSON file to --spec. The usual ones are {usual}."
        )
    given = read_json(spec)
    if not isinstance(given, dict) or any(given.get(it) not in _DTYPES[it] for it in _DTYPES):
        raise BadInput(f"{spec} must look like {usual}, with int64 or int32, and a float type.")
    return dtype_named(str(given["keys"])), dtype_named(str(given["values"]))


def _part(folder: Location, stem: str, key: np.dtype, value: np.dtype) -> KeyedPart:
    paths = [folder / (stem + ending) for ending in (KEYS, VALUES)]
    for path in paths:
        if not path.is_file():
            raise BrokenSource(f"{path} is missing. Copy all files of the table.")
    keys, values = (path.open() for path in paths)
    rows = keys.size // key.itemsize
    dim = values.size // (rows * value.itemsize) if rows else 1
    if (keys.size, values.size) != (rows * key.itemsize, rows * max(1, dim) * value.itemsize):
        raise BrokenSource(
            f"{paths[1]} has {values.size:,} bytes, which are no whole rows of {value.name} for "
            f"{keys.size:,} bytes of {key.name} keys. Is one of the two files cut short?"
        )
    return KeyedPart(
        FileRows(keys, 0, rows, RowType(key, ())), FileRows(values, 0, rows, RowType(value, (dim,)))
    )
