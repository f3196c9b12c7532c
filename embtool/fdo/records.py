"""Observations with the fields of TensorFlow's `StoreMinibatchStatisticsInFdo` op."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from embtool.core.errors import BadInput, listed, unknown
from embtool.core.layout import Layout, Stack
from embtool.core.limits import MAX_SHARDS
from embtool.core.sheets import Sheet
from embtool.core.stacking import rotated_stack
from embtool.core.tables import Table
from embtool.fdo.scans import Scan, Setup
from embtool.fdo.tally import most_places
from embtool.fdo.trials import aligned
from embtool.storage.delimited import parse_integer

KIND = "records"
_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1
_EXACT_FLOATS = 2**53
_DEMANDS = ("max_ids", "max_uniques")
_SIZES = ("sample_count", "num_replica", "feature_width", "num_sc_per_chip")
_TEXTS = ("program_key", "table_name", "mini_batch_splits")


@dataclass(frozen=True, kw_only=True)
class FdoRecord:
    """One minibatch's demand on a table or stack. `sample_count` is that of one chip."""

    program_key: str
    table_name: str
    max_ids: int
    max_uniques: int
    sample_count: int
    num_replica: int
    feature_width: int
    num_sc_per_chip: int
    mini_batch_splits: str = ""

    def __post_init__(self) -> None:
        where = f"table {self.table_name!r}"
        for name in _TEXTS:
            text = getattr(self, name)
            if (
                not isinstance(text, str)
                or "\0" in text
                or text.encode(errors="replace").decode() != text
            ):
                raise BadInput(f"{where}: {name} must be text, not {text!r}.")
        for name in _DEMANDS + _SIZES:
            low, high = (0, _INT32_MAX) if name in _DEMANDS else (1, _INT64_MAX)
            value = getattr(self, name)
            is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
            if not is_integer or not low <= value <= high:
                raise BadInput(
                    f"{where}: {name} must be an integer from {low} to {high}, not {value!r}."
                )
        if not self.program_key:
            raise BadInput(f"{where}: program_key must not be empty.")
        if int(self.num_replica) * int(self.num_sc_per_chip) > MAX_SHARDS:
            raise BadInput(f"{where}: no slice has more than {MAX_SHARDS:,} SparseCores.")
        if self.sample_count % self.num_sc_per_chip:
            raise BadInput(
                f"{where}: sample_count {self.sample_count} is not divisible by "
                f"num_sc_per_chip {self.num_sc_per_chip}."
            )


FIELDS = tuple(item.name for item in fields(FdoRecord))


def record_from_json(values: Mapping[str, Any]) -> FdoRecord:
    for name in values:
        if name not in FIELDS:
            raise unknown("field", name, FIELDS)
    if missing := [name for name in FIELDS[:-1] if name not in values]:
        raise BadInput(f"a record needs {listed(missing)}.")
    values = dict(values)
    if isinstance(key := values["program_key"], list) and key:
        values["program_key"] = key[0]  # The op takes a vector, and reads its first element.
    values |= {name: _as_integer(values[name]) for name in _DEMANDS + _SIZES}
    splits = values.get("mini_batch_splits")
    if splits is None:  # How pandas writes an empty cell.
        values["mini_batch_splits"] = ""
    elif not isinstance(splits, str) and type(mask := _as_integer(splits)) is int:
        values["mini_batch_splits"] = str(mask)
    return FdoRecord(**values)


def _as_integer(value: Any) -> Any:
    """Spreadsheets and pandas write 8 as `8.0` or `"8"`. What is not surely whole is kept."""
    if type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS:
        return int(value)
    if isinstance(value, str):
        with contextlib.suppress(BadInput):
            return parse_integer(value, "")
    return value


def to_sheet(records: Sequence[FdoRecord]) -> Sheet:
    columns = {
        name: np.array(
            [getattr(item, name) for item in records], object if name in _TEXTS else "<i8"
        )
        for name in FIELDS
    }
    return Sheet(KIND, {}, columns)


def from_sheets(sheets: Iterable[Sheet]) -> list[FdoRecord]:
    return [
        FdoRecord(**dict(zip(FIELDS, row, strict=True)))
        for sheet in sheets
        if sheet.kind == KIND
        for row in zip(*(sheet.columns[name].tolist() for name in FIELDS), strict=True)
    ]


def as_scans(
    records: Iterable[FdoRecord], layout: Layout, tables: Mapping[str, Table]
) -> list[Scan]:
    """A scan for each program and setup, with a batch for each record."""
    stacks = {stack.name: stack for stack in layout.stacks}
    groups: dict[tuple[str, str, int, int, int], list[tuple[int, int]]] = {}
    for item in records:
        groups.setdefault(_group(item), []).append((item.max_ids, item.max_uniques))
    scans = []
    for (program_key, name, chips, per_chip, samples), demands in groups.items():
        stack, shards = stacks.get(name, Stack(name, (name,), (0,))), chips * per_chip
        # A stack's samples are those of all its features.
        features = sum(len(tables[t].features) or 1 for t in stack.tables if t in tables) or 1
        setup = Setup(
            topology=None,
            shards=shards,
            sparsecores_per_device=per_chip,
            hosts=1,
            batch_size=max(1, samples * chips // features),
            stack=name,
            tables=stack.tables,
            rotations=rotated_stack(name, stack.tables, shards, per_chip).rotations,
        )
        scans.append(_as_scan(setup, program_key, np.array(demands, np.int64)))
    return scans


def _group(record: FdoRecord) -> tuple[str, str, int, int, int]:
    sizes = record.num_replica, record.num_sc_per_chip, record.sample_count
    return record.program_key, record.table_name, *sizes


def matching(
    records: Sequence[FdoRecord],
    layout: Layout,
    tables: Mapping[str, Table],
    matches: Callable[[Scan], bool],
) -> list[FdoRecord]:
    """The records whose scans match."""
    groups = dict.fromkeys(map(_group, records))
    kept = dict(zip(groups, map(matches, as_scans(records, layout, tables)), strict=True))
    return [record for record in records if kept[_group(record)]]


def _as_scan(setup: Setup, program_key: str, demands: np.ndarray) -> Scan:
    """A record has no buffer size, so every partition is taken to be as full as the fullest."""
    ids, uniques = demands.T
    return Scan(
        setup=setup,
        program_key=program_key,
        origin="record",
        flavor="tf",
        max_ids=ids,
        max_uniques=uniques,
        buffer_size=aligned(ids) * setup.shards,
        split_buffer_size=most_places(ids, np.maximum(uniques, 1)) * setup.shards,
    )
