"""Gradients as records: CSV, JSON Lines, Parquet and Arrow, with a record for each id or bag."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from embtool.containers.cells import MIXED, Cells, as_mask
from embtool.containers.columns import (
    GRADIENT_NAMES,
    ID_NAMES,
    KEY_NAMES,
    Columns,
    ColumnType,
    Values,
)
from embtool.containers.dialect import Expected
from embtool.containers.held_batches import HeldBatches
from embtool.containers.records import Batch, Records
from embtool.containers.spelling import column_name, is_integer
from embtool.engine.plan import worker_count
from embtool.errors import BadInput, listed, log, unknown
from embtool.gradients.bags import Bags
from embtool.gradients.keys import MatchedKeys, Vocabularies, each_once
from embtool.gradients.steps import GradientTargets, Sparse, Step, checked_gradients
from embtool.rows.sorting.key_lists import KeyList
from embtool.storage.threads import map_ahead
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import PARAMETERS, Table

WEIGHT_NAMES = ("weights", "weight")
EXPECTED = Expected((*ID_NAMES, "key", "step", "table"), has_ids=True)
_PARTITION = re.compile(r"(?<![^/])(step|table)=([^/]*)/")  # As Hive and Spark name directories.
_NO_STEP = np.iinfo(np.int64).min


@dataclass(frozen=True)
class _Piece:
    """Gradients with their records' `step`, and the place of the first of those records."""

    step: int
    gradients: Sparse
    where: str


def are_sparse_rows(records: Records, widths: Collection[int]) -> bool:
    """Whether records are rows with their ids, for a table of one of these widths, and no table.

    A table that has ids and nothing else but its values means the same either way.
    """
    names, types = list(map(column_name, records.names)), records.types
    if records.options.id_column is not None or records.options.key_column is not None:
        return records.options.key_column is None
    if not records.has_header:
        is_one_wider = ColumnType.LIST in types or len(names) not in widths
        return is_one_wider and len(names) > 1 and all(is_integer(row[0]) for row in records.sample)
    if {*GRADIENT_NAMES, "step", "table"}.intersection(names):
        return True
    return PARAMETERS not in names and Columns(records).has_only_ids()


def record_steps(records: Records, targets: GradientTargets) -> Iterator[Step]:
    """Neighbours with the same `step` are one step. Without the field, so are all the records."""
    return steps_of_parts([records], targets)


def steps_of_parts(parts: Iterable[Records], targets: GradientTargets) -> Iterator[Step]:
    """The steps of each of a file's parts in turn. Its keys are all matched before the first."""
    parts = iter(parts)
    first = next(parts)
    parts = itertools.chain([first], parts)
    if _names_keys(first):
        if not targets.keys:
            raise BadInput(
                f"{first.name} names rows by key, which only update takes. "
                "Name a column of ids with --id-column."
            )
        yield from _keyed_steps(parts, targets, targets.keys)
        return
    if targets.keys and targets.keys.adds:
        log.warning(f"{first.name} names rows by id, so --unknown-keys does not apply to it")
    for records in parts:
        yield from _steps(_with_fields(records, by_key=False), records.name, targets)


def _names_keys(records: Records) -> bool:
    """Whether it has a column of keys and none of ids."""
    options, names = records.options, list(map(column_name, records.names))
    if options.id_column is not None and options.key_column is not None:
        raise BadInput("gradients name rows in one way: pass --id-column or --key-column.")
    if options.id_column is not None or options.key_column is not None:
        return options.key_column is not None
    keys = [name for name in names if name in KEY_NAMES]
    if not keys or set(ID_NAMES[:2]) & set(names):
        return False
    # Such a column may as well count the records, or name a request.
    if rivals := [name for name in names if name in ID_NAMES or "id" in name.split("_")]:
        raise BadInput(
            f"{records.name}: either {rivals[0]!r} or {keys[0]!r} may name the rows. "
            f"Pass --id-column {rivals[0]} or --key-column {keys[0]}."
        )
    return True


