"""Opening id logs, whatever their format, and matching their columns to tables."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from embtool.containers import zips
from embtool.engine.keys import ids_for_keys
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.fdo.logs.array_logs import PARQUET_MAGIC, ArrayLog, ParquetLog
from embtool.fdo.logs.batches import Samples
from embtool.fdo.logs.cells import ID_FORMATS, Column
from embtool.fdo.logs.text_logs import DelimitedLog, JsonLog
from embtool.formats.arrays import npz
from embtool.rows.readers import RowReader
from embtool.storage.inputs import check_exists, open_input
from embtool.storage.interface import Location
from embtool.storage.text import column_name, text_head

_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_BYTES_A_KEY = 200  # In a dictionary.


class Log(Protocol):
    names: list[str]

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]: ...


@dataclass(frozen=True)
class Spelling:
    """How the logs write their ids. See `Column`."""

    id_format: str
    separator: str | None
    padding: str | None

    def __post_init__(self) -> None:
        if self.id_format not in ID_FORMATS:
            raise unknown("--id-format", self.id_format, ID_FORMATS)


@contextlib.contextmanager
def open_logs(
    paths: Sequence[Location],
    source: Source,
    features: Sequence[tuple[str, str]],
    spelling: Spelling,
    memory: int,
) -> Iterator[tuple[list[Column], Iterator[Samples]]]:
    """The columns, which without `features` the first log decides, and all the logs' samples."""
    if not paths:
        raise BadInput("fdo scan needs a log of ids.")
    if [str(path) for path in paths].count("-") > 1:
        raise BadInput("stdin can be read only once, but - is named twice.")
    for path in paths:
        check_exists(path)
    make = functools.partial(
        _column, source, spelling, functools.cache(_key_finders(source, memory))
    )
    columns = [make(*feature) for feature in features]
    usual = _usual_features(source)
    with _open_log(paths[0], [name for name, _ in features or usual], not features) as first:
        columns = columns or [make(*item) for item in _present(usual, first.names, paths[0])]

        def samples() -> Iterator[Samples]:
            yield from first.read(columns)
            for path in paths[1:]:
                with _open_log(path, [item.name for item in columns], not features) as opened:
                    yield from opened.read(columns)
            for column in columns:
                column.warn_of_missing()

        with contextlib.closing(samples()) as stream:  # type: ignore[type-var]
            yield columns, stream


def _usual_features(source: Source) -> list[tuple[str, str]]:
    """A table's own name stands for a feature, unless a feature has that name."""
    named = [(item.name, name) for name, spec in source.specs.items() for item in spec.features]
    taken = {feature for feature, _ in named}
    return named + [(name, name) for name in source.tables if name not in taken]


def _present(
    usual: Sequence[tuple[str, str]], names: Sequence[str], path: Location
) -> list[tuple[str, str]]:
    exact = set(names)
    loose = set(map(column_name, exact.difference(name for name, _ in usual)))
    present = [item for item in usual if item[0] in exact or column_name(item[0]) in loose]
    if not present:
        raise BadInput(
            f"{path}: no column is named like a feature or table ({listed(dict(usual))}); it has "
            f"{listed(name[:40] for name in names)}. Pass --feature COLUMN=TABLE, with a number "
            "from 0 for COLUMN if there is no header."
        )
    absent = [item for item in usual if item not in present and item[0] != item[1]]
    for name, table in present:
        if name == table:  # A column named after a table stands for one of its features.
            stood_for = [item for item in absent if item[1] == table][:1]
            absent = [item for item in absent if item not in stood_for]
    if absent:
        log.warning(f"{path} has no column for the feature {listed(dict(absent))}")
    return present


def _column(
    source: Source,
    spelling: Spelling,
    finder: Callable[[str], Callable[[list[str], str], Sequence[int]]],
    name: str,
    table: str,
) -> Column:
    id_format = spelling.id_format
    if table not in source.tables and table.rpartition(":")[2] in ID_FORMATS and ":" in table:
        table, _, id_format = table.rpartition(":")
    if table not in source.tables:
        raise unknown("table", table, source.tables, f"--feature {name}")
    find_keys = finder(table) if id_format == "key" else None
    spec = source.tables[table].spec
    return Column(name, spec, id_format, spelling.separator, spelling.padding, find_keys)


def _key_finders(
    source: Source, memory: int
) -> Callable[[str], Callable[[list[str], str], Sequence[int]]]:
    """Keys are held while they fit in `memory`. The others are read again for each chunk."""

    def finder(name: str) -> Callable[[list[str], str], Sequence[int]]:
        nonlocal memory
        table = source.tables[name]
        if table.keys is None:
            raise BadInput(
                f"{source.name}: table {name!r} has no keys. Choose another --id-format."
            )
        if table.spec.rows * _BYTES_A_KEY > memory:
            return functools.partial(ids_for_keys, table)
        memory -= table.spec.rows * _BYTES_A_KEY
        keys = itertools.chain.from_iterable(table.keys())
        return functools.partial(_held_ids, table, {key: row for row, key in enumerate(keys)})

    return finder


def _held_ids(table: SourceTable, ids: dict[str, int], keys: list[str], where: str) -> list[int]:
    try:
        return [ids[key] for key in keys]
    except KeyError as error:
        raise BadInput(f"{where}: table {table.spec.name!r} has no key {error}.") from None


@contextlib.contextmanager
def _open_log(path: Location, wanted: Sequence[str], has_header: bool) -> Iterator[Log]:
    with open_input(path) as stream:
        if stream.head.startswith(zips.MAGICS):
            yield ArrayLog(npz_arrays(stream.as_file()), stream.name)
        elif stream.head.startswith(PARQUET_MAGIC):
            yield ParquetLog(stream.as_file(), stream.name)
        elif _JSON_OBJECT.match(text_head(stream)) or _JSON_SUFFIXES & {*path.key.suffixes}:
            yield JsonLog(stream)
        else:
            yield DelimitedLog(stream, wanted, has_header)


def npz_arrays(path: Location) -> dict[str, RowReader]:
    """A scalar is read as one row."""
    assert npz.FORMAT.arrays
    return {
        key: item.rows(min(1, len(item.shape))) for key, item in npz.FORMAT.arrays(path).items()
    }
