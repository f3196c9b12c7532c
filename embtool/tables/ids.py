"""Arrays of ids: checking a user's against a table, sorting them and finding their runs."""

import numpy as np

from embtool.errors import BadInput
from embtool.tables.table import Table


def checked_ids(ids: np.ndarray, table: Table, where: object) -> np.ndarray:
    """Return `ids` as int64, or say which one is not a row of `table`."""
    prefix = f"{where}: table {table.name!r}:"
    if ids.dtype.kind not in "iuf":
        raise BadInput(f"{prefix} ids must be integers, not {ids.dtype.name}.")
    if ids.dtype.kind == "f":
        if (fractional := ids != np.floor(ids)).any():
            raise BadInput(f"{prefix} id {ids[fractional][0]} is not a whole number.")
        # Beyond this, neighbouring ids round to one float, and nobody can tell which was meant.
        exact = 2.0 ** (np.finfo(ids.dtype).nmant + 1)
        if table.rows > exact and (ids >= exact).any():
            raise BadInput(
                f"{prefix} id {ids.max():.0f} is too large for {ids.dtype.name} to hold exactly. "
                "Save ids as int64."
            )
    if ids.size:
        for extreme in (ids.min().item(), ids.max().item()):
            check_id(extreme, table, where)
    return ids.astype(np.int64, copy=False)


def check_id(value: float, table: Table, where: object) -> None:
    """Refuse an id that is not a row of `table`."""
    if not 0 <= value < table.rows:
        cause = "is negative" if value < 0 else "is out of range"
        raise BadInput(
            f"{where}: table {table.name!r}: id {value} {cause}; its ids are 0 to {table.rows - 1}."
        )


def remainders(values: np.ndarray, divisor: int) -> np.ndarray:
    """`values % divisor`. NumPy has fast code for dividing by one number, but not for `%`."""
    if divisor & (divisor - 1):
        return values - values // divisor * divisor
    return values & (divisor - 1)


def distinct(ids: np.ndarray) -> np.ndarray:
    """The sorted distinct values. Sorting beats the hash table in `np.unique` severalfold."""
    ordered = np.sort(ids)
    return ordered[starts_of_runs(ordered)]


def sorted_with_order(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stable sort of ids, which are not negative, and where each came from."""
    shift = len(ids).bit_length()
    if len(ids) and int(ids.max()).bit_length() + shift < 64:
        # NumPy sorts plain integers several times faster than it finds their order.
        packed = (ids << shift) | np.arange(len(ids))
        packed.sort()
        return packed >> shift, packed & ((1 << shift) - 1)
    order = np.argsort(ids, kind="stable")
    return ids[order], order


def starts_of_runs(values: np.ndarray) -> np.ndarray:
    """True wherever a value differs from the one before it."""
    first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=first[1:])
    return first


def spans(first: np.ndarray) -> list[tuple[int, int]]:
    """The `(start, stop)` of each run, given a mask of where runs start."""
    starts = np.flatnonzero(first).tolist()
    return list(zip(starts, [*starts[1:], len(first)], strict=False))
