"""Datasets with a checksum for every few rows, and the arithmetic that finds those blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from embtool.errors import Damaged
from embtool.rows.readers import FileRows, RowReader
from embtool.storage.interface import Blob
from embtool.tables.dtypes import raw_bytes
from embtool.tables.ids import starts_of_runs
from embtool.tables.table import RowType
from embtool.units import KIB

CHECKSUM = RowType(np.dtype("<u8"), ())
_BLOCK_BYTES = 4 * KIB


def block_rows_for(row_bytes: int) -> int:
    return max(1, _BLOCK_BYTES // row_bytes)


@dataclass(frozen=True)
class Dataset:
    """A dataset's name and shape. Checksum blocks restart at each of its `segments` (shards)."""

    name: str
    row_type: RowType
    segments: tuple[int, ...]
    block_rows: int

    @classmethod
    def whole(cls, name: str, row_type: RowType, rows: int) -> "Dataset":
        return cls(name, row_type, (rows,), block_rows_for(row_type.nbytes))

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the first block of each segment, and the totals last."""
        rows = np.array((0, *self.segments))
        return rows.cumsum(), (-(-rows // self.block_rows)).cumsum()

    @property
    def rows(self) -> int:
        return int(self._edges[0][-1])

    @property
    def blocks(self) -> int:
        return int(self._edges[1][-1])

    def start_of(self, segment: int) -> tuple[int, int]:
        """A segment's first row and first block."""
        return self._edges[0].item(segment), self._edges[1].item(segment)

    def block_of(self, rows: np.ndarray) -> np.ndarray:
        first_rows, first_blocks = self._edges
        segments = np.searchsorted(first_rows, rows, side="right") - 1
        return first_blocks[segments] + (rows - first_rows[segments]) // self.block_rows

    def rows_of(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each block's first row, and the row after its last."""
        first_rows, first_blocks = self._edges
        segments = np.searchsorted(first_blocks, blocks, side="right") - 1
        starts = first_rows[segments] + (blocks - first_blocks[segments]) * self.block_rows
        return starts, np.minimum(starts + self.block_rows, first_rows[segments + 1])


@dataclass(frozen=True)
class Placed:
    """A dataset in its file: where its rows and its checksums start, and their first seed."""

    dataset: Dataset
    rows_offset: int
    checksums_offset: int
    seed: int

    def checksum(self, segment: int, row: int, data: memoryview) -> tuple[int, int, bytes]:
        """For whole blocks from `row` of a segment: their offset, their checksums', and those.

        Only a segment's last block may be short.
        """
        row_bytes, block_rows = self.dataset.row_type.nbytes, self.dataset.block_rows
        first_row, first_block = self.dataset.start_of(segment)
        block, step = first_block + row // block_rows, block_rows * row_bytes
        pieces = [data[start : start + step] for start in range(0, len(data), step)]
        seeds = range(self.seed + block, self.seed + block + len(pieces))
        checksums = np.fromiter(map(xxhash.xxh3_64_intdigest, pieces, seeds), CHECKSUM.dtype)
        rows_offset = self.rows_offset + (first_row + row) * row_bytes
        return rows_offset, self.checksums_offset + block * CHECKSUM.nbytes, checksums.tobytes()


def first_seed(batch_seed: str, file_number: int, dataset_name: str) -> int:
    """Block n's seed is this plus n, so the right bytes in the wrong place fail too."""
    return xxhash.xxh3_64_intdigest(f"{batch_seed}/{file_number}/{dataset_name}".encode()) >> 1


class CheckedRows(RowReader):
    """A dataset's rows, each verified. `damage` makes the error for a range of bad rows.

    `frame` is the same file, as it is best read for checksums.
    """

    def __init__(
        self, file: Blob, frame: Blob, placed: Placed, damage: Callable[[int, int], Damaged]
    ) -> None:
        dataset = placed.dataset
        super().__init__(dataset.rows, dataset.row_type)
        self._file = file
        self._placed = placed
        self._dataset = dataset
        self._damage = damage
        self._checksums = FileRows(frame, placed.checksums_offset, dataset.blocks, CHECKSUM)
        self.costs = file.costs
        # From a disk, so much is hashed while it is still in the CPU's cache.
        block_bytes = dataset.block_rows * dataset.row_type.nbytes
        self._chunk_blocks = max(1, self.costs.request_bytes // block_bytes)

    def read(self, start: int, out: np.ndarray) -> None:
        stop = start + len(out)
        first, last = self._dataset.block_of(np.array([start, stop - 1])).tolist()
        for blocks in self._chunks(first, last + 1):
            starts, stops = self._dataset.rows_of(blocks)
            low, high = int(starts[0]), int(stops[-1])
            inside = start <= low and high <= stop
            buffer = out[low - start : high - start] if inside else self.row_type.empty(high - low)
            self._load(blocks, starts, stops, buffer)
            if not inside:
                part = buffer[max(0, start - low) : stop - low]
                out[max(0, low - start) :][: len(part)] = part

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        block_of_id = self._dataset.block_of(ids)
        first = starts_of_runs(block_of_id)
        wanted, which = block_of_id[first], first.cumsum() - 1
        starts, stops = self._dataset.rows_of(wanted)
        ends = (stops - starts).cumsum()
        positions = ids - (stops - ends)[which]  # As if the wanted blocks lay back to back.
        buffer = self.row_type.empty(min(self._chunk_blocks * self._dataset.block_rows, ends[-1]))
        for begin in range(0, len(wanted), self._chunk_blocks):
            some = slice(begin, begin + self._chunk_blocks)
            skipped = ends[begin - 1] if begin else 0
            self._load(wanted[some], starts[some], stops[some], buffer[: ends[some][-1] - skipped])
            low, high = np.searchsorted(which, [some.start, some.stop])
            np.take(buffer, positions[low:high] - skipped, axis=0, out=out[low:high], mode="clip")

    def damage_found(self) -> Iterator[Damaged]:
        """Check every block, and go on after a bad one. Bad neighbours are reported as one."""
        buffer = self.row_type.empty(self._chunk_blocks * self._dataset.block_rows)
        run: list[int] = []
        for blocks in self._chunks(0, self._dataset.blocks):
            starts, stops = self._dataset.rows_of(blocks)
            for bad in self._fetch(blocks, starts, stops, buffer[: stops[-1] - starts[0]]):
                if run and run[1] != starts[bad]:
                    yield self._damage(*run)
                    run = []
                run = [run[0] if run else int(starts[bad]), int(stops[bad])]
        if run:
            yield self._damage(*run)

    def _chunks(self, first: int, stop: int) -> Iterator[np.ndarray]:
        for start in range(first, stop, self._chunk_blocks):
            yield np.arange(start, min(start + self._chunk_blocks, stop))

    def _load(
        self, blocks: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray
    ) -> None:
        if len(bad := self._fetch(blocks, starts, stops, out)):
            raise self._damage(int(starts[bad[0]]), int(stops[bad[0]]))

    def _fetch(
        self, blocks: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        """Read the blocks into `out`, back to back. Returns the indices of those that are bad."""
        placed, row_bytes, data = self._placed, self.row_type.nbytes, raw_bytes(out)
        ends = ((stops - starts) * row_bytes).cumsum()
        if blocks[-1] - blocks[0] == len(blocks) - 1:
            self._file.read_into(placed.rows_offset + int(starts[0]) * row_bytes, data)
            expected = self._checksums.slice(int(blocks[0]), int(blocks[-1]) + 1)
        else:
            apart = np.flatnonzero(starts[1:] != stops[:-1])
            offsets = placed.rows_offset + starts[np.append(0, apart + 1)] * row_bytes
            sizes = np.diff(ends[np.append(apart, -1)], prepend=0)
            self._file.read_extents(offsets.tolist(), sizes.tolist(), data)
            expected = self._checksums.take(blocks)
        edges = ends.tolist()
        pieces = [data[start:stop] for start, stop in zip([0, *edges], edges, strict=False)]
        seeds = (blocks.astype(np.uint64) + np.uint64(placed.seed)).tolist()
        actual = np.fromiter(map(xxhash.xxh3_64_intdigest, pieces, seeds), np.uint64, len(pieces))
        return np.flatnonzero(actual != expected)
