"""The one kind of file that holds rows: HDF5 with checksummed datasets and an index of them.

The index lets a reader find rows without parsing HDF5, which damage could crash or hang.
"""

import contextlib
import errno
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from embtool.containers import hdf5
from embtool.errors import BrokenSource, Damaged, Problem, damaged
from embtool.storage import caching, unpacking
from embtool.storage.blobs import CHUNK_BYTES, Blob, Upload
from embtool.storage.location import Location
from embtool.tables.dtypes import raw_bytes
from embtool.tableset import versions
from embtool.tableset.checksums import CHECKSUM, CheckedRows, Dataset, Placed, first_seed
from embtool.tableset.manifest import Batch, FileRecord, Manifest, file_name

if TYPE_CHECKING:
    import h5py

_RUN_BYTES = 16 << 10
_METADATA_BYTES = 32 << 10  # More than HDF5 puts before and between a few datasets.
_INDEX_DTYPE = np.dtype("<i8")
_INDEX_COLUMNS = 3  # The offset of a dataset's rows, their size, and the offset of its checksums.
_ENTRY_BYTES = _INDEX_COLUMNS * _INDEX_DTYPE.itemsize


@dataclass(frozen=True)
class Blank:
    """A file laid out for some datasets. Hosts whose datasets have the same shapes share one.

    pieces: all of the file but its rows and their checksums.
    checksums: where each dataset's are, and their size.
    """

    datasets: Sequence[Dataset]
    size: int
    pieces: list[tuple[int, bytes]]
    checksums: list[tuple[int, int]]
    index: np.ndarray
    index_offset: int

    @classmethod
    def of(cls, datasets: Sequence[Dataset], order: Sequence[int] = ()) -> "Blank":
        """Each dataset's rows are followed by its checksums. `order` lists the datasets' positions
        in the order that they are to lie in the file, if that differs from the index's.
        """
        index = np.zeros((len(datasets), _INDEX_COLUMNS), _INDEX_DTYPE)
        index_offset = 0

        def fill(file: "h5py.File") -> None:
            nonlocal index_offset
            index_offset = hdf5.reserve(file, "index", index.shape, index.dtype)
            for position in order or range(len(datasets)):
                item = datasets[position]
                shape, dtype = (item.rows, *item.row_type.shape), item.row_type.dtype
                index[position] = (
                    hdf5.reserve(file, item.name, shape, dtype),
                    item.rows * item.row_type.nbytes,
                    hdf5.reserve(file, f"checksums/{item.name}", (item.blocks,), CHECKSUM.dtype),
                )

        skeleton = hdf5.build_skeleton(fill)
        sizes = (item.blocks * CHECKSUM.nbytes for item in datasets)
        checksums = list(zip(index[:, 2].tolist(), sizes, strict=True))
        reserved = [(index_offset, index.nbytes), *checksums, *map(tuple, index[:, :2].tolist())]
        pieces = [*skeleton.around(reserved), (index_offset, index.tobytes())]
        return cls(datasets, skeleton.size, pieces, checksums, index, index_offset)


class _HeldChecksums:
    """The checksums of a file that is written front to back, and so cannot be read back.

    They wait in scratch until the last row of their dataset has been written.
    """

    def __init__(self, blank: Blank, upload: Upload) -> None:
        self._blank = blank
        self._upload = upload
        self._missing = dict(blank.checksums)  # Bytes, by the offset of a dataset's checksums.
        self._scratch = unpacking.scratch_for(0)
        self._starts = {at: self._scratch.allocate(size) for at, size in blank.checksums if size}
        self._sizes = dict(blank.checksums)
        self._run_start, self._run = 0, bytearray()  # Consecutive ones, not yet in scratch.
        self._lock = threading.Lock()

    def _chunks(self, first: int) -> Iterator[bytearray]:
        return self._scratch.chunks(self._starts[first], self._sizes[first])

    def _end_run(self, next_start: int) -> None:
        if self._run:
            self._scratch.write(self._run_start, self._run)
        self._run_start, self._run = next_start, bytearray()

    def add(self, first: int, offset: int, data: bytes) -> None:
        """Take the checksums at `offset`, of the dataset whose checksums start at `first`."""
        place = self._starts[first] + offset - first
        with self._lock:
            if place != self._run_start + len(self._run) or len(self._run) > _RUN_BYTES:
                self._end_run(place)
            self._run += data
            self._missing[first] -= len(data)
            if self._missing[first]:
                return
            self._end_run(0)
        for number, chunk in enumerate(self._chunks(first)):
            self._upload.write(first + number * CHUNK_BYTES, chunk)

    def frame_hash(self) -> str | None:
        """None if some rows were not written, because an earlier attempt's file was kept."""
        if any(self._missing.values()):
            return None
        digest, pieces = xxhash.xxh3_64(), {at: data for at, data in self._blank.pieces if data}
        for offset in sorted([*pieces, *self._starts]):
            for chunk in [pieces[offset]] if offset in pieces else self._chunks(offset):
                digest.update(chunk)
        return digest.hexdigest()


