"""The rows of a chunked array. A compressed chunk is decoded once, as a stream, to scratch."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
import zstandard

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.orbax.zarr import Array
from embtool.layout.placement import Index
from embtool.rows.readers import ConstantRows, FileRows, RowReader
from embtool.storage import unpacking
from embtool.storage.interface import Blob
from embtool.storage.scratch import Scratch
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import RowType
from embtool.units import MIB, ceil_div

Position = tuple[int, int, int]
_DECODE_BYTES = MIB // 2  # Written out while it is still in the CPU's cache.


class ChunkedRows(RowReader):
    """An array `[rows]`, `[rows, width]` or `[devices, rows / devices, width]`, by row.

    rows_per_pass: after serving this many rows, it frees its scratch space.
    following: the array that is likely to be read next.
    """

    def __init__(self, array: Array) -> None:
        assert array.dtype is not None
        chunk, self.unpacks = array.coding()
        self._array = array
        self._shape, self._chunk = _in_three_axes(array.shape), _in_three_axes(chunk)
        row_shape = array.shape[1:][-1:]
        super().__init__(self._shape[0] * self._shape[1], RowType(array.dtype, row_shape))
        self._chunk_type = RowType(array.dtype, chunk[1:][-1:])
        self._chunk_bytes = math.prod(chunk) * array.dtype.itemsize
        self._size = self.rows * self.row_type.nbytes
        self.rows_per_pass = self.rows
        self.following: ChunkedRows | None = None
        self._lock = threading.Lock()
        self._start_afresh()
        self._ever_read = False

    def _start_afresh(self) -> None:
        self._scratch: Scratch | None = None
        self._chunks: dict[Position, Future[RowReader]] = {}
        self._unclaimed = self._positions()
        self._served = 0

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
            else:
                self._join_columns(slab, row, np.arange(first, first + len(part)), part)
            done += len(part)
        self._count(len(out))

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        slabs, rows = np.divmod(ids, self._shape[1])
        inside = self._row_in_chunk(slabs, rows)
        for start, stop in spans(starts_of_runs(slabs) | starts_of_runs(rows // self._chunk[1])):
            part = slice(start, stop)
            self._join_columns(int(slabs[start]), int(rows[start]), inside[part], out[part])
        self._count(len(out))

    def _row_in_chunk(self, slab: Index, row: Index) -> Index:
        return slab % self._chunk[0] * self._chunk[1] + row % self._chunk[1]

    def _join_columns(self, slab: int, row: int, inside: np.ndarray, out: np.ndarray) -> None:
        matrix = out.reshape(len(out), -1)
        for column, first in enumerate(range(0, self._shape[2], self._chunk[2])):
            reader = self._reader((slab // self._chunk[0], row // self._chunk[1], column))
            for done in range(0, len(out), reader.chunk_rows):
                some = slice(done, done + reader.chunk_rows)
                part = matrix[some, first : first + self._chunk[2]]
                part[...] = reader.take(inside[some]).reshape(len(part), -1)[:, : part.shape[1]]

    def _count(self, rows: int) -> None:
        with self._lock:
            self._ever_read = True
            self._served += rows
            if self._served >= self.rows_per_pass and self._size > unpacking.SMALL_BYTES:
                self._start_afresh()

    def _reader(self, position: Position, all_needed: bool = False) -> RowReader:
        future = self._claim(position)
        # Rather than wait for another thread's chunk, decode one that is needed soon.
        while all_needed and self.unpacks and not future.done() and self._work_ahead():
            pass
        return future.result()

    def _work_ahead(self) -> bool:
        with self._lock:
            position = next((item for item in self._unclaimed if item not in self._chunks), None)
        if position is not None:
            self._claim(position)
            return True
        following = self.following
        return following is not None and not following._ever_read and following._work_ahead()

    def _claim(self, position: Position) -> "Future[RowReader]":
        """Open a chunk, unless another thread has. A failure waits for whoever needs it."""
        with self._lock:
            if position in self._chunks:
                return self._chunks[position]
            future = self._chunks[position] = Future()
            scratch = self._scratch = self._scratch or unpacking.scratch_for(self._size)
        try:
            future.set_result(self._open(position, scratch))
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):
                raise
        return future

    def _open(self, position: Position, scratch: Scratch) -> RowReader:
        rank, rows = len(self._array.shape), self._chunk[0] * self._chunk[1]
        stored = self._array.chunk(position[1 : 1 + rank] if rank < 2 else position[-rank:])
        if stored is None:
            return ConstantRows(rows, self._chunk_type, self._array.fill_value)
        try:
            plain = self._decoded(stored, scratch) if self.unpacks else stored
        except zstandard.ZstdError as error:
            raise BrokenSource(f"{self._array.where} has a damaged chunk: {error}.") from None
        self._check_size(plain.size)
        return FileRows(plain, 0, rows, self._chunk_type)

    def _check_size(self, size: int) -> None:
        if size != self._chunk_bytes:
            raise BrokenSource(
                f"{self._array.where} has a chunk of {size:,} bytes instead of "
                f"{self._chunk_bytes:,}. Was it copied or saved completely?"
            )

    def _decoded(self, stored: Blob, scratch: Scratch) -> Blob:
        """Decode a chunk to scratch. No more than a chunk's size is ever written."""
        size, done = self._chunk_bytes, 0
        offset = scratch.reserve(size, f"a chunk of {self._array.where}")
        buffer = memoryview(bytearray(min(_DECODE_BYTES, size)))
        reader = zstandard.ZstdDecompressor().stream_reader(
            stored.stream(), _DECODE_BYTES, read_across_frames=True
        )
        while done <= size and (got := reader.readinto(buffer)):
            if done + got <= size:
                scratch.write(offset + done, buffer[:got])
            done += got
        self._check_size(done)
        return scratch.part(offset, size)


def _in_three_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, math.prod(shape), 1) if len(shape) < 2 else (1, *shape)[-3:]
