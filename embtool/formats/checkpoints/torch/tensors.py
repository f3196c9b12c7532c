"""A tensor whose values lie in files: a strided view of a storage, or chunks that tile it."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from embtool.containers.pickles import Value
from embtool.errors import BadInput, BrokenSource
from embtool.formats.metadata import Malformed
from embtool.rows.readers import FileRows, LazyRows, MemoryRows, RowReader
from embtool.rows.retyped import RetypedRows
from embtool.rows.tiled import TiledRows
from embtool.storage.blobs import Blob, Costs
from embtool.tables.bounds import INT64_MAX
from embtool.tables.dtypes import FLOATS, INTEGERS, dtype_named
from embtool.tables.table import RowType
from embtool.units import KIB

Shape = tuple[int, ...]
_MOST_AXES = 32
_MOST_CELLS = 1 << 26  # Of the grid that the edges of a tensor's chunks make.
_SPAN_BYTES = 256 * KIB  # A strided view is read through gaps up to about this size.
# These are copied as bytes, and never computed with.
_OPAQUE_SIZES = {"bool": 1, "complex32": 4, "complex64": 8, "complex128": 16, "qint32": 4}
_ONE_BYTE = ("float8_", "float4_", "qint8", "quint")


@functools.cache
def item_type(name: str) -> np.dtype:
    """NumPy's dtype for one of PyTorch's, or raw bytes of its size."""
    if name in FLOATS + INTEGERS:
        return dtype_named(name)
    if name not in _OPAQUE_SIZES and not name.startswith(_ONE_BYTE):
        raise BadInput(f"embtool does not know the PyTorch dtype {name[:60]!r}.")
    return np.dtype(f"V{_OPAQUE_SIZES.get(name, 1)}")


def as_shape(numbers: Value) -> Shape:
    """Sizes, offsets or strides from a file, checked."""
    shape = tuple(numbers)
    if len(shape) > _MOST_AXES or not all(type(n) is int and 0 <= n <= INT64_MAX for n in shape):
        raise Malformed("a tensor has an impossible shape, offset or stride")
    return shape


def packed_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(eq=False)
class Tensor:
    """`cut` gives its bytes, in row-major order, as rows of any type that divides them.

    column_starts: where the blocks of columns start that it was saved in.
    """

    dtype: str
    shape: Shape
    cut: Callable[[RowType], RowReader] = field(repr=False)
    column_starts: Shape = field(default=(0,), kw_only=True)

    def __post_init__(self) -> None:
        if self.nbytes > INT64_MAX:
            raise Malformed("a tensor is impossibly large")

    @classmethod
    def of(cls, reader: RowReader, shape: Shape | None = None) -> "Tensor":
        shape = (reader.rows, *reader.row_type.shape) if shape is None else shape
        return cls(reader.row_type.dtype.name, shape, functools.partial(recut, reader))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_type(self.dtype).itemsize

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and self.dtype in FLOATS and self.nbytes > 0

    def rows(self, lead: int = 1) -> RowReader:
        """A reader with the first `lead` axes as its rows. A scalar is one row."""
        row_type = RowType(item_type(self.dtype), self.shape[lead:])
        if not self.nbytes:
            return MemoryRows(row_type.empty(math.prod(self.shape[:lead])))
        return self.cut(row_type)

    def __str__(self) -> str:
        return f"{list(self.shape)} {self.dtype}"


def recut(reader: RowReader, row_type: RowType) -> RowReader:
    return reader if reader.row_type == row_type else RetypedRows(reader, row_type)


def lazy_tensor(dtype: str, shape: Shape, costs: Costs, make: Callable[[], Tensor]) -> Tensor:
    """A tensor that is costly to reach. `make` is called when a reader is first read."""

    def cut(row_type: RowType) -> RowReader:
        rows = tensor.nbytes // row_type.nbytes
        return LazyRows(rows, row_type, lambda: make().cut(row_type), costs)

    tensor = Tensor(dtype, shape, cut)
    return tensor


def span_of(shape: Shape, strides: Shape) -> int:
    """How many items lie from the first of a view to its last."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 1 + sum(steps) if all(shape) else 0