class NewFile:
    """A data file being written. Rows may come in any order, and from several threads."""

    def __init__(self, path: Location, seed: str, number: int, blank: Blank) -> None:
        self._path = path
        self._seed = seed
        self._number = number
        self._blank = blank
        self._upload = path.create(blank.size, blank.pieces)
        self._held = _HeldChecksums(blank, self._upload) if path.store.costs.part_bytes else None

    def place(self, position: int) -> Placed:
        dataset = self._blank.datasets[position]
        rows_offset, _, checksums_offset = self._blank.index[position].tolist()
        seed = first_seed(self._seed, self._number, dataset.name)
        return Placed(dataset, rows_offset, checksums_offset, seed)

    def write(self, placed: Placed, segment: int, row: int, data: memoryview) -> None:
        """Write whole blocks, from `row` of a segment. Only a segment's last may be short."""
        rows_offset, checksums_offset, checksums = placed.checksum(segment, row, data)
        self._upload.write(rows_offset, data)
        if self._held:
            self._held.add(placed.checksums_offset, checksums_offset, checksums)
        else:
            self._upload.write(checksums_offset, checksums)

    def finish(self) -> FileRecord:
        size, frame = self._blank.size, self._held.frame_hash() if self._held else None
        self._path.sync()
        frame = frame or _frame_hash(self._path.open(), size, self._blank.index)
        return FileRecord(size, frame, self._blank.index_offset)


class Filler:
    """Fills a dataset of one segment from front to back, with pieces of any length."""

    def __init__(self, file: NewFile, position: int, dataset: Dataset) -> None:
        self._file = file
        self._placed = file.place(position)
        self._written = 0
        self._left_over = dataset.row_type.empty(0)

    def append(self, values: np.ndarray) -> None:
        dataset = self._placed.dataset
        if len(self._left_over):
            values = np.concatenate([self._left_over, values])
        is_last = self._written + len(values) == dataset.rows
        whole = len(values) if is_last else len(values) // dataset.block_rows * dataset.block_rows
        if whole:
            rows = np.ascontiguousarray(values[:whole], dataset.row_type.dtype)
            self._file.write(self._placed, 0, self._written, raw_bytes(rows))
        self._written += whole
        self._left_over = values[whole:].copy()


