"""The rows of a zarr array. A compressed chunk is decoded once, as a stream, to scratch."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from embtool.containers import zstd
from embtool.errors import BrokenSource
from embtool.formats.checkpoints.orbax.zarr import Array, Shape
from embtool.layout.placement import Index
from embtool.rows.readers import ConstantRows, FileRows, LazyRows, Packing, RowReader
from embtool.storage import unpacking
from embtool.storage.blobs import Costs
from embtool.storage.scratch import Scratch
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import RowType
from embtool.units import ceil_div

Position = tuple[int, int, int]


class ChunkedRows(RowReader):
    """An array `[rows]`, `[rows, width]` or `[devices, rows / devices, width]`, by row.

    rows_per_pass: after serving this many rows, it frees its scratch space.
    wanted_below: how many rows below a given one are served in a pass, unlike padding. A chunk
        that has served all of its own is freed at once.
    following: the array that is likely to be read next.
    """

    def __init__(self, array: Array) -> None:
        dtype = array.readable_dtype
        assert dtype is not None
        chunk, self.unpacks, self.costs = array.coding()[0], _packing(array), _costs(array)
        self._array = array
        self._shape, self._chunk = _in_three_axes(array.shape), _in_three_axes(chunk)
        row_shape = array.shape[1:][-1:]
        super().__init__(self._shape[0] * self._shape[1], RowType(dtype, row_shape))
        self._chunk_type = RowType(dtype, chunk[1:][-1:])
        self._size = self.rows * self.row_type.nbytes
        self.rows_per_pass = self.rows
        self.wanted_below: Callable[[int], int] = lambda row: row
        self.following: ChunkedRows | None = None
        self._lock = threading.Lock()
        self._forget_chunks()
        self._ever_read = False
        self._is_foreseen = False  # A chunk was opened for it before it was first read.

    def _forget_chunks(self) -> None:
        self._chunks: dict[Position, Future[RowReader]] = {}
        self._upcoming = self._positions()
        self._served = 0
        self._served_by_chunk: Counter[Position] = Counter()

    def _positions(self) -> Iterator[Position]:
        slabs, bands, columns = map(ceil_div, self._shape, self._chunk)
        return ((i, j, k) for i in range(slabs) for j in range(bands) for k in range(columns))

    def read(self, start: int, out: np.ndarray) -> None:
        done = 0
        while done < len(out):
            slab, row = divmod(start + done, self._shape[1])
            count = min(self._chunk[1] - row % self._chunk[1], self._shape[1] - row)
            part, first = out[done : done + count], self._row_in_chunk(slab, row)
            if self._chunk[2] == self._shape[2]:
                position = slab // self._chunk[0], row // self._chunk[1], 0
                self._reader(position, all_needed=True).read(first, part)
                self._count_in_chunk(position, len(part))
            else:
                self._join_columns(slab, row, np.arange(first, first + len(part)), part)
            done += len(part)
        self._count_served(len(out))

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        slabs, rows = np.divmod(ids, self._shape[1])
        inside = self._row_in_chunk(slabs, rows)
        for start, stop in spans(starts_of_runs(slabs) | starts_of_runs(rows // self._chunk[1])):
            part = slice(start, stop)
            self._join_columns(int(slabs[start]), int(rows[start]), inside[part], out[part])
        self._count_served(len(out))

    def _row_in_chunk(self, slab: Index, row: Index) -> Index:
        return slab % self._chunk[0] * self._chunk[1] + row % self._chunk[1]

    def _join_columns(self, slab: int, row: int, inside: np.ndarray, out: np.ndarray) -> None:
        matrix = out.reshape(len(out), -1)
        for column, first in enumerate(range(0, self._shape[2], self._chunk[2])):
            position = slab // self._chunk[0], row // self._chunk[1], column
            reader = self._reader(position)
            for done in range(0, len(out), reader.chunk_rows):
                some = slice(done, done + reader.chunk_rows)
                part = matrix[some, first : first + self._chunk[2]]
                part[...] = reader.take(inside[some]).reshape(len(part), -1)[:, : part.shape[1]]
            self._count_in_chunk(position, len(out))

    def _count_in_chunk(self, position: Position, rows: int) -> None:
        if not self.unpacks or self._size <= unpacking.SMALL_BYTES or self._chunk[0] > 1:
            return
        slab_start, band = position[0] * self._shape[1], position[1] * self._chunk[1]
        stop = slab_start + min(band + self._chunk[1], self._shape[1])
        wanted = self.wanted_below(stop) - self.wanted_below(slab_start + band)
        with self._lock:
            self._served_by_chunk[position] += rows
            if self._served_by_chunk[position] == wanted:
                self._chunks.pop(position, None)

    def _count_served(self, rows: int) -> None:
        with self._lock:
            self._ever_read = True
            self._served += rows
            if self._served >= self.rows_per_pass and self._size > unpacking.SMALL_BYTES:
                self._forget_chunks()

    def _reader(self, position: Position, all_needed: bool = False) -> RowReader:
        future = self._open_once(position)
        # A bucket's chunk takes so long that the whole model might be decoded meanwhile.
        if all_needed and self.unpacks and self.costs.concurrency == 1:
            with self._lock:
                was_foreseen, self._is_foreseen = self._is_foreseen, False
            if was_foreseen:  # Arrays are being read in turn, so stay one ahead of the writers.
                self._open_following()
            # Rather than wait for another thread's chunk, decode one that is needed soon.
            while not future.done() and (self._open_next() or self._open_following()):
                pass
        return future.result()

    def _open_next(self) -> bool:
        """Open the next chunk that nobody has opened, if there is one."""
        with self._lock:
            unopened = (item for item in self._upcoming if item not in self._chunks)
            position = next((item for item in unopened if item not in self._served_by_chunk), None)
        if position is not None:
            self._open_once(position)
        return position is not None

    def _open_following(self) -> bool:
        """Open a chunk of the next array. Going further would only push scratch out to the disk."""
        following = self.following
        if following is None or following._ever_read:
            return False
        following._is_foreseen = True
        return following._open_next()

    def _open_once(self, position: Position) -> "Future[RowReader]":
        """Open a chunk, unless another thread has. A failure waits for whoever needs it."""
        with self._lock:
            if position in self._chunks:
                return self._chunks[position]
            future = self._chunks[position] = Future()
            scratch = unpacking.scratch_for(self._size)
        try:
            future.set_result(self._open(position, scratch))
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):
                raise
        return future

    def _open(self, position: Position, scratch: Scratch) -> RowReader:
        rank, rows = len(self._array.shape), self._chunk[0] * self._chunk[1]
        place = position[1 : 1 + rank] if rank < 2 else position[-rank:]
        return _open_chunk(self._array, place, rows, self._chunk_type, scratch)


def along_first_axis(array: Array) -> RowReader:
    """The rows of an array of any rank. A scalar is one row."""
    return ChunkedRows(array) if len(array.shape) < 3 else _Slabs(array)


class _Slabs(RowReader):
    """An array of three or more axes, such as a convolution's kernel, along the first."""

    def __init__(self, array: Array) -> None:
        dtype = array.readable_dtype
        assert dtype is not None
        super().__init__(array.shape[0], RowType(dtype, array.shape[1:]))
        self._chunk, self.unpacks, self.costs = array.coding()[0], _packing(array), _costs(array)
        self._counts = tuple(map(ceil_div, array.shape, self._chunk))
        rows, row_type = self._chunk[0], RowType(dtype, self._chunk[1:])

        def open_chunk(position: Shape) -> RowReader:
            scratch = unpacking.scratch_for(math.prod(array.shape) * dtype.itemsize)
            return _open_chunk(array, position, rows, row_type, scratch)

        self._chunks = {
            position: LazyRows(rows, row_type, functools.partial(open_chunk, position))
            for position in np.ndindex(self._counts)
        }

    def read(self, start: int, out: np.ndarray) -> None:
        while len(out):
            band, first = divmod(start, self._chunk[0])
            count = min(self._chunk[0] - first, len(out))
            for position in np.ndindex(self._counts[1:]):
                sizes = zip(position, self._chunk[1:], strict=True)
                part = out[:count, *(slice(at * size, (at + 1) * size) for at, size in sizes)]
                values = self._chunks[band, *position].slice(first, first + count)
                part[...] = values[tuple(map(slice, part.shape))]  # The last chunks are padded.
            start, out = start + count, out[count:]


def _packing(array: Array) -> Packing | None:
    chunk, is_compressed = array.coding()
    dtype = array.readable_dtype
    assert dtype is not None
    count = math.prod(map(ceil_div, array.shape, chunk))
    return Packing(max(1, count), math.prod(chunk) * dtype.itemsize) if is_compressed else None


def _costs(array: Array) -> Costs:
    """Those of the item's first file, since OCDBT keeps small chunks in memory."""
    return next(iter(array.files.values())).costs


def _open_chunk(
    array: Array, position: Shape, rows: int, row_type: RowType, scratch: Scratch
) -> RowReader:
    if (stored := array.chunk(position)) is None:
        return ConstantRows(rows, row_type, array.fill_value)
    size, (_, is_compressed) = rows * row_type.nbytes, array.coding()
    if is_compressed:
        stored = zstd.unpacked(stored, size, scratch, f"a chunk of {array.where}")
    if stored.size != size:
        raise BrokenSource(
            f"{array.where} has a chunk of {stored.size:,} bytes instead of {size:,}. "
            "Was it copied or saved completely?"
        )
    return FileRows(stored, 0, rows, row_type)


def _in_three_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, math.prod(shape), 1) if len(shape) < 2 else (1, *shape)[-3:]
