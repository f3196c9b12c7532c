"""Gradients in Arrow's columns: Parquet files, Arrow files and Arrow streams."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embtool.errors import BadInput, BrokenSource
from embtool.gradients.bags import Bags
from embtool.gradients.records import (
    Labelled,
    find_fields,
    in_dimension_order,
    is_row_index,
    pass_over,
)
from embtool.gradients.steps import Addressees, check_width
from embtool.storage.inputs import Input
from embtool.storage.interface import CHUNK_BYTES, Location
from embtool.storage.text import column_name
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import Table

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_MOST_BATCH_ROWS = 1 << 16


def parquet_pieces(path: Location, name: str, to: Addressees) -> Iterator[Labelled]:
    import pyarrow.parquet as pq

    rows = min(_MOST_BATCH_ROWS, *(to.piece_rows(to.tables[table]) for table in to.picked))
    options = {"buffer_size": CHUNK_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with _reading(name), path.open().stream() as raw, pq.ParquetFile(raw, **options) as file:
        yield from _pieces(file.iter_batches(rows, use_threads=False), name, to)


def arrow_file_pieces(path: Location, name: str, to: Addressees) -> Iterator[Labelled]:
    with _reading(name), path.open().stream() as raw, pa.ipc.open_file(raw) as file:
        yield from _pieces(map(file.get_batch, range(file.num_record_batches)), name, to)


def arrow_streams(stream: Input, to: Addressees) -> Iterator[Iterator[Labelled]]:
    """The pieces of each stream. Several may follow one another, as after `cat`."""
    data = _Watched(stream)

    def pieces() -> Iterator[Labelled]:
        with _reading(stream.name), pa.ipc.open_stream(data) as batches:
            yield from _pieces(batches, stream.name, to)
        # Arrow takes a stream that merely stops as whole, but then its writer may have died.
        if data.tail != _END_OF_STREAM or data.ran_out:
            raise BrokenSource(
                f"{stream.name} is cut short: the Arrow stream has no end mark. "
                "Was its writer closed?"
            )

    while data.peek(1):
        yield pieces()


class _Watched(io.BufferedReader):
    """Remembers how the reading ended."""

    tail = b""
    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.ran_out = len(data) < (size or 0)
        self.tail = (self.tail + data[-len(_END_OF_STREAM) :])[-len(_END_OF_STREAM) :]
        return data


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):
            raise
        cause = (str(error).splitlines() or [""])[0].rstrip(".")
        raise BrokenSource(f"{name} is cut short or damaged: {cause}.") from None


def _pieces(batches: Iterable[pa.RecordBatch], name: str, to: Addressees) -> Iterator[Labelled]:
    fields, done = None, 0
    for batch in batches:
        batch.validate(full=True)
        fields = fields or _Fields(batch.schema, name)
        for step, start, stop in fields.steps(batch):
            where = f"{name}, row {done + start + 1}"
            rows = where if stop - start == 1 else f"{where} to {done + stop}"
            for table, part in fields.by_table(batch.slice(start, stop - start), to, rows):
                for first in range(0, len(part), most := to.piece_rows(table)):
                    bags, grads = fields.gradients(part.slice(first, most), table, rows)
                    for piece in bags.spread(grads, table, to.combiner, most, rows):
                        yield Labelled(step, piece, where)
        done += len(batch)


class _Fields:
    """Which columns hold what. Without `grad`, each of the others is a dimension, as in CSV."""

    def __init__(self, schema: pa.Schema, name: str) -> None:
        names = [column_name(column) for column in schema.names]
        self._name = name
        self._at = find_fields(names, name)
        others = [
            position
            for position, column in enumerate(names)
            if position not in self._at.values() and not is_row_index(column)
        ]
        self._dimensions = in_dimension_order(others, names)
        is_wide = self._dimensions and all(_is_number(schema.types[at]) for at in self._dimensions)
        if "grad" in self._at or not is_wide:
            pass_over(names, self._at, name)
        for needed in ("id",) if is_wide else ("id", "grad"):
            if needed not in self._at:
                raise BadInput(f"{name} has no column {needed!r}.")

    def steps(self, batch: pa.RecordBatch) -> list[tuple[int | None, int, int]]:
        """Each run of rows with one step: that step, the first row and the one after the last."""
        if "step" not in self._at:
            return [(None, 0, len(batch))] * bool(len(batch))
        steps = _numbers(batch.column(self._at["step"]), f"{self._name}: step")
        if (bad := ~np.isfinite(steps) | (steps != np.floor(steps))).any():
            raise BadInput(f"{self._name}: step {steps[bad][0]} is not a whole number.")
        return [(int(steps[start]), start, stop) for start, stop in spans(starts_of_runs(steps))]

    def by_table(
        self, batch: pa.RecordBatch, to: Addressees, where: str
    ) -> Iterator[tuple[Table, pa.RecordBatch]]:
        column = _plain(batch.column(self._at["table"])) if "table" in self._at else None
        names = [None] if column is None else column.unique().to_pylist()
        for name in names:
            if column is not None and not isinstance(name, str):
                raise BadInput(f"{where}: table must be a name, not {name!r:.40}.")
            if table := to.resolve(name, where):
                yield table, batch if len(names) == 1 else batch.filter(pc.equal(column, name))

    def gradients(self, batch: pa.RecordBatch, table: Table, where: str) -> tuple[Bags, np.ndarray]:
        """A lone id is a bag of one."""

        def lists(field: str) -> tuple[np.ndarray, np.ndarray]:
            return _lists(batch.column(self._at[field]), f"{where}: table {table.name!r}: {field}")

        ids, sizes = lists("id")
        weights, counts = lists("weights") if "weights" in self._at else (None, sizes)
        if (counts != sizes).any():
            raise BadInput(f"{where}: table {table.name!r}: a bag needs one weight for each id.")
        if "grad" in self._at:
            grads, widths = lists("grad")
            check_width(int(widths[(widths != table.dim).argmax()]), table, where)
        else:
            check_width(len(self._dimensions), table, where)
            what = f"{where}: table {table.name!r}: a gradient"
            grads = np.stack([_numbers(batch.column(at), what) for at in self._dimensions], 1)
        bags = Bags.checked(ids, np.append(0, sizes.cumsum()), weights, table, where)
        return bags, grads.reshape(-1, table.dim)


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _plain(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        return _plain(column.storage)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _lists(column: pa.Array, what: str) -> tuple[np.ndarray, np.ndarray]:
    """All numbers of a column, and how many each row has."""
    column = _plain(column)
    if column.null_count or not hasattr(column.type, "value_type"):
        return _numbers(column, what), np.ones(len(column), np.int64)
    sizes = pc.list_value_length(column).to_numpy().astype(np.int64)
    return _numbers(column.flatten(), what), sizes


def _numbers(column: pa.Array, what: str) -> np.ndarray:
    column = _plain(column)
    if column.null_count:
        raise BadInput(f"{what} is null in some row.")
    if len(column) and not _is_number(column.type):
        raise BadInput(f"{what} holds {column.type}, not numbers.")
    # A copy, since a view would keep the whole batch in memory.
    return np.array(column.to_numpy()) if len(column) else np.empty(0, np.int64)
