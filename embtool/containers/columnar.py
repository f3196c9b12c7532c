"""Parquet and Arrow as records."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from embtool.containers.cells import is_list_type, is_text_type
from embtool.containers.columns import ColumnType
from embtool.containers.detect import Container
from embtool.containers.held_batches import hold, read_held
from embtool.containers.records import Batch, Records, by_position
from embtool.errors import BadInput, BrokenSource
from embtool.storage.blobs import CHUNK_BYTES
from embtool.storage.scratch import Scratch

_MOST_ROWS = 1 << 16
_COLUMNS_AT_ONCE = 48  # Parquet's reader holds a page and a dictionary of each, up to 2 MiB.
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the file's.
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise BrokenSource(f"{name} is cut short or damaged: {cause}.") from None


def _column_type(kind: pa.DataType) -> ColumnType:
    if isinstance(kind, pa.BaseExtensionType):
        return _column_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _column_type(kind.value_type)
    if pa.types.is_integer(kind):
        return ColumnType.WHOLE
    if pa.types.is_floating(kind):
        return ColumnType.FLOAT
    if is_list_type(kind) and pa.types.is_floating(kind.value_type):
        return ColumnType.LIST
    return ColumnType.TEXT if is_text_type(kind) else ColumnType.OTHER


def _is_permuted(kind: pa.DataType) -> bool:
    """Whether a tensor's values lie in another order than its axes say."""
    if not isinstance(kind, pa.FixedShapeTensorType) or not kind.permutation:
        return False
    return sum(length > 1 for length in kind.shape) > 1 and kind.permutation != sorted(
        kind.permutation
    )


def _rows_at_once(rows: int, size: int) -> int:
    """How many of so many rows, of so many bytes in all, make a batch."""
    return max(1, min(_MOST_ROWS, CHUNK_BYTES * rows // max(1, size)))


class _TypedRecords(Records):
    schema: pa.Schema

    def __init__(self, container: Container, schema: pa.Schema) -> None:
        self.name, self.options, self.schema = container.name, container.options, schema
        self.names, self.types = schema.names, [_column_type(kind) for kind in schema.types]

    def _numbered(
        self, batches: Iterable[pa.RecordBatch], wanted: list[int], done: int = 0
    ) -> Iterator[Batch]:
        """Check, cut and number batches that hold just the wanted columns, after `done` rows."""
        for field in map(self.schema.field, wanted):
            if _is_permuted(field.type):
                raise BadInput(
                    f"{self.name}: column {field.name!r} holds tensors with permuted axes, whose "
                    "values could be meant in either order. Save each as one list."
                )
        with _reading(self.name):
            for batch in batches:
                batch.validate(full=True)
                data = by_position(batch.columns, wanted)
                step = _rows_at_once(len(data), data.get_total_buffer_size())
                for start in range(0, len(data), step):
                    yield Batch.of_rows(data.slice(start, step), self.name, done + start)
                done += len(data)


class ParquetRecords(_TypedRecords):
    def __init__(self, container: Container) -> None:
        import pyarrow.parquet

        with _reading(container.name):
            # Without a buffer, a row group's whole column would be read at once.
            self._file = pyarrow.parquet.ParquetFile(
                container.file().open().stream(),
                buffer_size=CHUNK_BYTES // 16,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            super().__init__(container, self._file.schema_arrow)
        self.has_rows = self.count() > 0
        self._rows = container.rows

    def count(self) -> int:
        return self._file.metadata.num_rows

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        wanted = self._wanted(positions)
        names = [self.names[position] for position in wanted]
        if len(set(self.names)) < len(self.names):  # Parquet's columns are asked for by name.
            for name in names:
                self.position(name)
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        edges = [0, *itertools.accumulate(group.num_rows for group in groups)]
        self._check_count(edges[-1])
        rows = range(self.count()) if self._rows is None else self._rows
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            if stop <= rows.start or rows.stop <= start:
                continue
            done = start
            for batch in self._numbered(self._row_group(number, names), wanted, start):
                own = batch.take(slice(max(0, rows.start - done), max(0, rows.stop - done)))
                done += len(batch)
                if len(own):
                    yield own
                if rows.stop <= done < stop:
                    return
            if wanted:
                self._check_count(self.count() + done - stop)

    def _check_count(self, held: int) -> None:
        if held != self.count():
            raise BrokenSource(
                f"{self.name}: its footer says {self.count()} rows, but it holds {held}."
            )

    def _row_group(self, number: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        group = self._file.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        step = _rows_at_once(group.num_rows, size)

        def read(some: list[str]) -> Iterator[pa.RecordBatch]:
            for batch in self._file.iter_batches(step, [number], some, use_threads=False):
                yield batch.select(some)

        if len(names) <= _COLUMNS_AT_ONCE or size <= 8 * CHUNK_BYTES:
            yield from read(names)
            return
        scratch, starts = Scratch(), range(0, len(names), _COLUMNS_AT_ONCE)
        bands = [hold(read(names[at : at + _COLUMNS_AT_ONCE]), scratch) for at in starts]
        for pieces in zip(*map(read_held, bands), strict=True):
            yield pa.record_batch([column for piece in pieces for column in piece.columns], names)


class ArrowFileRecords(_TypedRecords):
    def __init__(self, container: Container) -> None:
        with _reading(container.name):
            self._file = pa.ipc.open_file(container.file().open().stream())
            super().__init__(container, self._file.schema)

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        wanted, numbers = self._wanted(positions), range(self._file.num_record_batches)
        return self._numbered((self._file.get_batch(n).select(wanted) for n in numbers), wanted)


class ArrowStreamRecords(_TypedRecords):
    """One stream. Others may follow it in the same file, as after `cat`."""

    def __init__(self, container: Container, data: "_Watched | None" = None) -> None:
        self._container = container
        self._data = data or _Watched(container.stream)
        with _reading(container.name):
            self._reader = pa.ipc.open_stream(self._data)
            super().__init__(container, self._reader.schema)

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        wanted = self._wanted(positions)
        yield from self._numbered((batch.select(wanted) for batch in self._reader), wanted)
        # Arrow takes a stream that merely stops as whole, but then its writer may have died.
        if self._data.tail != _END_OF_STREAM or self._data.ran_out:
            raise BrokenSource(
                f"{self.name} is cut short: the Arrow stream has no end mark. "
                "Was its writer closed?"
            )

    def following(self) -> Records | None:
        return ArrowStreamRecords(self._container, self._data) if self._data.peek(1) else None


class _Watched(io.BufferedReader):
    """Remembers how the reading ended."""

    tail = b""
    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.ran_out = len(data) < (size or 0)
        self.tail = (self.tail + data[-len(_END_OF_STREAM) :])[-len(_END_OF_STREAM) :]
        return data
