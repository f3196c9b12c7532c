"""zarr v2 and v3 arrays as Orbax configures them: their metadata, their chunks and their rows.

A compressed chunk is decoded once, as a stream, to scratch.
"""

import functools
import json
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import google_crc32c
import numpy as np
import zstandard

from embtool.errors import BadInput, BrokenSource
from embtool.formats.checkpoints.orbax.steps import Files
from embtool.formats.metadata import parsing
from embtool.layout.placement import Index
from embtool.rows.readers import ConstantRows, FileRows, LazyRows, Packing, RowReader
from embtool.storage import unpacking
from embtool.storage.blobs import Blob, Costs
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import FLOATS, INTEGERS, dtype_named
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import RowType
from embtool.units import MIB, ceil_div

V2_METADATA, V3_METADATA = ".zarray", "zarr.json"
Shape = tuple[int, ...]
_ABSENT = 2**64 - 1
_RAW = {"name": "bytes", "configuration": {"endian": "little"}}
Position = tuple[int, int, int]
_DECODE_BYTES = MIB // 2  # Written out while it is still in the CPU's cache.


@dataclass(frozen=True)
class Grid:
    """An array cut into files of `file_shape`. `key` starts each file's path."""

    key: str
    shape: Shape
    file_shape: Shape
    separator: str = "."
    v3: bool = False

    @property
    def metadata_path(self) -> str:
        return f"{self.key}/{V3_METADATA if self.v3 else V2_METADATA}"

    @functools.cached_property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.file_shape))

    def path(self, position: Shape) -> str:
        parts = [*(["c"] if self.v3 else []), *map(str, position)]
        return f"{self.key}/{self.separator.join(parts) or 0}"

    @property
    def file_count(self) -> int:
        return math.prod(self.counts)

    def nth_path(self, number: int) -> str:
        return self.path(tuple(map(int, np.unravel_index(number, self.counts))))


@dataclass(frozen=True)
class Array:
    """A stored array. In zarr v3, a file may hold several chunks and an index of them."""

    grid: Grid
    metadata: dict[str, Any]
    files: Files
    where: str
    complete: bool  # The checkpoint says that it stored every chunk, even those all zero.
    _indexes: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def open(cls, files: Files, key: str, where: str, complete: bool) -> "Array":
        v3 = f"{key}/{V3_METADATA}" in files
        if not v3 and f"{key}/{V2_METADATA}" not in files:
            raise BrokenSource(f"{where} is missing. Was it copied or saved completely?")
        with parsing(where):
            metadata = json.loads(files[f"{key}/{V3_METADATA if v3 else V2_METADATA}"].whole())
            array = cls(_grid(key, metadata, v3), metadata, files, where, complete)
            if not complete:
                return array
            for path in map(array.grid.nth_path, range(array.grid.file_count)):
                if path not in files:
                    raise array.lacks(f"chunk {path[len(key) + 1 :]}")
        return array

    def lacks(self, what: str) -> BrokenSource:
        return BrokenSource(f"{self.where} lacks {what}. Was it copied or saved completely?")

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    @property
    def stored_dtype(self) -> str:
        name = str(self.metadata.get("data_type" if self.grid.v3 else "dtype"))
        return "bool" if name == "|b1" else name

    @property
    def dtype(self) -> np.dtype | None:
        """None unless it holds plain little-endian numbers."""
        name = self.stored_dtype
        return next(
            (dtype_named(own) for own in FLOATS + INTEGERS if name in (own, _v2_dtype(own))), None
        )

    @property
    def readable_dtype(self) -> np.dtype | None:
        """`dtype`, or bool, which no table holds."""
        return np.dtype(bool) if self.stored_dtype == "bool" else self.dtype

    @property
    def fill_value(self) -> float:
        with parsing(self.where):
            return float(self.metadata.get("fill_value") or 0)

    def coding(self) -> tuple[Shape, bool]:
        """The shape of a chunk, and whether it is compressed."""
        metadata, shape = self.metadata, self.grid.file_shape
        with parsing(self.where):
            if self.grid.v3:
                codecs = (self._sharding or metadata)["codecs"]
                names = ["big-endian bytes" if _is_big(item) else item["name"] for item in codecs]
            else:
                codecs = [*(metadata["filters"] or ()), metadata["compressor"]]
                names = ["bytes" if metadata["order"] == "C" else "Fortran order"]
                names += [item["id"] for item in codecs if item]
            if self._sharding:
                shape = _shape(self._sharding["chunk_shape"], 1)
                sizes = zip(self.grid.file_shape, shape, strict=True)
                if any(outer % inner for outer, inner in sizes):
                    raise ValueError("its chunks do not divide its files")
        if names not in (["bytes"], ["bytes", "zstd"]):
            raise BadInput(
                f"{self.where} is encoded as {', '.join(map(str, names))}, "
                "but embtool reads only plain or zstd chunks, as Orbax writes them."
            )
        return shape, "zstd" in names

    @property
    def _sharding(self) -> dict[str, Any]:
        codecs = self.metadata["codecs"] if self.grid.v3 else []
        sharded = len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed"
        return codecs[0]["configuration"] if sharded else {}

    def chunk(self, position: Shape) -> Blob | None:
        """A chunk's stored bytes. None for one that holds only the fill value."""
        if not self._sharding:
            return self.files.get(self.grid.path(position))
        chunk_shape = np.array(self._sharding["chunk_shape"], int)
        per_file = np.array(self.grid.file_shape, int) // chunk_shape
        outer, inner = np.divmod(np.array(position, int), per_file)
        if (path := self.grid.path(tuple(outer))) not in self.files:
            return None
        with parsing(self.where):
            if path not in self._indexes:
                self._indexes[path] = self._index(self.files[path], per_file.tolist())
            offset, size = self._indexes[path][tuple(inner)].tolist()
            if offset == _ABSENT and self.complete:
                raise self.lacks(f"a part of chunk {path[len(self.grid.key) + 1 :]}")
            return None if offset == _ABSENT else self.files[path].part(offset, size)

    def _index(self, file: Blob, counts: list[int]) -> np.ndarray:
        checked = any(item["name"] == "crc32c" for item in self._sharding["index_codecs"])
        size = 16 * math.prod(counts)
        at_start = self._sharding.get("index_location") == "start"
        stored = size + 4 if checked else size
        data = file.part(0 if at_start else file.size - stored, stored).whole()
        if checked and google_crc32c.value(data[:size]) != int.from_bytes(data[size:], "little"):
            raise ValueError("a chunk index fails its checksum")
        return np.frombuffer(data[:size], "<u8").reshape(*counts, 2)


