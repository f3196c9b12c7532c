"""Reading Parquet. Opening reads its footer and one record; the rest is decoded on first use."""

import contextlib
import functools
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embtool.engine.source import Keys, Source, SourceTable, by_name
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats.arrays.details import with_details
from embtool.formats.arrays.tables import check_slot_shape, file_stem
from embtool.formats.records import columns
from embtool.formats.records.columns import Kind
from embtool.formats.records.decoding import Decoded, check_dim
from embtool.formats.records.parquet import FORMAT
from embtool.formats.records.parquet.writer import DETAILS, ID, KEY
from embtool.rows.readers import LazyRows, RowReader
from embtool.rows.sorting.key_lists import KEY_BATCH
from embtool.storage.inputs import open_input
from embtool.storage.interface import CHUNK_BYTES, Location
from embtool.storage.text import column_name
from embtool.tables.dtypes import bits, dtype_named
from embtool.tables.table import PARAMETERS, RowType, Table, table_from_json


@dataclass(frozen=True)
class _Columns:
    """The names of the columns that hold the ids, the keys and each array."""

    id: str | None
    key: str | None
    arrays: Mapping[str, list[str]]


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[pq.ParquetFile]:
    with open_input(path) as stream:
        try:
            yield pq.ParquetFile(
                stream.as_file().open().stream(),
                buffer_size=CHUNK_BYTES // 16,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            raise BrokenSource(f"{path} is cut short or damaged: {cause}.") from None


def read(path: Location) -> Source:
    with _opened(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        details = (schema.metadata or {}).get(DETAILS, b"").decode() or None
        recorded = _recorded(details, path)
        found = _own_columns(schema, recorded) or _find_columns(schema, str(path))
        if (first := next(file.iter_batches(1, use_threads=False), None)) is None:
            raise BadInput(f"{path} holds no rows.")
        types = {name: _row_type(first, name, found, recorded) for name in found.arrays}
        check_dim(dim := types[PARAMETERS].shape[0], str(path))
        for name, row in types.items():
            check_slot_shape((rows, *row.shape), (rows, dim), f"{path}: column {name!r}")
    contents = _Contents(path, found, types, rows)
    readers = {
        name: LazyRows(rows, row, functools.partial(contents.array, name))
        for name, row in types.items()
    }
    table = SourceTable.of(recorded.name if recorded else file_stem(path), readers)
    table = with_details(
        replace(table, keys=None if found.key is None else contents.keys), details, path
    )
    return Source(str(path), FORMAT.name, (path,), by_name([table]), unnamed=recorded is None)


def _recorded(details: str | None, path: Location) -> Table | None:
    try:
        return table_from_json(json.loads(details)) if details else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BrokenSource(f"{path}: the settings of its table are damaged.") from None


def _own_columns(schema: pa.Schema, recorded: Table | None) -> _Columns | None:
    """Those of a file that embtool wrote, unless someone has changed them since."""
    keyed = [KEY] if KEY in schema.names else []
    if recorded is None or schema.names != [ID, *keyed, *recorded.arrays]:
        return None
    return _Columns(ID, KEY if keyed else None, {name: [name] for name in recorded.arrays})


def _kind(field: pa.Field, where: str) -> Kind:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_integer(kind):
        return Kind.WHOLE
    if pa.types.is_floating(kind):
        return Kind.FLOAT
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
        return Kind.TEXT
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and pa.types.is_floating(kind.value_type):
        return Kind.VECTOR
    raise BadInput(
        f"{where}: column {field.name!r} is {kind}, but a table has ids, keys and floats. "
        "Remove that column."
    )


def _find_columns(schema: pa.Schema, where: str) -> _Columns:
    given, kinds = schema.names, [_kind(field, where) for field in schema]
    if not given:
        raise BadInput(f"{where} has no columns.")
    names = [column_name(name) for name in given]
    found = columns.find_labels(names, kinds, where)
    lists = [index for index in found.values if kinds[index] == Kind.VECTOR]
    if "grad" in names:
        raise BadInput(f"{where} holds gradients, not a table. Apply it with update.")
    if PARAMETERS in names and names.index(PARAMETERS) in lists:
        slots = [index for index in found.values if kinds[index] != Kind.TEXT]
        slots.sort(key=lambda index: names[index] != PARAMETERS)
        arrays = {names[index]: [given[index]] for index in slots}
    elif len(lists) > 1:
        raise BadInput(
            f"{where} has several columns of lists: {listed(given[index] for index in lists)}. "
            f"Call the table's own {PARAMETERS!r}; the others are then its slots."
        )
    else:
        values = lists or columns.in_dimension_order(names, kinds, found.values, where)
        arrays = {PARAMETERS: [given[index] for index in values]}
    used = {name for some in arrays.values() for name in some}
    if others := [given[index] for index in found.values if given[index] not in used]:
        if found.id is None and found.key is None:
            raise BadInput(
                f"{where}: column {others[0]!r} may say which row is which. "
                "Call it 'id' or 'key' if it does, or remove it."
            )
        log.warning(f"{where}: left out the columns {listed(others)}")
    labels = (None if index is None else given[index] for index in (found.id, found.key))
    return _Columns(next(labels), next(labels), arrays)


def _row_type(first: pa.RecordBatch, name: str, found: _Columns, recorded: Table | None) -> RowType:
    parts = [first.column(column) for column in found.arrays[name]]
    shape: tuple[int, ...]
    if pa.types.is_nested(parts[0].type):
        kinds, shape = [parts[0].type.value_type], (len(parts[0].flatten()),)
    else:
        kinds, shape = [part.type for part in parts], (len(parts),) if name == PARAMETERS else ()
    dtype = np.result_type(*(pa.array([], kind).to_numpy(False).dtype for kind in kinds))
    if name == PARAMETERS and dtype.kind != "f":
        dtype = np.dtype(np.float64)
    was = recorded and recorded.arrays.get(name)
    narrows = was and was.dtype.name == "bfloat16" and dtype == np.float32
    return RowType(dtype_named("bfloat16") if narrows else dtype, shape)


class _Contents:
    """The file's rows, decoded by whichever thread asks first."""

    def __init__(self, path: Location, found: _Columns, types: Mapping[str, RowType], rows: int):
        self._path = path
        self._found = found
        self._types = types
        self._rows = rows
        self._lock = threading.Lock()
        self._decode_once = functools.cache(self._decode)

    def array(self, name: str) -> RowReader:
        with self._lock:
            return self._decode_once()[0][name]

    def keys(self) -> Iterator[list[str]]:
        with self._lock:
            keys = self._decode_once()[1]
        assert keys is not None
        return keys()

    def _decode(self) -> tuple[dict[str, RowReader], Keys | None]:
        decoded = Decoded(str(self._path), "row")
        row_bytes = sum(row.nbytes for row in self._types.values())
        step = min(KEY_BATCH, max(1, CHUNK_BYTES // row_bytes))
        with _opened(self._path) as file:
            for batch in file.iter_batches(step, use_threads=False):
                places = np.arange(len(decoded), len(decoded) + len(batch)) + 1
                arrays = {name: self._values(batch, name, places) for name in self._types}
                decoded.add(places, arrays, self._keys(batch, places), self._ids(batch, places))
        if len(decoded) != self._rows:
            raise BrokenSource(
                f"{self._path}: its footer says {self._rows} rows, but it holds {len(decoded)}."
            )
        return decoded.finish()

    def _filled(self, batch: pa.RecordBatch, name: str, places: np.ndarray) -> pa.Array:
        column = batch.column(name)
        self._check(column.is_null(), places, f"column {name!r} is empty")
        return column

    def _check(self, bad: pa.Array, places: np.ndarray, cause: str) -> None:
        if bad.true_count:
            raise BadInput(f"{self._path}, row {places[pc.index(bad, True).as_py()]}: {cause}.")

    def _keys(self, batch: pa.RecordBatch, places: np.ndarray) -> list[str] | None:
        if self._found.key is None:
            return None
        return self._filled(batch, self._found.key, places).cast(pa.string()).to_pylist()

    def _ids(self, batch: pa.RecordBatch, places: np.ndarray) -> np.ndarray | None:
        if self._found.id is None:
            return None
        try:
            return self._filled(batch, self._found.id, places).cast(pa.int64()).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise BadInput(
                f"{self._path}: column {self._found.id!r} does not hold row numbers. "
                "If they are names, call that column 'key'."
            ) from None

    def _values(self, batch: pa.RecordBatch, name: str, places: np.ndarray) -> np.ndarray:
        row = self._types[name]
        parts = [self._filled(batch, column, places) for column in self._found.arrays[name]]
        if pa.types.is_nested(parts[0].type):
            (dim,), (lists,) = row.shape, parts
            lengths = pc.list_value_length(lists)
            if (uneven := pc.not_equal(lengths, dim)).true_count:
                cause = f"{lengths.filter(uneven)[0]} values, but the first row has {dim}"
                self._check(uneven, places, cause)
            parts = [lists.flatten()]
            if parts[0].null_count:
                self._check(parts[0].is_null(), places.repeat(dim), "a number is missing")
        values = np.column_stack([part.to_numpy(False) for part in parts]).reshape(-1, *row.shape)
        if row.dtype.name != "bfloat16":
            return values.astype(row.dtype, copy=False)
        if (bits(values) & 0xFFFF).any():
            raise BadInput(
                f"{self._path}: column {name!r} is recorded as bfloat16, but holds finer values. "
                "Save it again without the schema's metadata."
            )
        return (bits(values) >> 16).astype(np.uint16).view(row.dtype)
