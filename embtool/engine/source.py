"""An opened source of any format: its tables, their keys, and the rest of a checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from embtool.errors import BadInput
from embtool.layout.layout import Layout
from embtool.layout.placement import Block
from embtool.rows.readers import RowReader
from embtool.storage.inputs import innermost
from embtool.storage.interface import Info
from embtool.storage.location import Location
from embtool.tables.statistics import Sheet
from embtool.tables.table import Feature, Optimizer, RowType, Table

Keys = Callable[[], Iterator[list[str]]]
ANY_SHARD = -1  # As the only shard to read: that of a lone shard file, and otherwise all.


class _Settings(TypedDict, total=False):
    """The fields of `Table` that have defaults."""

    optimizer: Optimizer | None
    step: int
    table_id: int
    config: bytes
    combiner: str | None
    features: tuple[Feature, ...]
    origin: Mapping[str, object]


class _Changes(_Settings, total=False):
    name: str
    rows: int
    arrays: Mapping[str, RowType]


@dataclass(frozen=True)
class Recipe:
    """How to make some `arrays` of a table, block by block, from the same rows of `readers`.

    check: refuses the input that `compute` would refuse. A dry run calls it in its place.
    """

    arrays: Sequence[str]
    readers: Sequence[RowReader]
    compute: Callable[[Block, list[np.ndarray]], Sequence[np.ndarray]] = lambda _, values: values
    check: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class SourceTable:
    """A table with a reader for each of its arrays.

    keys: each call streams the rows' keys in id order, in batches of bounded size.
    implied: whether it is taken without being picked. False for a matrix of a larger model.
    """

    spec: Table
    readers: Mapping[str, RowReader]
    keys: Keys | None = None
    implied: bool = True

    @classmethod
    def of(
        cls, name: str, readers: Mapping[str, RowReader], **settings: Unpack[_Settings]
    ) -> "SourceTable":
        """Make a table whose shapes are those of its readers."""
        arrays = {array: reader.row_type for array, reader in readers.items()}
        return cls(Table(name, next(iter(readers.values())).rows, arrays, **settings), readers)

    def copies(self) -> list[Recipe]:
        """A recipe for each array, which copies it unchanged."""
        return [Recipe([array], [reader]) for array, reader in self.readers.items()]

    def with_spec(self, **changes: Unpack[_Changes]) -> "SourceTable":
        return replace(self, spec=replace(self.spec, **changes))

    def with_readers(self, readers: Mapping[str, RowReader]) -> "SourceTable":
        shapes = SourceTable.of(self.spec.name, readers).spec
        return replace(self.with_spec(rows=shapes.rows, arrays=shapes.arrays), readers=readers)


class LeftBehind(TypedDict):
    """The table whose rows moved without a carried array, which had its shape or its row count."""

    table: str
    same_shape: bool


@dataclass(frozen=True)
class Extras:
    """The rest of a checkpoint, which only its own `format` understands.

    `about` is JSON. Each of the `blobs` is bytes: a reader of uint8 rows.
    left_behind: by the array's key. None in a set from before embtool kept track of them.
    """

    format: str
    about: Mapping[str, Any]
    blobs: Mapping[str, RowReader]
    left_behind: Mapping[str, LeftBehind] | None = field(default_factory=dict)


@dataclass(frozen=True)
class CarriedArray:
    """An array among a checkpoint's extras, such as a dense kernel or a counter.

    dtype: NumPy's name for it, or the format's own if it holds no numbers.
    values: opens its rows, along its first axis. A scalar is one row. None if it holds no numbers.
    """

    shape: tuple[int, ...]
    dtype: str
    values: Callable[[], RowReader] | None


@dataclass(frozen=True)
class Source:
    """Anything with tables that has been opened. Opening reads no rows.

    name: what the user called it, for messages.
    paths: the files and directories that it is read from; no output may overlap them.
    layout: None if its rows lie in id order.
    version: a set's version or a checkpoint's step.
    identity: equal for two sources only if they are the same rows, even in different processes.
    unnamed: it has one table, which is named after the file for lack of a name of its own.
    only_shard: it is one shard's file, so no other shard's rows can be read.
    """

    name: str
    format: str
    paths: tuple[Location, ...]
    tables: Mapping[str, SourceTable]
    layout: Layout | None = None
    version: int | None = None
    identity: str = ""
    unnamed: bool = False
    extras: tuple[Extras, ...] = ()
    sheets: Callable[[], Iterable[Sheet]] = field(default=tuple)
    only_shard: int | None = None

    @property
    def specs(self) -> dict[str, Table]:
        return {name: table.spec for name, table in self.tables.items()}

    def files(self) -> Iterator[tuple[Location, Info]]:
        """The files that hold it, in a fixed order."""
        for path in innermost(self.paths):
            yield from path.walk()

    def revision(self) -> object:
        """JSON that tells these very files from a copy, whose identity may be the same."""
        return [(str(file.resolved()), info.tag) for file, info in self.files()]

    def with_tables(self, tables: Iterable[SourceTable]) -> Self:
        return replace(self, tables=by_name(tables))

    def extras_of(self, format: str) -> Extras | None:
        return next((extras for extras in self.extras if extras.format == format), None)


def by_name(tables: Iterable[SourceTable]) -> dict[str, SourceTable]:
    return {table.spec.name: table for table in tables}


def ids_for_keys(table: SourceTable, keys: Sequence[str], where: object) -> list[int]:
    """The id of each key, from one pass over the table's keys."""
    name = table.spec.name
    if table.keys is None:
        raise BadInput(f"{where}: table {name!r} has no keys. Look its rows up by id.")
    wanted, start = set(keys), 0
    found: dict[str, int] = {}
    batches = table.keys()
    for batch in batches:
        if not wanted.isdisjoint(batch):
            found |= {key: start + row for row, key in enumerate(batch) if key in wanted}
            wanted.difference_update(found)
        if not wanted:
            break
        start += len(batch)
    for key in keys:
        if key not in found:
            raise BadInput(f"{where}: table {name!r} has no key {key!r}.")
    return [found[key] for key in keys]