def _keyed_steps(
    parts: Iterable[Records], targets: GradientTargets, vocabularies: Vocabularies
) -> Iterator[Step]:
    """The records wait in scratch, so that one pass over a table's keys serves them all."""
    held, named = HeldBatches(), defaultdict[str, KeyList](KeyList)
    fields_by_part: list[tuple[str, list[_Fields]]] = []
    for records in parts:
        fields_by_part.append((records.name, each := []))
        for batch, fields in _with_fields(records, by_key=True):
            held.append(batch)
            each.append(fields)
            for table, chosen in fields.tables(batch, targets):
                vocabularies.of(table.name)  # A table without keys is refused at once.
                keys, _ = _labels(records, batch.take(chosen), fields.id, "key", table)
                named[table.name].append(each_once(keys.strings()))
    matched = {name: vocabularies.match(name, keys) for name, keys in named.items()}
    batches = iter(held)
    for name, each in fields_by_part:
        part = zip(itertools.islice(batches, len(each)), each, strict=True)
        yield from _steps(part, name, targets, matched.get)


_Batches = Iterable[tuple[Batch, "_Fields"]]
_Matches = Callable[[str], MatchedKeys | None]


def _steps(
    batches: _Batches, file: str, targets: GradientTargets, matches: _Matches = lambda _: None
) -> Iterator[Step]:
    latest: dict[str, tuple[int, int]] = {}  # For each table, its last step and that one's number.

    def in_order(pieces: Iterable[_Piece], number: int) -> Iterator[Sparse]:
        for piece in pieces:
            name = piece.gradients.table
            step, seen_in = latest.get(name, (_NO_STEP, number))
            where = f"{piece.where}: table {name!r}"
            if seen_in != number and _NO_STEP in (step, piece.step):
                raise BadInput(f"{where}: some records have a step and some have none.")
            if seen_in != number and piece.step <= step:
                order = "comes again" if piece.step == step else f"comes after step {step}"
                raise BadInput(f"{where}: step {piece.step} {order}. Sort the records by step.")
            latest[name] = piece.step, number
            yield piece.gradients

    by_step = itertools.groupby(_pieces(batches, targets, matches), lambda piece: piece.step)
    for number, (_, pieces) in enumerate(by_step):
        yield in_order(pieces, number)
    if not latest:
        raise targets.no_gradients_error(file)


def _with_fields(records: Records, *, by_key: bool) -> _Batches:
    fields = _Fields(records, by_key)
    partitions: dict[str, str] = {}
    for batch in records.batches():
        for name, value in _PARTITION.findall(batch.file):
            is_lost = (fields.step if name == "step" else fields.table) is None
            if partitions.setdefault(name, value) != value and is_lost:
                raise BadInput(
                    f"{batch.file}: only its directory's name says which {name} it is for, and "
                    f"that is not read. Give each {name}'s directory by itself."
                )
        if fields.count != len(records.names):  # JSON may bring new ones.
            fields = _Fields(records, by_key)
        yield batch, fields


def _pieces(batches: _Batches, targets: GradientTargets, matches: _Matches) -> Iterator[_Piece]:
    def convert(item: tuple[Batch, _Fields]) -> tuple[np.ndarray, list[_TableRecords]]:
        batch, fields = item
        return fields.steps(batch), [
            _TableRecords(batch, chosen, fields, table, matches(table.name))
            for table, chosen in fields.tables(batch, targets)
        ]

    def share(item: tuple[Batch, _Fields]) -> float:
        batch, fields = item
        return 1 if fields.by_key else batch.share_ahead  # Matched keys are taken in order.

    for steps, tables in map_ahead(convert, batches, worker_count(), share):
        for start, stop in spans(starts_of_runs(steps)):
            for table in tables:
                yield from table.pieces(start, stop, int(steps[start]), targets)


