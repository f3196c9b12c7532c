"""HDF5 in and out. h5py lays files out in memory; their rows are moved without it.

h5py serializes all calls and never syncs, and a failed write leaves it unusable.
"""

import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from embtool.errors import BadInput, BrokenSource
from embtool.storage.blobs import Blob, Bytes
from embtool.storage.location import Location
from embtool.tables.dtypes import dtype_named
from embtool.tables.statistics import Sheet
from embtool.tables.table import RowType

if TYPE_CHECKING:
    import h5py
    from _typeshed import ReadableBuffer, WriteableBuffer

MAGIC = b"\x89HDF\r\n\x1a\n"
_PAGE = 4096
_MOST_DEPTH = 1024  # HDF5 walks groups by recursion, which a deep file would overflow.
_H5PY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, SystemError)


@dataclass(frozen=True)
class Skeleton:
    """All of an HDF5 file but the contents of its reserved datasets."""

    size: int
    pieces: list[tuple[int, bytes]]

    def around(self, reserved: Iterable[tuple[int, int]]) -> list[tuple[int, bytes]]:
        """All bytes but these extents, each an offset and a size, in order.

        Unlike `pieces` it includes the unused space, at which an upload would otherwise wait.
        """
        edges = [0]
        for offset, size in sorted(extent for extent in reserved if extent[1]):
            edges += offset, offset + size
        memory, runs = _SparseMemory(), []
        for offset, piece in self.pieces:
            memory.seek(offset)
            memory.write(piece)
        for start, stop in zip(edges[::2], [*edges[1::2], self.size], strict=True):
            if start < stop:
                memory.seek(start)
                memory.readinto(data := bytearray(stop - start))
                runs.append((start, bytes(data)))
        return runs

    def whole(self) -> bytearray:
        data = bytearray(self.size)
        for offset, piece in self.pieces:
            data[offset : offset + len(piece)] = piece
        return data


def build_skeleton(fill: Callable[["h5py.File"], None]) -> Skeleton:
    import h5py

    memory = _SparseMemory()
    # 1.8 is the oldest version that takes attributes of any size; it checksums its metadata.
    with h5py.File(memory, "w", libver=("v108", "v108")) as file:
        fill(file)
    return Skeleton(memory.size, memory.pieces())


def reserve(group: "h5py.Group", name: str, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Add a contiguous dataset without writing it, and return its offset in the file."""
    import h5py

    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    is_bfloat16 = dtype.name == "bfloat16"
    dataset = group.create_dataset(
        name, shape, np.uint16 if is_bfloat16 else dtype, dcpl=properties
    )
    if is_bfloat16:
        dataset.attrs["dtype"] = dtype.name
    return dataset.id.get_offset() or 0


class FlatFile:
    """An HDF5 file of contiguous datasets, whose rows are then written in any order."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._places: dict[str, tuple[int, int]] = {}  # Each dataset's offset, and bytes a row.

    def create(
        self, datasets: Mapping[str, tuple[int, RowType]], describe: Callable[["h5py.File"], None]
    ) -> None:
        """Reserve so many rows under each path. `describe` first adds all that is small."""

        def fill(file: "h5py.File") -> None:
            describe(file)
            for key, (rows, row) in datasets.items():
                self._places[key] = reserve(file, key, (rows, *row.shape), row.dtype), row.nbytes

        skeleton = build_skeleton(fill)
        reserved = (
            (self._places[key][0], rows * row.nbytes) for key, (rows, row) in datasets.items()
        )
        self._upload = self.path.create(skeleton.size, skeleton.around(reserved))

    def write(self, key: str, row: int, data: Bytes) -> None:
        offset, row_bytes = self._places[key]
        self._upload.write(offset + row * row_bytes, data)


def dataset_dtype(dataset: "h5py.Dataset") -> np.dtype:
    """The dtype of the values, which for bfloat16 is not the one that HDF5 knows."""
    marked = dataset.dtype.itemsize == 2 and text_attribute(dataset, "dtype") == "bfloat16"
    return dtype_named("bfloat16") if marked else dataset.dtype


def text_attribute(item: "h5py.HLObject", name: str) -> str | None:
    value = item.attrs.get(name)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else None


@contextlib.contextmanager
def open_hdf5(blob: Blob, name: object = None) -> Iterator["h5py.File"]:
    """Open HDF5 from outside. Reach its contents through `members` only."""
    import h5py

    try:
        with h5py.File(blob.stream(), "r") as file:
            yield file
    except PermissionError:
        raise
    except _H5PY_ERRORS as error:
        cause = "it is cut short" if "truncated" in str(error) else str(error).splitlines()[0]
        raise BrokenSource(f"{name or blob.name} is not readable HDF5: {cause}.") from None


Members = Mapping[str, "h5py.Group | h5py.Dataset"]


def members(file: "h5py.File", name: object) -> Members:
    """Every group and dataset by path. Anything that reads from another file is refused."""
    import h5py

    links: list[tuple[bytes, int]] = []

    def note(path: bytes, link: "h5py.h5l.LinkInfo") -> bool | None:
        """Stops the walk, by returning True, once it is too deep."""
        links.append((path, link.type))
        return True if path.count(b"/") > _MOST_DEPTH else None

    if file.id.links.visit(note, info=True):
        raise BadInput(f"{name} nests groups more than {_MOST_DEPTH:,} deep, which is too deep.")
    groups, found = {b"": file}, {}
    for path, kind in links:
        key = path.decode(errors="backslashreplace")
        if kind == h5py.h5l.TYPE_EXTERNAL:
            raise BadInput(f"{name}: {key!r} is an external link, which embtool does not follow.")
        if kind == h5py.h5l.TYPE_HARD:
            # From its parent, since HDF5 would walk a whole path again for each member.
            parent, _, last = path.rpartition(b"/")
            found[key] = groups[path] = item = groups[parent][last]
            if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual):
                raise BadInput(
                    f"{name}: {key!r} is an external or virtual dataset, kept in other files, "
                    "which embtool does not read."
                )
    return found


