"""What is known about a table apart from its values."""

import base64
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from embtool.errors import BadInput
from embtool.reprs import brief_repr
from embtool.tables.bounds import MAX_DIM, MAX_NAME_LENGTH, MAX_ROWS
from embtool.tables.dtypes import FLOATS, dtype_named, is_float

PARAMETERS = "parameters"
ROW_SCALES = "row_scales"
SCHEDULE = "lr_schedule"  # A setting in place of `lr`: the name of a trainer's schedule.
Setting = float | bool | str


@dataclass(frozen=True)
class RowType:
    """One row of an array: its dtype, and `(dim,)` or, for one number a row, `()`."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def empty(self, rows: int) -> np.ndarray:
        return np.empty((rows, *self.shape), self.dtype)


ID = RowType(np.dtype("<i8"), ())
BYTE = RowType(np.dtype(np.uint8), ())


@dataclass(frozen=True)
class Optimizer:
    """A rule's name and its recorded settings. Without `lr`, an update must be given one."""

    name: str
    settings: Mapping[str, Setting] = field(default_factory=dict)


@dataclass(frozen=True)
class Feature:
    """A model input that looks a table up. Shapes start with the global batch size."""

    name: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    @property
    def samples(self) -> int:
        return math.prod(self.output_shape[:-1])


@dataclass(frozen=True)
class Table:
    """A table's description. `arrays` holds `parameters` first, then the slots.

    `origin` is JSON that the format it came from keeps, such as its original names.
    """

    name: str
    rows: int
    arrays: Mapping[str, RowType]
    optimizer: Optimizer | None = None
    step: int = 0
    table_id: int = -1
    config: bytes = b""
    combiner: str | None = None
    features: tuple[Feature, ...] = ()
    origin: Mapping[str, Any] = field(default_factory=dict)

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        check_name(self.name, "table")
        parameters = self.arrays[PARAMETERS]
        if len(parameters.shape) != 1 or not self._may_hold(parameters.dtype):
            raise BadInput(
                f"table {self.name!r} has shape {(self.rows, *parameters.shape)} and dtype "
                f"{parameters.dtype.name}, but must be [rows, dim] of {', '.join(FLOATS)}."
            )
        self.check_shape(least_rows=0)  # A shard, written as a table of its own, may be empty.
        if self.step < 0 or self.table_id < -1:
            raise BadInput(f"table {self.name!r} has a negative step or table_id.")
        for slot in self.slots:
            check_name(slot, "slot")
            if "/" in slot or slot == ".":
                raise BadInput(f"table {self.name!r}: {slot!r} cannot name a slot.")

    def _may_hold(self, dtype: np.dtype) -> bool:
        return is_float(dtype)

    def check_shape(self, least_rows: int = 1) -> None:
        if not (least_rows <= self.rows <= MAX_ROWS and 1 <= self.dim <= MAX_DIM):
            raise BadInput(
                f"table {self.name!r} is {self.rows} x {self.dim}, but needs 1 to {MAX_ROWS:,} "
                f"rows and a width of 1 to {MAX_DIM:,}."
            )

    @property
    def dim(self) -> int:
        return self.arrays[PARAMETERS].shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[PARAMETERS].dtype

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple(name for name in self.arrays if name != PARAMETERS)

    @property
    def row_bytes(self) -> int:
        """The size of one row with its slots."""
        return sum(row.nbytes for row in self.arrays.values())

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


class QuantizedTable(Table):
    """A table on its way out for serving: its values are int8 `parameters` times `row_scales`."""

    def _may_hold(self, dtype: np.dtype) -> bool:
        return dtype == np.int8

    def dequantized(self) -> Table:
        arrays = {name: row for name, row in self.arrays.items() if name != ROW_SCALES}
        arrays[PARAMETERS] = RowType(np.dtype(np.float32), (self.dim,))
        return Table(**{**vars(self), "arrays": arrays})


def settings_text(settings: Mapping[str, object]) -> str:
    """Spell settings as `--set` takes them."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def check_name(name: str, kind: str) -> None:
    """Refuse a name that is empty, very long or not printable. `kind` says what it names."""
    unprintable = any(ord(char) < 32 or 0xD800 <= ord(char) < 0xE000 for char in name)
    if not 1 <= len(name) <= MAX_NAME_LENGTH or unprintable:
        raise BadInput(
            f"{name[:60]!r} cannot name a {kind}: use 1 to {MAX_NAME_LENGTH} characters "
            "and no control characters."
        )


def parse_shape(text: str, dtype: str = "float32") -> Table:
    """Read `NAME:ROWS:DIM`. The name may hold colons."""
    try:
        name, rows, dim = text.rsplit(":", 2)
        table = Table(name, int(rows), {PARAMETERS: RowType(dtype_named(dtype), (int(dim),))})
    except ValueError:
        raise BadInput(f"{text!r} is not NAME:ROWS:DIM. Write it like ads:1000000:64.") from None
    table.check_shape()
    return table


def table_to_json(table: Table) -> dict[str, Any]:
    return {
        "name": table.name,
        "rows": table.rows,
        "arrays": [
            {"name": name, "dtype": row.dtype.name, "row_shape": list(row.shape)}
            for name, row in table.arrays.items()
        ],
        "optimizer": asdict(table.optimizer) if table.optimizer else None,
        "step": table.step,
        "table_id": table.table_id,
        "config": base64.b64encode(table.config).decode(),
        "combiner": table.combiner,
        "features": [asdict(feature) for feature in table.features],
        "origin": dict(table.origin),
    }


def table_from_json(record: Mapping[str, Any]) -> Table:
    optimizer = record["optimizer"]
    return Table(
        name=str(record["name"]),
        rows=int(record["rows"]),
        arrays={
            array["name"]: RowType(dtype_named(array["dtype"]), tuple(array["row_shape"]))
            for array in record["arrays"]
        },
        optimizer=optimizer and Optimizer(str(optimizer["name"]), dict(optimizer["settings"])),
        step=int(record["step"]),
        table_id=int(record["table_id"]),
        config=base64.b64decode(record["config"]),
        combiner=record["combiner"],
        features=tuple(
            Feature(item["name"], tuple(item["input_shape"]), tuple(item["output_shape"]))
            for item in record["features"]
        ),
        origin=dict(record["origin"]),
    )