class _Fields:
    """The positions of the columns that gradients may have. `id` may be that of the keys."""

    def __init__(self, records: Records, by_key: bool) -> None:
        columns, where = Columns(records), records.name
        self.records, self.count, self.by_key = records, len(records.names), by_key
        self.step = columns.named(("step",), "steps")
        self.table = columns.named(("table",), "table names")
        self.weights = columns.named(WEIGHT_NAMES, "weights")
        is_chosen = bool(records.options.value_columns)
        grad = None if is_chosen else columns.named(GRADIENT_NAMES, "gradients")
        columns.pandas_indexes()
        self.id = columns.required_key() if by_key else columns.required_id()
        if grad is None and not is_chosen and (not columns.left or PARAMETERS in columns.names):
            raise BadInput(
                f"{where} has no column 'grad', nor a column for each dimension. If the gradients "
                f"are among {listed(records.names)}, pass --value-column."
            )
        self.values = (
            columns.values(width_is_known=True) if grad is None else Values([grad], is_list=True)
        )
        optional = {"step": self.step, "table": self.table, "weights": self.weights}
        absent = [field for field, position in optional.items() if position is None]
        for name in (columns.names[position] for position in columns.left):
            is_near = difflib.get_close_matches(name, absent, cutoff=0.7)
            if not is_chosen and (is_near or set(name.split("_")) & set(absent)):
                raise unknown("field", name, absent, where)
            log.warning(f"{where}: left out the field {name!r}")
        counting = [str(number) for number in range(self.count)]
        if self.count > 2 and records.options.header is None and records.sample[:1] == [counting]:
            log.warning(f"{where}: took 0, 1, 2, ... as a gradient of id 0, not as a header")

    def steps(self, batch: Batch) -> np.ndarray:
        steps = np.full(len(batch), _NO_STEP)
        if self.step is not None:
            given = as_mask(batch[self.step].is_valid())
            stepped = batch if given.all() else batch.take(given)
            steps[given] = stepped.cells(self.step, "step").integers()
        return steps

    def tables(self, batch: Batch, targets: GradientTargets) -> list[tuple[Table, np.ndarray]]:
        """Each picked table that has records here, with a mask of them."""
        if self.table is None:
            table = targets.resolve(None, batch.where(0))
            return [(table, np.ones(len(batch), bool))] if table else []
        cells = batch.cells(self.table, "table")
        texts = cells.values.storage if cells.values.type == MIXED else cells.values
        if pa.types.is_nested(texts.type):
            raise cells.error(0, f"table must be a name, not {texts.type}")
        indices = texts.dictionary_encode("encode").indices.to_numpy()
        masks: dict[str, np.ndarray] = {}
        for index, first in zip(*np.unique(indices, return_index=True), strict=True):
            name = cells.value(first)
            if not isinstance(name, str | None):
                raise cells.error(first, f"table must be a name, not {cells.shown(first)}")
            trimmed = name if name is None or name in targets.tables else name.strip()
            if table := targets.resolve(trimmed, batch.where(first)):
                masks[table.name] = masks.get(table.name, False) | (indices == index)
        return [(targets.tables[name], mask) for name, mask in masks.items()]


