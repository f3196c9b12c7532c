"""Opening id logs, whatever holds them, and matching their columns to tables."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from embtool.containers.detect import Container, check_exists, open_container
from embtool.containers.dialect import Expected
from embtool.containers.kinds import JSON_TEXT, RECORDS, Kind
from embtool.containers.options import RecordOptions
from embtool.containers.spelling import column_name, is_whole
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log, unknown
from embtool.fdo.logs.arrays import BatchLog, NpyLog, NpzLog
from embtool.fdo.logs.batches import Samples
from embtool.fdo.logs.columns import ID_FORMATS, Column, IdOptions, KeyFinder
from embtool.fdo.logs.position import Position
from embtool.storage.inputs import PathLike, check_unchanged, locate
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.storage.threads import map_ahead

if TYPE_CHECKING:
    from embtool.containers.records import Batch

_Given = Mapping[str, object]  # A caller's batch.
LogInput = PathLike | Iterable[PathLike] | _Given | Iterable[_Given]
Features = Sequence[tuple[str, str]]  # Each is a column and its table.
Found = Mapping[str, str | None]  # As `Records.found` gives it.


class Share(NamedTuple):
    """A log, and unless all of it is read, the files to read. Each may have a range of rows."""

    path: Location
    files: Mapping[Key, range | None] | None = None


class _Log(Protocol):
    """One file, one family of parts or one batch. It can be read once."""

    name: str
    names: list[str]

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]: ...


class _RecordLog:
    def __init__(self, container: Container, expected: Expected) -> None:
        self._records = container.records(expected)
        self._is_json = container.content in JSON_TEXT
        self.name, self.names = container.name, self._records.names
        self.is_share, self.found = container.share is not None, self._records.found

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        from embtool.fdo.logs.cells import bags_of_cells

        pairs = [(column, self._position(column.name)) for column in columns]
        if not self._records.has_header and self._records.options.header is None:
            self._warn_of_header([position for _, position in pairs])
        separator = self._records.separator
        is_guess = not self._records.has_header and self._records.options.separator is None
        if is_guess and separator and separator == columns[0].separator and len(self.names) > 1:
            log.warning(
                f"{self.name}: {separator!r} is taken to separate its columns, and not only ids. "
                "To say what does, pass --separator"
            )

        def convert(batch: "Batch") -> Samples:
            return [
                bags_of_cells(column, batch[position], batch.where, is_json=self._is_json)
                for column, position in pairs
            ]

        # One thread, since the columns take note of what they meet in the log's order.
        batches = self._records.batches([position for _, position in pairs])
        yield from map_ahead(convert, batches, threads=1)

    def _warn_of_header(self, positions: Sequence[int]) -> None:
        """Warn of a name above whole numbers. Under `hash` it would pass for an id."""
        first, *below = self._records.sample
        for position in positions:
            cells = [row[position] for row in below if row[position].strip()]
            if cells and all(map(is_whole, cells)) and first[position].strip()[:1].isalpha():
                log.warning(
                    f"{self.name}: its first row, with {first[position][:40]!r}, is taken as a "
                    "sample. If it names the columns, pass --header"
                )
                return

    def _position(self, name: str) -> int:
        """Under `--header`, a column of a CSV may still be given by its number."""
        numbers = [str(position) for position in range(len(self.names))]
        if self._records.separator and name in numbers and name not in self.names:
            return int(name)
        return self._records.position(name)


@dataclass(frozen=True)
class Logs:
    """Logs and how to read them. Without `features`, the first log's columns decide those.

    position: kept up to date while they are read.
    paths: the inputs, once they are `checked`, unless they are a caller's batches.
    """

    inputs: LogInput
    features: Features
    ids: IdOptions
    records: RecordOptions
    position: Position | None = None
    paths: Sequence[Location] = ()

    def checked(self) -> "Logs":
        """The same logs, with paths told from batches. Of batches, only the first is taken."""
        if self.paths:
            return self
        given: object = self.inputs
        # A DataFrame is one batch too, or the names of its columns would pass for paths.
        is_one = isinstance(given, str | os.PathLike | Mapping) or hasattr(given, "columns")
        rest = iter(given if isinstance(given, Iterable) and not is_one else [given])
        if not (start := list(itertools.islice(rest, 1))):
            raise BadInput("fdo scan needs a log of ids.")
        if not isinstance(start[0], str | os.PathLike):
            return replace(self, inputs=cast(LogInput, itertools.chain(start, rest)))
        options = self.records
        if options.header is None and not self.features:  # A table's name may be a number.
            options = replace(options, header=True)
        return replace(self, records=options, paths=_checked_paths([*start, *rest]))

    def can_be_reopened(self) -> bool:
        return bool(self.paths) and not any(path.is_stream() for path in self.paths)

    @contextlib.contextmanager
    def open(self, source: Source, memory: int) -> Iterator[tuple[list[Column], Iterator[Samples]]]:
        """The columns, and all the logs' samples. `memory` is for holding the source's keys."""
        keys, usual = KeyFinder(source, memory), _usual_features(source)
        columns = [self._column(source, keys, *feature) for feature in self.features]
        with contextlib.closing(self.checked()._each(usual)) as logs:
            first = next(logs)
            if not columns:
                columns = [self._column(source, keys, *item) for item in _present(usual, first)]

            def samples() -> Generator[Samples, None, None]:
                names, count = [], 0
                for item in itertools.chain([first], logs):
                    if not count:
                        names.append(item.name)
                    for chunk in item.read(columns):
                        count += len(chunk[0])
                        yield chunk
                    if not self.features:
                        _warn_of_latecomers(usual, item, columns)
                if not count:
                    raise BadInput(f"there are no samples in {listed(names)}.")

            with contextlib.closing(samples()) as chunks:  # The caller may stop early.
                yield columns, chunks
            for column in columns:
                column.warn_of_missing()

    def read(
        self,
        source: Source,
        columns: Sequence[Column],
        shares: Sequence[Share],
        found: list[tuple[str, Found]],
    ) -> Iterator[Samples]:
        """The samples of some shares. `found` gets what each held of a family of parts."""
        usual = _usual_features(source)
        with contextlib.closing(self._opened(shares, usual)) as logs:
            for item in logs:
                yield from item.read(columns)
                if not self.features:
                    _warn_of_latecomers(usual, item, columns)
                if isinstance(item, _RecordLog) and item.is_share:
                    found.append((item.name, item.found()))

    def _each(self, usual: Features) -> Generator[_Log, None, None]:
        """Open each log in turn. A caller's batches are taken one at a time."""
        if not self.paths:
            yield from map(BatchLog, cast(Iterable[object], self.inputs), itertools.count(1))
            return
        if self.position:
            self.position.measure(self.paths, self.records)
        yield from self._opened([Share(path) for path in self.paths], usual)

    def _opened(self, shares: Sequence[Share], usual: Features) -> Generator[_Log, None, None]:
        wanted = [name for name, _ in self.features or usual]
        expected = Expected(wanted, sparse=True, list_separator=self.ids.separator)
        read: list[Location] = []
        for path, files in shares:
            with open_container(path, self.records) as container:
                if self.position:
                    self.position.move_to(container)
                read += container.inputs
                if container.kind is Kind.EMPTY and len(self.paths) > 1:
                    raise BadInput(
                        f"{container.name} is empty. To pass over empty parts, "
                        "give their directory or a quoted glob."
                    )
                if files is not None:
                    container.keep_to(files)
                yield from _logs_in(container, expected)
        check_unchanged(read)

    def _column(self, source: Source, keys: KeyFinder, name: str, table: str) -> Column:
        options = self.ids
        before, colon, id_format = table.rpartition(":")
        if table not in source.tables and colon and id_format in ID_FORMATS:
            table, options = before, replace(options, id_format=id_format)
        if table not in source.tables:
            raise unknown("table", table, source.tables, f"--feature {name}")
        return Column(name, source.tables[table].spec, options, keys)