def write_sheet(group: "h5py.Group", sheet: Sheet) -> None:
    import h5py

    group.attrs["kind"] = sheet.kind
    group.attrs["about"] = json.dumps(sheet.about)
    if sheet.additions:
        group.attrs["additions"] = json.dumps(sheet.additions)
    for name, column in sheet.columns.items():
        group.create_dataset(
            name, data=column, dtype=h5py.string_dtype() if column.dtype == object else None
        )


def read_sheet(group: "h5py.Group") -> Sheet:
    columns = {
        name: _texts(dataset) if dataset.dtype == object else dataset[...]
        for name, dataset in group.items()
    }
    additions = json.loads(group.attrs.get("additions", "{}"))
    return Sheet(str(group.attrs["kind"]), json.loads(group.attrs["about"]), columns, additions)


def _texts(dataset: "h5py.Dataset") -> np.ndarray:
    """Read text in slices, sharing equal strings, since records repeat their names."""
    texts, step = np.empty(dataset.shape, object), 1 << 15
    for start in range(0, len(texts), step):
        texts[start : start + step] = list(map(sys.intern, dataset.asstr()[start : start + step]))
    return texts


class _SparseMemory(io.RawIOBase):
    """A file in memory that stores only the pages written, however large it claims to be."""

    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}
        self._written: list[tuple[int, int]] = []

    def pieces(self) -> list[tuple[int, bytes]]:
        """Just the bytes written: the rest of their pages belongs to datasets."""
        runs: list[list[int]] = []
        for start, stop in sorted(self._written):
            if runs and start <= runs[-1][1]:
                runs[-1][1] = max(runs[-1][1], stop)
            else:
                runs.append([start, stop])
        pieces = []
        for start, stop in runs:
            self.seek(start)
            self.readinto(data := bytearray(max(0, min(stop, self.size) - start)))
            pieces.append((start, bytes(data)))
        return pieces

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, out: "WriteableBuffer") -> int:
        view = memoryview(out).cast("B")
        for page, inside, outside in self._walk(len(view)):
            view[outside] = page[inside]
        return len(view)

    def write(self, data: "ReadableBuffer") -> int:
        view = memoryview(data).cast("B")
        self._written.append((self._position, self._position + len(view)))
        for page, inside, outside in self._walk(len(view)):
            page[inside] = view[outside]
        self.size = max(self.size, self._position)
        return len(view)

    def _walk(self, size: int) -> Iterator[tuple[bytearray, slice, slice]]:
        done = 0
        while done < size:
            number, start = divmod(self._position, _PAGE)
            count = min(_PAGE - start, size - done)
            page = self._pages.setdefault(number, bytearray(_PAGE))
            yield page, slice(start, start + count), slice(done, done + count)
            done += count
            self._position += count