class _TableRecords:
    """The checked bags and gradients of one table's records in a batch."""

    def __init__(
        self,
        whole: Batch,
        chosen: np.ndarray,
        fields: _Fields,
        table: Table,
        keys: MatchedKeys | None,
    ) -> None:
        self._table, self._indices = table, np.flatnonzero(chosen)
        self._batch = batch = whole if chosen.all() else whole.take(chosen)
        self._bags = read_bags(fields.records, batch, fields.id, fields.weights, table, keys)
        self._gradients = self._read_gradients(fields.values)
        sizes = np.diff(self._bags.edges)
        if (bad := (sizes > 0) & ~np.isfinite(self._gradients).all(axis=1)).any():
            at = int(bad.argmax())  # To name its very line.
            ids = self._bags.ids[self._bags.edges[at] :]
            checked_gradients(self._gradients[at:], ids, table, batch.where(at))

    def _read_gradients(self, values: Values) -> np.ndarray:
        batch, prefix = self._batch, f"table {self._table.name!r}:"
        if values.is_list:
            _check_present(batch, values.positions[0], "grad", self._table)
            items, widths = batch.cells(values.positions[0], f"{prefix} grad").lists()
            flat = items.floats()
        else:
            flat = batch.matrix(values.positions, f"{prefix} a gradient").reshape(-1)
            widths = np.full(len(batch), len(values.positions))
        if (wrong := widths != self._table.dim).any():
            at = int(wrong.argmax())
            row = listed((f"{value:g}" for value in flat[widths[:at].sum() :][: widths[at]]), 4)
            raise BadInput(
                f"{batch.where(at)}: {prefix} the gradient [{row}] has width {widths[at]}, "
                f"but the table has {self._table.dim}."
            )
        return flat.reshape(len(batch), -1)

    def pieces(
        self, start: int, stop: int, step: int, targets: GradientTargets
    ) -> Iterator[_Piece]:
        """The gradients of its records among these of the whole batch."""
        low, high = np.searchsorted(self._indices, (start, stop)).tolist()
        if low == high:
            return
        first, table = self._batch.where(low), self._table
        where = first if high - low == 1 else f"{first} to {self._batch.numbers[high - 1]}"
        bags, gradients = self._bags.slice(low, high), self._gradients[low:high]
        for piece in bags.spread(
            gradients, table, targets.combiner, targets.piece_rows(table), where
        ):
            yield _Piece(step, piece, first)


def read_bags(
    records: Records,
    batch: Batch,
    ids: int,
    weights: int | None,
    table: Table,
    keys: MatchedKeys | None = None,
) -> Bags:
    """The bags in these columns. A lone id is a bag of one, and absent weights are 1.

    With `keys`, the column `ids` holds keys.
    """
    prefix = f"table {table.name!r}:"
    cells, sizes = _labels(records, batch, ids, "key" if keys else "id", table)
    gains = None
    if weights is not None:
        given = as_mask(batch[weights].is_valid())
        weighted = batch.take(given)
        items, counts = weighted.cells(weights, f"{prefix} weights").lists()
        if (wrong := counts != sizes[given]).any():
            at = int(wrong.argmax())
            raise BadInput(
                f"{weighted.where(at)}: {prefix} there are {sizes[given][at]} ids, "
                f"but {counts[at]} weights."
            )
        gains = np.ones(sizes.sum())
        gains[given.repeat(sizes)] = items.floats()
    where = f"{batch.where(0)} to {batch.numbers[-1]}"
    if keys:
        table = replace(table, rows=keys.rows)
        found = keys.next_ids(
            cells.strings(), lambda at, cause: cells.error(at, f"table {table.name!r} {cause}")
        )
    else:
        found = cells.ids(table)
    return Bags.checked(found, np.append(0, sizes.cumsum()), gains, table, where)


def _labels(
    records: Records, batch: Batch, position: int, field: str, table: Table
) -> tuple[Cells, np.ndarray]:
    """The ids or keys of all bags, and how many each has. A string is always one key."""
    _check_present(batch, position, field, table)
    cells = batch.cells(position, f"table {table.name!r}: {field}")
    if field == "key":
        return replace(cells, mark=None).lists()
    if records.separator is None or records.types[position] is ColumnType.LIST:
        return cells.lists()
    return cells, np.ones(len(batch), np.int64)


def _check_present(batch: Batch, position: int, field: str, table: Table) -> None:
    if batch[position].null_count:
        where = batch.where(int(as_mask(batch[position].is_null()).argmax()))
        raise BadInput(
            f"{where}: table {table.name!r}: the record has no {field!r}: "
            f"{field} is null or absent."
        )
