"""Records: named columns that are read a batch at a time, whatever file holds them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from embtool.containers.cells import Cells, DecimalMark
from embtool.containers.columns import ColumnType
from embtool.containers.options import RecordOptions
from embtool.containers.spelling import position_of
from embtool.units import MIB

BYTES_AHEAD = 8 * MIB  # Threads that work ahead of a reader get no more once they hold this much.


@dataclass(frozen=True)
class Batch:
    """Some records of one file. Its columns go by their positions in `Records.names`.

    data: each column's name is its position, since the file's own may be empty or repeated.
    numbers: of the `unit`, a line or a row, at which each record starts. They count from 1.
    mark: for a text file, whose strings may hold numbers.
    """

    data: pa.RecordBatch
    file: str
    unit: str
    numbers: np.ndarray
    mark: DecimalMark | None = None

    @classmethod
    def of_rows(cls, data: pa.RecordBatch, file: str, rows_before: int) -> "Batch":
        """A batch of a file that has no lines."""
        return cls(data, file, "row", np.arange(len(data)) + rows_before + 1)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, position: int) -> pa.Array:
        return self.data.column(str(position))

    @property
    def share_ahead(self) -> float:
        """Its `share` for `map_ahead`, where threads convert the numbers of several batches.

        Until a file's decimal mark is settled, a batch depends on those before it, so it takes all.
        """
        if self.mark is None or self.mark.mark is None:
            return 1
        return self.data.get_total_buffer_size() / BYTES_AHEAD

    def where(self, record: int) -> str:
        """The place of one of its records, for a message."""
        return f"{self.file}, {self.unit} {self.numbers[record]}"

    def take(self, records: slice | np.ndarray) -> "Batch":
        """Some of its records, by a slice or a mask."""
        data = self.data[records] if isinstance(records, slice) else self.data.filter(records)
        return replace(self, data=data, numbers=self.numbers[records])

    def cells(self, position: int, what: str) -> Cells:
        """A column, ready to be converted. `what` names one of its cells in a message."""
        return Cells.of(self[position], what, self.where, self.mark)

    def matrix(self, positions: Sequence[int], what: str) -> np.ndarray:
        """Columns of numbers as `[records, columns]`."""
        columns = self.data.select([str(position) for position in positions]).columns
        if any(column.type != columns[0].type for column in columns):
            return np.stack([self.cells(at, what).floats() for at in positions], axis=1)
        # One conversion for them all, since there may be thousands.
        joined = pa.concat_arrays(columns)
        cells = Cells.of(joined, what, lambda cell: self.where(cell % len(self)), self.mark)
        return np.ascontiguousarray(cells.floats().reshape(len(columns), len(self)).T)


def by_position(columns: Sequence[pa.Array], positions: Sequence[int]) -> pa.RecordBatch:
    """The `data` of a batch."""
    return pa.record_batch(list(columns), names=[str(position) for position in positions])


class Records(ABC):
    """The columns of a file or of its parts, as far as their start shows, and a way to read them.

    name: of the input, for messages.
    names: of the columns, as written. Without a header they are their positions, from 0.
    types: what each column holds. For text, that is judged by the first records.
    sample: those records, for CSV.
    schema: the file's own, if its columns are typed.
    separator: between cells, for CSV.
    """

    name: str
    options: RecordOptions
    names: list[str]
    types: list[ColumnType]
    has_header = True
    has_rows = True
    sample: Sequence[Sequence[str]] = ()
    schema: pa.Schema | None = None
    separator: str | None = None

    @abstractmethod
    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        """These columns, by default all, in batches of a few mebibytes. No batch is empty.

        Read them once, while the container is open, unless `count` gives a number.
        """

    def count(self) -> int | None:
        """How many records there are, if that is recorded."""
        return None

    def found(self) -> dict[str, str | None]:
        """What a share of the parts held, where a column may first come in any record.

        Each column has the kind of its values, '' if that is open, or None if it never came.
        """
        return {}

    def each(self) -> Iterator["Records"]:
        """The records of each part or Arrow stream apart, each with its own columns."""
        yield self

    def following(self) -> "Records | None":
        """Other records that the file holds behind these, once these have been read."""
        return None

    def position(self, name: str) -> int:
        """Which column has this name."""
        return position_of(name, self.names, self.name)

    def _wanted(self, positions: Sequence[int] | None) -> list[int]:
        return list(range(len(self.names))) if positions is None else sorted(set(positions))