class StoredFile(Blob):
    """A file of one version of a set. Whatever is wrong with it comes out as damage."""

    def __init__(
        self, root: Location, base: Manifest, stem: str, batch: Batch, number: int
    ) -> None:
        self.path = root / file_name(stem, number)
        self._root = root
        self._base = base
        self._batch = batch
        self._number = number
        self._record = batch.files[number]
        self.name, self.size, self.costs = str(self.path), self._record.size, root.store.costs
        self._is_remote = root.store.is_remote

    @functools.cached_property
    def _blob(self) -> Blob:
        if self._is_remote:  # Asking for its size would cost a request, and rows have checksums.
            return self.path.store.open(self.path.key, self.size, None)
        return self._open_measured()

    def _open_measured(self) -> Blob:
        blob = self.path.open()
        if blob.size != self.size:
            raise damaged(self.path, f"it has {blob.size:,} bytes, not {self.size:,}.")
        return blob

    @property
    def _frame(self) -> Blob:
        """The file, for reading its index and its checksums."""
        return caching.cached(self) if self._is_remote else self

    def expect_reads_of(self, first_datasets: Sequence[Dataset]) -> None:
        """In a bucket, fetch the index and these datasets together, where they are small."""
        if self._is_remote:
            sizes = (
                item.rows * item.row_type.nbytes + item.blocks * CHECKSUM.nbytes
                for item in first_datasets
            )
            with contextlib.suppress(Damaged):  # Reading them will say which rows are affected.
                caching.cache_start(self, sum(sizes) + _METADATA_BYTES)

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        with self._as_damage():
            self._blob.read_extents(offsets, sizes, out)

    @contextlib.contextmanager
    def _as_damage(self) -> Iterator[None]:
        try:
            yield
        except BrokenSource:
            raise damaged(self.path, "it ends before its rows do.") from None
        except FileNotFoundError:
            versions.check_still_kept(self._root, self._base)
            raise damaged(self.path, "it is missing.") from None
        except OSError as error:
            if error.errno != errno.EIO or self._is_remote:
                raise
            raise damaged(self.path, "the disk cannot read it.") from None

    def rows(
        self,
        position: int,
        dataset: Dataset,
        table: str | None = None,
        ids_between: Callable[[int, int], tuple[int, int] | None] = lambda start, stop: None,
        *,
        cached: bool = False,
    ) -> CheckedRows:
        """A dataset's reader. `ids_between` names the first and last id of some of its rows.

        cached: it is searched often, so from a bucket it is read in pages that are kept.
        """
        try:
            frame = self._frame
            rows_offset, size, checksums_offset = self._index(frame, position, 1)[0].tolist()
        except Damaged as error:
            ids = ids_between(0, dataset.rows) if dataset.rows else None
            raise _of_table(error.problem, table, ids) from None
        checksums_end = checksums_offset + dataset.blocks * CHECKSUM.nbytes
        if size != dataset.rows * dataset.row_type.nbytes or checksums_end > self._record.size:
            raise damaged(self.path, "its index does not fit its datasets.")

        def damage(start: int, stop: int) -> Damaged:
            array, ids = dataset.name.rpartition("/")[2], ids_between(start, stop)
            what = f"table {table!r}, array {array!r}" if table else f"dataset {array!r}"
            where = f"ids {ids[0]} to {ids[1]}" if ids else f"rows {start} to {stop - 1}"
            message = f"{self.path} is damaged: {what}, {where}: the checksum does not match."
            return Damaged(Problem("damaged", message, str(self.path), table, array, ids))

        seed = first_seed(self._batch.seed, self._number, dataset.name)
        placed = Placed(dataset, rows_offset, checksums_offset, seed)
        file = frame if cached or self.size <= caching.SMALL_FILE_BYTES else self
        return CheckedRows(file, frame, placed, damage)

    def check_frame(self) -> None:
        """Check every byte that is not a row: HDF5's metadata, the index and the checksums."""
        if self._is_remote:
            with self._as_damage():
                self._open_measured()
        frame = self._frame
        index = self._index(frame, 0, self._batch.datasets)
        if _frame_hash(frame, self._record.size, index) != self._record.hash:
            raise damaged(self.path, "it does not match its hash in the manifest.")

    def verified(self) -> bytearray:
        """All of a file that has no datasets in its index, verified."""
        data = self.read(0, self._record.size)
        if xxhash.xxh3_64_hexdigest(data) != self._record.hash:
            raise damaged(self.path, "it does not match its hash in the manifest.")
        return data

    def _index(self, frame: Blob, first: int, count: int) -> np.ndarray:
        data = frame.read(self._record.index + first * _ENTRY_BYTES, count * _ENTRY_BYTES)
        index = np.frombuffer(data, _INDEX_DTYPE).reshape(count, _INDEX_COLUMNS)
        size = self._record.size
        if ((index < 0) | (index > size)).any() or (index[:, 0] + index[:, 1] > size).any():
            raise damaged(self.path, "its index points outside it.")
        return index


def _of_table(problem: Problem, table: str | None, ids: tuple[int, int] | None) -> Damaged:
    """A fault of a whole file, with what it means for one of its tables."""
    if table is None:
        return Damaged(problem)
    among = f", among ids {ids[0]} to {ids[1]}" if ids else ""
    message = f"{problem.message} It holds rows of table {table!r}{among}."
    return Damaged(replace(problem, message=message, table=table, rows=ids))


def _frame_hash(file: Blob, size: int, index: np.ndarray) -> str:
    digest, position = xxhash.xxh3_64(), 0
    for offset, length in [*sorted(index[index[:, 1] > 0, :2].tolist()), (size, 0)]:
        for chunk in file.chunks(position, offset - position):
            digest.update(chunk)
        position = offset + length
    return digest.hexdigest()
