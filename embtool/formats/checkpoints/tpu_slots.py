"""Slots as a TPU needs them: in the table's own shape, and with no accumulator at zero."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, log
from embtool.layout.layout import Stack
from embtool.layout.stacking import PaddedStack
from embtool.rows.readers import ConvertedRows
from embtool.tables.dtypes import is_float
from embtool.tables.table import RowType, Table

_ACCUMULATORS = "accumulators"
_LEAST = 1e-16  # The square of FBGEMM's epsilon, so that the next step is nearly FBGEMM's.
# These divide by the root of an accumulator, to which a TPU adds no epsilon.
_DIVIDING = ("adagrad", "rowwise_adagrad", "proximal_adagrad", "ftrl", "f2a")


def padding_for(array: str) -> float:
    """What pads an array of a stack. Padded columns are stepped too, with a gradient of zero."""
    return 0.1 if array == _ACCUMULATORS else 0.0


def check_stackable(table: Table) -> None:
    for slot, row in table.arrays.items():
        if row.shape not in ((), (table.dim,)):
            raise BadInput(
                f"table {table.name!r}: its slot {slot!r} has a value for each of {row.shape[0]} "
                "blocks of columns, which a SparseCore stack cannot hold. Give the table adagrad "
                "or adam with configure --optimizer, or leave its slots out."
            )


def padded_row(row: RowType, padded: PaddedStack) -> RowType:
    return RowType(row.dtype, (padded.width,) if row.shape else ())


def stack_arrays(
    stack: Stack, tables: Mapping[str, Table], padded: PaddedStack
) -> dict[str, RowType]:
    """The padded row type of each array of a stack. Its tables must all have the same."""
    for name in stack.tables:
        check_stackable(tables[name])
    first, *others = (
        {array: padded_row(row, padded) for array, row in tables[name].arrays.items()}
        for name in stack.tables
    )
    for name, arrays in zip(stack.tables[1:], others, strict=True):
        if arrays != first:
            raise BadInput(
                f"stack {stack.name!r}: tables {stack.tables[0]!r} and {name!r} differ in slots or "
                "dtype, so they cannot share arrays. Pass --stack auto or --stack none."
            )
    return first


def is_of_tpu_trainer(table: Table) -> bool:
    """Whether it was read from a SparseCore stack, or from TensorFlow's own slot variables."""
    origin = table.origin
    match origin.get("format"):
        case "orbax":
            return "home" in origin
        case "keras":
            return not origin["keys"]
        case "tf":
            return not origin.get("under_optimizer") and not origin.get("stems")
    return False


def without_zero_accumulators(table: SourceTable, *, is_new: bool = False) -> SourceTable:
    """Raise them, with a warning at the first, since a gradient of zero would step them to NaN.

    A TPU trainer's own table keeps its bits and gets only a warning, unless its values are new.
    """
    spec, reader = table.spec, table.readers.get(_ACCUMULATORS)
    if reader is None or not is_float(reader.row_type.dtype) or not _divides(spec):
        return table
    dtype = reader.row_type.dtype
    least = np.finfo(dtype).smallest_subnormal if dtype == np.float16 else _LEAST
    # A TPU computes in float32, and takes its subnormal numbers for zero.
    zero = np.finfo(np.float32).smallest_normal
    is_kept = is_of_tpu_trainer(spec) and not is_new
    outcome = "stay as they were saved, though" if is_kept else f"are raised to {least:.0e}, since"

    @functools.cache
    def warn() -> None:
        log.warning(
            f"table {spec.name!r}: its accumulators of zero {outcome} a TPU would step them to NaN"
        )

    def raised(rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # A signalling NaN.
            is_zero = (rows < zero) & (rows >= 0)
        if not is_zero.any():
            return rows
        warn()
        return rows if is_kept else np.where(is_zero, np.array(least, dtype), rows)

    safe = ConvertedRows(reader, reader.row_type, raised)
    return replace(table, readers={**table.readers, _ACCUMULATORS: safe})


def _divides(table: Table) -> bool:
    if table.optimizer is None:
        return True
    if table.optimizer.name == "adagrad_momentum":
        return table.optimizer.settings.get("epsilon") == 0
    return table.optimizer.name in _DIVIDING
