"""Observations with the fields of TensorFlow's `StoreMinibatchStatisticsInFdo` op."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from embtool.core.errors import BadInput, listed, unknown
from embtool.core.sheets import Sheet

KIND = "records"
_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1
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
    if type(splits := values.get("mini_batch_splits")) is int:
        values["mini_batch_splits"] = str(splits)
    return FdoRecord(**values)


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
