"""Datasets with a checksum for every few rows, and the arithmetic that finds those blocks."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from embtool.errors import Damaged
from embtool.rows.readers import FileRows, RowReader
from embtool.storage.blobs import Blob
from embtool.tables.dtypes import raw_bytes
from embtool.tables.ids import starts_of_runs
from embtool.tables.table import RowType
from embtool.units import KIB, ceil_div

CHECKSUM = RowType(np.dtype("<u8"), ())
_BLOCK_BYTES = 4 * KIB
_RUNS_AT_ONCE = 32  # Their checksums take one request.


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
    def _first_rows(self) -> list[int]:
        """The first row of each segment, and the total last."""
        return [0, *itertools.accumulate(self.segments)]

    @cached_property
    def _first_blocks(self) -> list[int]:
        """The first block of each segment, and the total last."""
        counts = (ceil_div(rows, self.block_rows) for rows in self.segments)
        return [0, *itertools.accumulate(counts)]

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self._first_rows), np.array(self._first_blocks)

    @property
    def rows(self) -> int:
        return self._first_rows[-1]

    @property
    def blocks(self) -> int:
        return self._first_blocks[-1]

    def start_of(self, segment: int) -> tuple[int, int]:
        """A segment's first row and first block."""
        return self._first_rows[segment], self._first_blocks[segment]

    def block_at(self, row: int) -> int:
        first_row, first_block = self.start_of(bisect.bisect_right(self._first_rows, row) - 1)
        return first_block + (row - first_row) // self.block_rows

    def first_row(self, block: int) -> int:
        """The first row of a block. After the last block, that is `rows`."""
        first_row, first_block = self.start_of(bisect.bisect_right(self._first_blocks, block) - 1)
        return first_row + (block - first_block) * self.block_rows

    def byte_edges(self, low: int, high: int) -> list[int]:
        """Where each block of the rows `low:high` starts in their bytes, and their size last."""
        firsts, size = self._first_rows, self.row_type.nbytes
        inside = firsts[bisect.bisect_right(firsts, low) : bisect.bisect_left(firsts, high)]
        edges: list[int] = []
        for start, stop in itertools.pairwise([low, *inside, high]):
            edges += range((start - low) * size, (stop - low) * size, self.block_rows * size)
        return [*edges, (high - low) * size]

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
        block = first_block + row // block_rows
        edges = [*range(0, len(data), block_rows * row_bytes), len(data)]
        checksums = _hashes(data, edges, itertools.count(self.seed + block))
        rows_offset = self.rows_offset + (first_row + row) * row_bytes
        return rows_offset, self.checksums_offset + block * CHECKSUM.nbytes, checksums.tobytes()


def _hashes(data: memoryview, edges: list[int], seeds: Iterable[int]) -> np.ndarray:
    """The checksum of the bytes between each edge and the next."""
    blocks = [data[start:stop] for start, stop in itertools.pairwise(edges)]
    return np.fromiter(map(xxhash.xxh3_64_intdigest, blocks, seeds), CHECKSUM.dtype, len(blocks))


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
        start, stop = int(start), int(start) + len(out)
        first, last = self._dataset.block_at(start), self._dataset.block_at(stop - 1)
        for block, expected in self._runs(first, last + 1):
            low, high = map(self._dataset.first_row, (block, block + len(expected)))
            inside = start <= low and high <= stop
            buffer = out[low - start : high - start] if inside else self.row_type.empty(high - low)
            if bad := self._read_run(block, expected, buffer):
                raise self._damage(*bad[0])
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
            filled = buffer[: ends[some][-1] - skipped]
            self._read_apart(wanted[some], starts[some], stops[some], filled)
            low, high = np.searchsorted(which, [some.start, some.stop])
            np.take(buffer, positions[low:high] - skipped, axis=0, out=out[low:high], mode="clip")

    def damage_found(self) -> Iterator[Damaged]:
        """Check every block, and go on after a bad one. Bad neighbours are reported as one."""
        buffer = self.row_type.empty(self._chunk_blocks * self._dataset.block_rows)
        run: list[int] = []
        for block, expected in self._runs(0, self._dataset.blocks):
            low, high = map(self._dataset.first_row, (block, block + len(expected)))
            for start, stop in self._read_run(block, expected, buffer[: high - low]):
                if run and run[1] != start:
                    yield self._damage(*run)
                    run = []
                run = [run[0] if run else start, stop]
        if run:
            yield self._damage(*run)

    def _runs(self, first: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Cut the blocks `first:stop` into runs: each one's first block, and its checksums."""
        step = self._chunk_blocks
        for start in range(first, stop, step * _RUNS_AT_ONCE):
            expected = self._checksums.slice(start, min(start + step * _RUNS_AT_ONCE, stop))
            for done in range(0, len(expected), step):
                yield start + done, expected[done : done + step]

    def _read_run(self, block: int, expected: np.ndarray, out: np.ndarray) -> list[tuple[int, int]]:
        """Read consecutive blocks into `out`. Returns the range of rows of each that is bad."""
        placed, first_row, data = self._placed, self._dataset.first_row, raw_bytes(out)
        low = first_row(block)
        self._file.read_into(placed.rows_offset + low * self.row_type.nbytes, data)
        edges = self._dataset.byte_edges(low, low + len(out))
        actual = _hashes(data, edges, itertools.count(placed.seed + block))
        if actual.tobytes() == expected.tobytes():
            return []
        bad = (block + np.flatnonzero(actual != expected)).tolist()
        return [(first_row(number), first_row(number + 1)) for number in bad]

    def _read_apart(
        self, blocks: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray
    ) -> None:
        """Read blocks that lie anywhere into `out`, back to back."""
        placed, row_bytes, data = self._placed, self.row_type.nbytes, raw_bytes(out)
        ends = ((stops - starts) * row_bytes).cumsum()
        apart = np.flatnonzero(starts[1:] != stops[:-1])
        offsets = placed.rows_offset + starts[np.append(0, apart + 1)] * row_bytes
        sizes = np.diff(ends[np.append(apart, -1)], prepend=0)
        self._file.read_extents(offsets.tolist(), sizes.tolist(), data)
        seeds = (blocks.astype(np.uint64) + np.uint64(placed.seed)).tolist()
        actual = _hashes(data, [0, *ends.tolist()], seeds)
        if len(bad := np.flatnonzero(actual != self._checksums.take(blocks))):
            raise self._damage(int(starts[bad[0]]), int(stops[bad[0]]))
