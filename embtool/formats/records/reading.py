"""A table from records, whatever file holds them: a record for each row."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embtool.containers.cells import Cells, DecimalMark, item_dtype
from embtool.containers.columns import (
    GRADIENT_NAMES,
    ID_NAMES,
    KEY_NAMES,
    Columns,
    ColumnType,
    Values,
)
from embtool.containers.detect import Container
from embtool.containers.dialect import Expected
from embtool.containers.kinds import Kind
from embtool.containers.part_names import check_all_there, first_gap
from embtool.containers.readers import joined
from embtool.containers.records import Batch, Records
from embtool.containers.spelling import column_name, is_whole, unguard
from embtool.engine.plan import worker_count
from embtool.engine.source import Keys, Source, SourceTable, by_name
from embtool.errors import BadInput, listed, log
from embtool.formats.arrays.details import parse_details, with_details
from embtool.formats.arrays.tables import check_slot_shape
from embtool.formats.records.decoding import Decoded, check_dim
from embtool.formats.records.encoding import DETAILS, ID, KEY, VALUE_PREFIX
from embtool.formats.records.vectors import BinaryVectors, TextVectors
from embtool.rows.readers import LazyRows, RowReader
from embtool.storage.threads import map_ahead
from embtool.tables.dtypes import FLOATS, bits, dtype_named
from embtool.tables.table import PARAMETERS, RowType, Table

_TOTAL = r"(?is)\s*(?:grand )?(?:total|sum).*"
_PADDED = r"(?s)[\s\pZ].*|.*[\s\pZ]"


def read_table(container: Container, format: str) -> Source:
    """Where the file records how many rows it has, they are decoded only on first use."""
    records = _open(container)
    metadata = records.schema.metadata if records.schema else None
    details = (metadata or {}).get(DETAILS, b"").decode(errors="replace") or None
    recorded = parse_details(details, container.stem, records.name) if details else None
    columns = _own_columns(records, recorded) or _find_columns(records)
    check_all_there(container.parts)
    if columns.id is None and (gap := first_gap(container.parts)) is not None:
        log.warning(f"{records.name} has no part {gap}. Unless that was empty, rows are missing")
    if columns.id is None and columns.key is None and not records.options.value_columns:
        _check_pandas_order(records)
    contents = _Contents(records, columns, recorded)
    count = records.count() if records.options.repeated_keys == "error" else None
    readers = contents.decoded()[0] if count is None else contents.lazy_readers(count)
    table = SourceTable.of(recorded.name if recorded else container.stem, readers)
    table = replace(table, keys=None if columns.key is None else contents.keys)
    paths = (container.location,) if container.kind is Kind.FOLDER else tuple(container.inputs)
    tables = by_name([with_details(table, details, records.name)])
    return Source(records.name, format, paths, tables, unnamed=recorded is None)


def _open(container: Container) -> Records:
    if container.content is Kind.WORD2VEC_BINARY:
        return joined(container, BinaryVectors)
    if container.content in (Kind.WORD2VEC, Kind.SPACED):
        return joined(container, TextVectors)
    return container.records(Expected((*ID_NAMES, *KEY_NAMES)))


@dataclass(frozen=True)
class _TableColumns:
    """The positions of the ids, of the keys, and of the parameters and each slot."""

    id: int | None
    key: int | None
    arrays: Mapping[str, Values]

    @property
    def positions(self) -> list[int]:
        labels = [at for at in (self.id, self.key) if at is not None]
        return [*labels, *(at for values in self.arrays.values() for at in values.positions)]


def _own_columns(records: Records, recorded: Table | None) -> _TableColumns | None:
    """Those of a file that embtool wrote, unless they were changed since or others are chosen."""
    if recorded is None or records.options.chosen_columns:
        return None
    labels = [ID, KEY] if KEY in records.names else [ID]
    if records.names != [*labels, *recorded.arrays]:
        return None
    arrays = {
        name: Values([at], bool(row.shape))
        for at, (name, row) in enumerate(recorded.arrays.items(), len(labels))
    }
    return _TableColumns(0, 1 if len(labels) > 1 else None, arrays)


def _find_columns(records: Records) -> _TableColumns:
    columns, where = Columns(records), records.name
    if not records.names or not records.has_rows:
        raise BadInput(f"{where} holds no rows.")
    is_chosen = bool(records.options.value_columns)
    if not is_chosen:
        _check_names(columns.names, where)
    id_column, key_column = columns.labels()
    if records.schema is not None and not is_chosen and _has_parameters(columns):
        arrays = _parameters_and_slots(columns)
    else:
        arrays = {PARAMETERS: columns.values()}
    if columns.left and id_column is None and key_column is None and not is_chosen:
        raise BadInput(
            f"{where}: column {records.names[columns.left[0]]!r} may say which row is which. "
            "If it does, name it with --id-column or --key-column. If not, pass --value-column."
        )
    if columns.left:
        log.warning(f"{where}: left out the columns {columns.shown(columns.left)}")
    if not records.has_header and records.separator == ",":
        _warn_of_split_decimals(records, arrays[PARAMETERS])
    return _TableColumns(id_column, key_column, arrays)


def _check_names(names: Sequence[str], where: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise BadInput(f"{where} has two columns named {name!r}.")
        if name in GRADIENT_NAMES:
            raise BadInput(
                f"{where} holds gradients, not a table. Apply it with update, or pass "
                f"--value-column {name}."
            )


def _check_pandas_order(records: Records) -> None:
    """pandas saves an index of evenly spaced numbers as a range in the schema, not as a column."""
    if not _pandas_range(records):
        return
    parts = [records] if records.count() is None else records.each()
    ranges = [index for part in parts if (index := _pandas_range(part))]
    starts = [index.start for index in ranges]
    if any(index[0] > index[-1] for index in ranges) or starts != sorted(starts):
        raise BadInput(
            f"{records.name}: its rows are not in the order of their pandas index. Save it after "
            "sort_index(), or pass --value-column to take the rows as they come."
        )


def _pandas_range(records: Records) -> range | None:
    if records.schema is None:
        return None
    try:
        (index,) = records.schema.pandas_metadata["index_columns"]
        return range(index["start"], index["stop"], index["step"])
    except (ValueError, KeyError, TypeError):  # It has no such index.
        return None


def _has_parameters(columns: Columns) -> bool:
    return (PARAMETERS, ColumnType.LIST) in zip(columns.names, columns.types, strict=True)


def _parameters_and_slots(columns: Columns) -> dict[str, Values]:
    """The numbers and lists beside the list named `parameters` are its slots."""
    taken = columns.of_types(ColumnType.LIST, ColumnType.FLOAT, ColumnType.WHOLE)
    taken.sort(key=lambda at: columns.names[at] != PARAMETERS)
    return {columns.names[at]: Values([at], columns.types[at] is ColumnType.LIST) for at in taken}


def _warn_of_split_decimals(records: Records, values: Values) -> None:
    """Without a header to give the width, `0,5` is as good a pair of cells as `0.5` is one."""
    pairs = list(zip(values.positions[::2], values.positions[1::2], strict=False))
    if len(values.positions) % 2 == 0 and all(
        is_whole(row[left]) and row[right].isdigit()
        for row in records.sample
        for left, right in pairs
    ):
        log.warning(
            f"{records.name} holds only whole numbers, so every comma is taken to part two values. "
            "If some mark decimals, save it with semicolons"
        )


def _ids_advice(records: Records, columns: _TableColumns) -> str:
    """What to do about ids that are no row numbers."""
    if columns.key is not None:
        return f"To leave them out, pass --key-column {records.names[columns.key].strip()!r} alone."
    name = "" if columns.id is None else records.names[columns.id].strip()
    return f"If these are names, not row numbers, pass --key-column {name!r}."


class _Contents:
    """The rows of the records, decoded by whichever thread asks first."""

    def __init__(self, records: Records, columns: _TableColumns, recorded: Table | None) -> None:
        self._records = records
        self._columns = columns
        self._dtypes = {name: self._dtype(name, recorded) for name in columns.arrays}
        self._widths: dict[str, int] = {}  # Of lists, as in the first row.
        self._lock = threading.Lock()
        self._decode_once = functools.cache(self._decode)
        self._ids_advice = _ids_advice(records, columns)
        self._spreadsheet = _SpreadsheetCheck()

    def decoded(self) -> tuple[dict[str, RowReader], Keys | None]:
        with self._lock:
            return self._decode_once()

    def keys(self) -> Iterator[list[str]]:
        keys = self.decoded()[1]
        assert keys is not None
        return keys()

    def lazy_readers(self, count: int) -> dict[str, RowReader]:
        """Only the lists of the first record are read now, for their lengths."""
        if not count:
            raise BadInput(f"{self._records.name} holds no rows.")
        lists = {name: item for name, item in self._columns.arrays.items() if item.is_list}
        if lists:
            first = next(self._records.batches([item.positions[0] for item in lists.values()]))
            for name in lists:
                self._array(first.take(slice(1)), name)

        def reader(name: str) -> RowReader:
            row = RowType(self._dtypes[name], self._shape(name))
            return LazyRows(count, row, lambda: self.decoded()[0][name])

        return {name: reader(name) for name in self._columns.arrays}

    def _decode(self) -> tuple[dict[str, RowReader], Keys | None]:
        decoded = Decoded(self._records.name, self._ids_advice)
        known = len(self._records.names)

        def convert(batch: Batch) -> tuple[Batch, dict[str, np.ndarray]]:
            return batch, {name: self._array(batch, name) for name in self._columns.arrays}

        batches = self._records.batches(self._columns.positions)
        for batch, arrays in map_ahead(convert, batches, worker_count(), lambda b: b.share_ahead):
            decoded.add(batch, arrays, self._keys(batch, arrays[PARAMETERS]), self._ids(batch))
        if late := self._records.names[known:]:  # JSON's later lines may have more.
            log.warning(f"{self._records.name}: left out the columns {listed(late)}")
        return decoded.finish(self._records.options.repeated_keys)

    def _dtype(self, name: str, recorded: Table | None) -> np.dtype:
        """A typed column's own. Text is float32, unless a header says `parameters_0:float64`."""
        positions, schema = self._columns.arrays[name].positions, self._records.schema
        if schema is None:
            names = (column_name(self._records.names[at]) for at in positions)
            declared, *others = {name.partition(":")[2] for name in names}
            return dtype_named(declared if declared in FLOATS and not others else "float32")
        dtype = np.result_type(*map(item_dtype, {schema.field(at).type for at in positions}))
        if name == PARAMETERS and dtype.kind != "f":
            return np.dtype(np.float64)
        was = recorded.arrays.get(name) if recorded else None
        is_widened = was is not None and was.dtype.name == "bfloat16" and dtype == np.float32
        return dtype_named("bfloat16") if is_widened else dtype

    def _shape(self, name: str) -> tuple[int, ...]:
        values = self._columns.arrays[name]
        if values.is_list:
            return (self._widths[name],)
        return (len(values.positions),) if name == PARAMETERS else ()

    def _array(self, batch: Batch, name: str) -> np.ndarray:
        values = self._columns.arrays[name]
        what = "a value" if len(values.positions) > 1 else self._named(values.positions[0])
        if values.is_list:
            items, sizes = batch.cells(values.positions[0], what).lists()
            exact = items.floats()
            width = self._widths.setdefault(name, int(sizes[0]))
            if (uneven := sizes != width).any():
                at = int(uneven.argmax())
                raise BadInput(
                    f"{batch.where(at)}: {sizes[at]} values, but the first row has {width}."
                )
        else:
            exact = batch.matrix(values.positions, what)
        shape, (dim,) = (len(batch), *self._shape(name)), self._shape(PARAMETERS)
        check_dim(dim, self._records.name)
        check_slot_shape(shape, (len(batch), dim), f"{self._records.name}: column {name!r}", name)
        return self._narrowed(exact.reshape(shape), batch, name)

    def _narrowed(self, exact: np.ndarray, batch: Batch, name: str) -> np.ndarray:
        dtype = self._dtypes[name]
        if exact.dtype == dtype:
            return exact
        if exact.dtype == np.float32 and dtype.name == "bfloat16":
            if (bits(exact) & 0xFFFF).any():
                raise BadInput(
                    f"{batch.file}: column {name!r} is recorded as bfloat16, but holds finer "
                    "values. Save it again without the schema's metadata."
                )
            return (bits(exact) >> 16).astype(np.uint16).view(dtype)
        if self._records.schema is not None and not np.can_cast(exact.dtype, dtype):
            raise BadInput(
                f"{batch.file} holds {exact.dtype.name}, but the first part holds {dtype.name}."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            values = exact.astype(dtype)
            overflows = np.isinf(values) & ~np.isinf(exact)
        if overflows.any():
            raise BadInput(
                f"{batch.where(overflows.any(axis=1).argmax())}: "
                f"{exact[overflows][0]:g} is too large for {dtype.name}."
            )
        return values

    def _named(self, position: int) -> str:
        return f"column {self._records.names[position]!r}"

    def _ids(self, batch: Batch) -> np.ndarray | None:
        if self._columns.id is None:
            return None
        try:
            # With a mark, text may hold numbers, as where a typed file's ids are strings.
            return replace(batch, mark=DecimalMark()).cells(self._columns.id, "id").integers()
        except BadInput as error:
            raise BadInput(f"{error} That is no row number. {self._ids_advice}") from None

    def _keys(self, batch: Batch, parameters: np.ndarray) -> list[str] | None:
        if self._columns.key is None:
            return None
        cells = batch.cells(self._columns.key, self._named(self._columns.key))
        if self._records.separator is None:
            return cells.strings()
        first_value = self._records.names[self._columns.arrays[PARAMETERS].positions[0]]
        if column_name(first_value).startswith(VALUE_PREFIX):
            return list(map(unguard, cells.strings()))
        return self._spreadsheet.keys(cells, parameters[:, 0].astype(np.float64))


class _SpreadsheetCheck:
    """Any text is a key, so a row of totals or padded cells would otherwise pass unnoticed."""

    def __init__(self) -> None:
        self._rows, self._total, self._has_warned = 0, 0.0, False

    def keys(self, cells: Cells, first_values: np.ndarray) -> list[str]:
        with np.errstate(invalid="ignore"):
            above = self._total + np.append(0, first_values.cumsum())
        for at in np.flatnonzero(cells.match(_TOTAL) & (first_values != 0)).tolist():
            if self._rows + at > 1 and math.isclose(first_values[at], above[at], rel_tol=1e-4):
                raise cells.error(at, f"{cells.shown(at)} is the sum of the rows above. Remove it")
        self._rows, self._total = self._rows + len(first_values), above[-1]
        if not self._has_warned and (padded := cells.match(_PADDED)).any():
            self._has_warned, at = True, int(padded.argmax())
            log.warning(f"{cells.where(at)}: the space around {cells.shown(at)} is kept")
        return cells.strings()