def _is_big(codec: Mapping[str, Mapping[str, object]]) -> bool:
    return codec.get("configuration", {}).get("endian") == "big"


def _shape(sizes: Sequence[int], least: int) -> Shape:
    if not all(type(size) is int and least <= size < 2**63 for size in sizes):
        raise ValueError(f"{sizes} is not a shape")
    return tuple(sizes)


def _grid(key: str, metadata: dict[str, Any], v3: bool) -> Grid:
    if v3:
        chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        separator = metadata["chunk_key_encoding"].get("configuration", {}).get("separator", "/")
    else:
        chunks, separator = metadata["chunks"], metadata.get("dimension_separator", ".")
    if len(chunks) != len(metadata["shape"]):
        raise ValueError("its chunks and its shape differ in rank")
    return Grid(key, _shape(metadata["shape"], 0), _shape(chunks, 1), separator, v3)


def _v2_dtype(name: str) -> str:
    return name if name == "bfloat16" else np.dtype(name).str


def metadata_text(grid: Grid, dtype: np.dtype) -> bytes:
    """The metadata of an uncompressed array, whose rows can be written in place."""
    metadata: dict[str, object] = {"zarr_format": 3 if grid.v3 else 2, "shape": grid.shape}
    if grid.v3:
        metadata |= {
            "node_type": "array",
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid.file_shape}},
            "chunk_key_encoding": {"name": "default"},
            "codecs": [_RAW],
            "fill_value": False if dtype.kind == "b" else 0,
        }
    else:
        metadata |= {"dtype": _v2_dtype(dtype.name), "chunks": grid.file_shape, "order": "C"}
        metadata |= {"compressor": None, "filters": None, "fill_value": None}
        metadata |= {"dimension_separator": grid.separator}
    return json.dumps(metadata).encode()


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
    try:
        plain = _decoded(array, stored, size, scratch) if is_compressed else stored
    except zstandard.ZstdError as error:
        raise BrokenSource(f"{array.where} has a damaged chunk: {error}.") from None
    _check_size(array, plain.size, size)
    return FileRows(plain, 0, rows, row_type)


def _check_size(array: Array, size: int, expected: int) -> None:
    if size != expected:
        raise BrokenSource(
            f"{array.where} has a chunk of {size:,} bytes instead of {expected:,}. "
            "Was it copied or saved completely?"
        )


def _decoded(array: Array, stored: Blob, size: int, scratch: Scratch) -> Blob:
    """Decode a chunk to scratch. No more than a chunk's size is ever written."""
    offset, done = scratch.reserve(size, f"a chunk of {array.where}"), 0
    buffer = memoryview(bytearray(min(_DECODE_BYTES, size)))
    reader = zstandard.ZstdDecompressor().stream_reader(
        stored.stream(), _DECODE_BYTES, read_across_frames=True
    )
    while done <= size and (got := reader.readinto(buffer)):
        if done + got <= size:
            scratch.write(offset + done, buffer[:got])
        done += got
    _check_size(array, done, size)
    return scratch.part(offset, size)


def _in_three_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, math.prod(shape), 1) if len(shape) < 2 else (1, *shape)[-3:]