def view(file: Blob, dtype: str, shape: Shape, offset: int, strides: Shape) -> Tensor:
    """`offset` and `strides` count items."""
    item = item_type(dtype)
    start, nbytes = offset * item.itemsize, math.prod(shape) * item.itemsize
    packed = zip(shape, strides, packed_strides(shape), strict=True)
    if all(size == 1 or stride == wanted for size, stride, wanted in packed):
        return Tensor(dtype, shape, lambda row: FileRows(file, start, nbytes // row.nbytes, row))
    items = FileRows(file, start, span_of(shape, strides), RowType(item, ()))
    return Tensor(dtype, shape, functools.partial(recut, _StridedRows(items, shape, strides)))


class _StridedRows(RowReader):
    def __init__(self, items: RowReader, shape: Shape, strides: Shape) -> None:
        super().__init__(shape[0], RowType(items.row_type.dtype, shape[1:]))
        self._items = items
        self._strides = tuple(step * (size > 1) for size, step in zip(shape, strides, strict=True))

    def read(self, start: int, out: np.ndarray) -> None:
        self._fill(start * self._strides[0], out)

    def _fill(self, first: int, out: np.ndarray) -> None:
        """Halve `out` along its most spread axis, until what lies between its items is little."""
        strides, span = self._strides, span_of(out.shape, self._strides)
        if span * out.itemsize <= max(out.nbytes, _SPAN_BYTES):
            items, steps = (
                self._items.slice(first, first + span),
                np.multiply(strides, out.itemsize),
            )
            out[...] = np.ndarray(out.shape, out.dtype, items.view(np.uint8), 0, tuple(steps))
            return
        axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
        half = out.shape[axis] // 2
        low, high = np.split(out, [half], axis)
        self._fill(first, low)
        self._fill(first + half * strides[axis], high)


@dataclass(frozen=True)
class Chunk:
    """A box of a larger tensor, whose first corner is at `offsets`."""

    offsets: Shape
    tensor: Tensor

    @property
    def ends(self) -> Shape:
        return tuple(at + size for at, size in zip(self.offsets, self.tensor.shape, strict=True))


def tiled(dtype: str, shape: Shape, chunks: Sequence[Chunk], what: str) -> Tensor:
    """The tensor that these chunks make. Each of its items must lie in exactly one."""
    chunks = [chunk for chunk in chunks if chunk.tensor.nbytes]
    if any(chunk.tensor.dtype != dtype for chunk in chunks):
        raise Malformed("the chunks of a tensor differ in dtype")
    if len(chunks) == 1 and chunks[0].tensor.shape == chunks[0].ends == shape:
        return chunks[0].tensor
    _check_tiling(shape, chunks, what)
    starts = tuple(sorted({at for chunk in chunks for at in chunk.offsets[1:2]}))

    def cut(row_type: RowType) -> RowReader:
        tiles = [(chunk.offsets, chunk.tensor.rows()) for chunk in chunks]
        return recut(TiledRows(shape[0], RowType(item_type(dtype), shape[1:]), tiles), row_type)

    return Tensor(dtype, shape, cut, column_starts=starts)


def _check_tiling(shape: Shape, chunks: Sequence[Chunk], what: str) -> None:
    corners = [(0,) * len(shape), shape, *(at for it in chunks for at in (it.offsets, it.ends))]
    edges = [sorted(set(axis)) for axis in zip(*corners, strict=True)]
    grid = [len(axis) - 1 for axis in edges]
    if tuple(axis[-1] for axis in edges) != shape or math.prod(grid) > _MOST_CELLS:
        raise BrokenSource(f"{what} has chunks that do not fit its shape, {list(shape)}.")
    covered = np.zeros(grid, bool)
    for chunk in chunks:
        ranges = zip(edges, chunk.offsets, chunk.ends, strict=True)
        box = tuple(
            slice(bisect.bisect(at, a) - 1, bisect.bisect(at, b) - 1) for at, a, b in ranges
        )
        if covered[box].any():
            raise BrokenSource(
                f"{what} has chunks that overlap at {list(chunk.offsets)}. Are its files from "
                "different saves?"
            )
        covered[box] = True
    if not covered.all():
        cell = np.unravel_index(covered.argmin(), grid)
        where = (f"{axis[at]}:{axis[at + 1]}" for axis, at in zip(edges, cell, strict=True))
        raise BrokenSource(
            f"{what} has no chunk for [{', '.join(where)}] of its {list(shape)}. Give the "
            "directory with the files of every rank."
        )
