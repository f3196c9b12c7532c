"""What a stream of gradients consists of, and the checks that all of its forms share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embtool.engine.group import ALONE, Group
from embtool.errors import BadInput, listed, unknown
from embtool.gradients.keys import Vocabularies
from embtool.rows.readers import RowReader
from embtool.tables.dtypes import per_row
from embtool.tables.table import Table


@dataclass(frozen=True)
class Sparse:
    """Some of one step's gradient rows for a table, checked and in its arithmetic dtype."""

    table: str
    ids: np.ndarray
    gradients: np.ndarray


@dataclass(frozen=True)
class Dense:
    """A gradient for every row of a table. Not yet checked.

    must_apply_now: its input closes after this step, so apply all waiting dense steps first.
    """

    table: str
    reader: RowReader
    where: str
    must_apply_now: bool = False


# Each step is read to its end before the next is asked for. A table has either one dense
# gradient in it, or any number of sparse pieces; a table with neither does not take the step.
Step = Iterable[Sparse | Dense]


@dataclass(frozen=True)
class InputStep:
    """A step, and how a group reads it.

    fingerprint: of its input, if each worker reads a share, so that they can tell that all read the
        same. It is None for an input that can only be read whole, which the chief does.
    """

    step: Step
    fingerprint: str | None = None

    def __iter__(self) -> Iterator[Sparse | Dense]:
        return iter(self.step)


@dataclass(frozen=True)
class GradientTargets:
    """The tables that gradients may be for: those of the set, and which of them were picked.

    piece_bytes: bounds a sparse piece.
    combiner: how bags were pooled, if not as each table records.
    group: its workers each read a share of a step's gradients.
    default: the table for gradients that name none, if several were picked.
    keys: of the tables, if records may name rows by key.
    """

    tables: Mapping[str, Table]
    picked: Sequence[str]
    piece_bytes: int
    combiner: str | None = None
    group: Group = ALONE
    default: str | None = None
    keys: Vocabularies | None = None

    def share(self, count: int) -> range:
        """Which of `count` gradient rows this process reads. A `ps` reads none."""
        workers, rank = self.group.size - self.group.servers, self.group.rank
        return range(*(count * min(edge, workers) // workers for edge in (rank, rank + 1)))

    def resolve(self, name: str | None, where: object) -> Table | None:
        """The table that gradients are for, or none if it was not picked."""
        if name is None:
            if self.default is None and len(self.picked) != 1:
                raise BadInput(
                    f"{where} does not say which table its gradients are for. "
                    f"Pick one with --table: {listed(self.picked)}."
                )
            name = self.default or self.picked[0]
        if name not in self.tables:
            raise unknown("table", name, self.tables, where)
        return self.tables[name] if name in self.picked else None

    def no_gradients_error(self, where: object) -> BadInput:
        if len(self.picked) == len(self.tables):
            return BadInput(f"{where} holds no gradients.")
        return BadInput(f"{where} has no gradients for {listed(map(repr, self.picked))}.")

    def piece_rows(self, table: Table) -> int:
        return max(1, self.piece_bytes // (table.dim * table_dtype(table).itemsize + 8))


def table_dtype(table: Table) -> np.dtype:
    """What a table's steps are computed in."""
    wide = any(row.dtype == np.float64 for row in table.arrays.values())
    return np.dtype(np.float64 if wide else np.float32)


def check_width(width: int, table: Table, where: object) -> None:
    if width != table.dim:
        raise BadInput(
            f"{where}: table {table.name!r}: the gradients have width {width}, "
            f"but the table has {table.dim}."
        )


def checked_gradients(
    values: np.ndarray, ids: np.ndarray, table: Table, where: object
) -> np.ndarray:
    """The gradient rows of `ids` in the table's arithmetic dtype, all finite."""
    with np.errstate(over="ignore"):
        cast = values.astype(table_dtype(table), copy=False)
    if not np.isfinite(cast).all():
        row = int(per_row(~np.isfinite(cast)).argmax())
        cause = "NaN" if np.isnan(cast[row]).any() else f"infinite in {cast.dtype.name}"
        raise BadInput(f"{where}: table {table.name!r}: the gradient of id {ids[row]} is {cause}.")
    return cast
