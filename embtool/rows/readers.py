"""The reader interface, "these rows of this array", and its small general forms."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from embtool.layout.placement import Placement
from embtool.storage.blobs import CHUNK_BYTES, Blob, Costs
from embtool.storage.threads import concurrently
from embtool.tables.dtypes import raw_bytes
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import RowType
from embtool.units import MIB

_PIECE_BYTES = MIB
_MOST_CHUNKS = 4


@dataclass(frozen=True, eq=False)
class Packing:
    """Compressed chunks, each of which is decoded whole, to scratch, to read any row of it.

    Readers of the same stored array share one.
    """

    chunks: int
    chunk_bytes: int


class RowReader(ABC):
    """An array of `rows` rows. Calls may come from several threads and in any order.

    `placement` tells the planner how the rows lie in storage, if they are sharded, `unpacks`
    how they are compressed, if they are, `parts` over how many files they spread, and `costs` what
    requests to those cost.
    """

    placement: Placement | None = None
    unpacks: Packing | None = None
    parts = 1
    costs = Costs()

    def __init__(self, rows: int, row_type: RowType) -> None:
        self.rows = rows
        self.row_type = row_type

    def stored_like(self, inner: "RowReader") -> None:
        """Declare that each row comes from the same row of `inner`."""
        self.placement, self.unpacks = inner.placement, inner.unpacks
        self.parts, self.costs = inner.parts, inner.costs

    @abstractmethod
    def read(self, start: int, out: np.ndarray) -> None:
        """Fill `out`, a contiguous array of this row type, with the rows from `start` on."""

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with the rows `ids`, which are sorted and distinct."""
        row_bytes = max(1, self.row_type.nbytes)
        apart = np.diff(ids, prepend=-1) * row_bytes > self.gap_bytes + row_bytes
        first = apart | (np.diff(ids // self.chunk_rows, prepend=-1) != 0)
        for start, stop in spans(first):
            lowest = int(ids[start])
            run = self.slice(lowest, int(ids[stop - 1]) + 1)
            out[start:stop] = run[ids[start:stop] - lowest]

    @property
    def gap_bytes(self) -> int:
        """`gather` reads through gaps up to this size."""
        return Costs().gap_bytes

    @property
    def chunk_rows(self) -> int:
        """How many rows make a temporary buffer of modest size."""
        return max(1, CHUNK_BYTES // max(1, self.row_type.nbytes))

    def slice(self, start: int, stop: int) -> np.ndarray:
        out = self.row_type.empty(stop - start)
        if len(out):
            self.read(start, out)
        return out

    def take(self, ids: np.ndarray) -> np.ndarray:
        out = self.row_type.empty(len(ids))
        if len(out):
            self.gather(ids, out)
        return out

    def fetch(self, ids: np.ndarray) -> np.ndarray:
        """Like `take`, but consecutive ids are read as one slice. There is at least one id."""
        first, stop = int(ids[0]), int(ids[-1]) + 1
        return self.slice(first, stop) if stop - first == len(ids) else self.take(ids)

    def chunks(self, rows: int | None = None) -> Iterator[np.ndarray]:
        """All rows in order, a few at a time."""
        step = rows or self.chunk_rows
        for start in range(0, self.rows, step):
            yield self.slice(start, min(start + step, self.rows))


def pieces(values: np.ndarray) -> Iterator[slice]:
    """Cut rows into pieces that stay in the CPU's cache while NumPy makes several passes.

    Smaller pieces would gain little, since threads trade Python's lock at every pass.
    """
    step = max(1, _PIECE_BYTES // max(1, values[:1].nbytes))
    return (slice(start, start + step) for start in range(0, len(values), step))


def slowest(readers: Iterable[RowReader]) -> Costs:
    """The costs of whichever reader's storage has the most latency."""
    return max((item.costs for item in readers), key=lambda it: it.concurrency, default=Costs())


def take_each(readers: Mapping[str, RowReader], ids: np.ndarray) -> dict[str, np.ndarray]:
    """The same rows of several arrays, with their requests sent together."""
    taken = concurrently(slowest(readers.values()), lambda item: item.take(ids), readers.values())
    return dict(zip(readers, taken, strict=True))


class MemoryRows(RowReader):
    gap_bytes = 0

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(len(values), RowType(values.dtype.newbyteorder("="), values.shape[1:]))
        self._values = values

    def read(self, start: int, out: np.ndarray) -> None:
        out[...] = self._values[start : start + len(out)]

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._values[ids]


class ConstantRows(RowReader):
    gap_bytes = 0

    def __init__(self, rows: int, row_type: RowType, value: float) -> None:
        super().__init__(rows, row_type)
        self._value = value

    def read(self, start: int, out: np.ndarray) -> None:
        out[...] = self._value

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._value


class FileRows(RowReader):
    """Rows back to back in a file, in either byte order. They come out in the machine's."""

    def __init__(self, file: Blob, offset: int, rows: int, row_type: RowType) -> None:
        self._swap = not row_type.dtype.isnative
        native = row_type.dtype.newbyteorder("=") if self._swap else row_type.dtype
        super().__init__(rows, RowType(native, row_type.shape))
        self._file = file
        self._offset = offset
        self.costs = file.costs

    def read(self, start: int, out: np.ndarray) -> None:
        self._file.read_into(self._offset + start * self.row_type.nbytes, raw_bytes(out))
        if self._swap:
            out.byteswap(inplace=True)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        row_bytes = self.row_type.nbytes
        # Small gaps are read through here, in bulk. A bucket's blob joins what is further apart.
        gaps = np.diff(ids, prepend=ids[:1] - 1)
        first = (gaps - 1) * row_bytes > self.gap_bytes
        places = np.cumsum(np.where(first, 1, gaps)) - 1  # As if the runs lay back to back.
        for start, stop in spans(starts_of_runs(places * row_bytes // self.costs.request_bytes)):
            first[start] = True
            begins, positions = first[start:stop], places[start:stop] - places[start]
            buffer = self.row_type.empty(int(positions[-1]) + 1)
            sizes = np.diff(positions[begins], append=len(buffer)) * row_bytes
            offsets = self._offset + ids[start:stop][begins] * row_bytes
            self._file.read_extents(offsets.tolist(), sizes.tolist(), raw_bytes(buffer))
            out[start:stop] = buffer[positions]
        if self._swap:
            out.byteswap(inplace=True)


class LazyRows(RowReader):
    """A reader that is costly to make, such as one that first decodes to scratch: made once."""

    def __init__(
        self,
        rows: int,
        row_type: RowType,
        make: Callable[[], RowReader],
        costs: Costs = RowReader.costs,
    ) -> None:
        super().__init__(rows, row_type)
        self.costs = costs
        self._make = make
        self._made: RowReader | None = None
        self._lock = threading.Lock()

    @property
    def _reader(self) -> RowReader:
        with self._lock:
            if self._made is None:
                self._made = self._make()
            return self._made

    def read(self, start: int, out: np.ndarray) -> None:
        self._reader.read(start, out)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        self._reader.gather(ids, out)


class OffsetRows(RowReader):
    """`rows` of another reader's rows, from `first` on."""

    def __init__(self, inner: RowReader, first: int, rows: int) -> None:
        super().__init__(rows, inner.row_type)
        self.unpacks, self.costs = inner.unpacks, inner.costs
        self._inner = inner
        self._first = first

    def read(self, start: int, out: np.ndarray) -> None:
        self._inner.read(self._first + start, out)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        self._inner.gather(self._first + ids, out)


class ConvertedRows(RowReader):
    """Another reader's rows, passed through `convert(values, ids)`: a cast, say, or a cut."""

    def __init__(
        self,
        inner: RowReader,
        row_type: RowType,
        convert: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> None:
        super().__init__(inner.rows, row_type)
        self.stored_like(inner)
        self._inner = inner
        self._convert = convert

    def read(self, start: int, out: np.ndarray) -> None:
        self.gather(np.arange(start, start + len(out)), out)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        inner, step = self._inner, self._inner.chunk_rows
        if self.costs.concurrency == 1:
            # Longer reads suit many shards. The budget has room for them beside so many ids.
            step *= min(1 + 4 * ids.nbytes // CHUNK_BYTES, _MOST_CHUNKS)

        def convert(done: int) -> None:
            some, converted = ids[done : done + step], out[done : done + step]
            values = inner.fetch(some)
            for piece in pieces(values):
                converted[piece] = self._convert(values[piece], some[piece])

        concurrently(self.costs, convert, range(0, len(ids), step))