def _checked_paths(names: Sequence[object]) -> list[Location]:
    paths = [name for name in names if isinstance(name, str | os.PathLike)]
    if len(paths) < len(names):
        raise BadInput("the logs mix paths and batches. Pass one or the other.")
    for path in paths:
        check_exists(path)
    return [locate(path).pinned() for path in paths]


def samples_in(file: Location, columns: Sequence[Column], options: RecordOptions) -> int | None:
    """How many samples a file has, if it records that."""
    with open_container(file, options) as container:
        if container.kind is Kind.EMPTY:
            return 0
        if container.kind is Kind.PARQUET:
            return container.records(Expected()).count()
        if container.kind is Kind.NPY:
            return NpyLog(container).samples
        if container.kind is Kind.ZIP and container.has_arrays:
            return NpzLog(container).samples(columns[0])
        return None


def _logs_in(container: Container, expected: Expected) -> Iterator[_Log]:
    if container.content in RECORDS:
        yield _RecordLog(container, expected)
    elif container.parts and container.content in (Kind.NPY, Kind.ZIP):
        for part in container.own_parts():
            yield from _logs_in(part, expected)
    elif container.kind is Kind.NPY:
        yield NpyLog(container)
    elif container.kind is Kind.ZIP and container.has_arrays:
        yield NpzLog(container)
    else:
        raise container.refusal("a log: CSV, JSON Lines, Parquet, Arrow, TFRecord, .npz or .npy")


def _usual_features(source: Source) -> Features:
    """A table's own name stands for a feature, unless a feature has that name."""
    named = [(item.name, name) for name, spec in source.specs.items() for item in spec.features]
    taken = {feature for feature, _ in named}
    return named + [(name, name) for name in source.tables if name not in taken]


def _named_in(usual: Features, names: Sequence[str]) -> Features:
    exact = set(names)
    loose = set(map(column_name, exact.difference(name for name, _ in usual)))
    return [item for item in usual if item[0] in exact or column_name(item[0]) in loose]


def _present(usual: Features, first: _Log) -> Features:
    if not (present := _named_in(usual, first.names)):
        raise BadInput(
            f"{first.name}: no column is named like a feature or table ({listed(dict(usual))}); "
            f"it has {listed(name[:40] for name in first.names)}. Pass --feature COLUMN=TABLE, "
            "with a number from 0 for COLUMN if there is no header."
        )
    absent = [item for item in usual if item not in present and item[0] != item[1]]
    for name, table in present:
        of_table = [item for item in absent if item[1] == table]
        if name == table and of_table:  # A column named after a table stands for one feature of it.
            absent.remove(of_table[0])
    if absent:
        log.warning(f"{first.name} has no column for the feature {listed(dict(absent))}")
    return present


def _warn_of_latecomers(usual: Features, later: _Log, columns: Sequence[Column]) -> None:
    counted = {column.name for column in columns}
    if late := [name for name, _ in _named_in(usual, later.names) if name not in counted]:
        log.warning(
            f"left out the column {listed(late)}, which the start of the log lacks. "
            "To count it, name the columns with --feature"
        )
