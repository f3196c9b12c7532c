"""`axpy`: `y = scale * y + sum(alpha * x)` over a set's tables, in one commit."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np

from embtool.engine.plan import block_bytes
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Recipe
from embtool.errors import BadInput, listed, log
from embtool.layout.placement import Block
from embtool.ops.change.axpy.arithmetic import Combination, Term
from embtool.ops.change.axpy.terms import Operand, TermReader, row_of
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, set_to_change
from embtool.rows.readers import take_each
from embtool.rows.sorting.sorted_ids import union
from embtool.storage.inputs import PathLike
from embtool.tables.bounds import FLOAT32_MAX
from embtool.tables.dtypes import is_float
from embtool.tables.table import PARAMETERS, Table
from embtool.tableset import Commit, Draft


class Combined(TypedDict):
    tables: list[str]
    array: str
    scale: float
    terms: int
    rows_changed: int


def axpy(
    path: PathLike,
    terms: Iterable[tuple[float, Operand]] = (),
    *,
    scale: float = 1.0,
    array: str = PARAMETERS,
    pick: PickLike = ALL,
    run: Run = DEFAULT_RUN,
) -> Commit[Combined]:
    """Multiply one `array` of the picked tables by `scale`, then add each `(alpha, x)` in turn.

    An `x` is a source, a file of sparse rows (`ids` with `values`), a mapping with such a file's
    keys, or an array of the table's shape. Sparse terms without a scale cost only their rows.
    """
    pick = as_pick(pick)
    given = [
        (_checked(alpha, f"the alpha of term {n}"), x) for n, (alpha, x) in enumerate(terms, 1)
    ]
    scale = _checked(scale, "--scale")

    def edit(draft: Draft) -> Combined:
        reader = TermReader(draft, pick, array)
        opened = [reader.read(alpha, x, number) for number, (alpha, x) in enumerate(given, 1)]
        reader.check_renames()
        by_table = _by_table(reader.picked, opened, scale)
        rows = _apply(draft, array, scale, by_table)
        return {
            "tables": list(by_table),
            "array": array,
            "scale": scale,
            "terms": len(given),
            "rows_changed": rows,
        }

    return set_to_change(path).commit(run, "axpy", edit)


def _checked(value: float, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= FLOAT32_MAX:
        raise BadInput(f"{what} must be a finite number that float32 can hold, not {value!r}.")
    return number


def _by_table(
    picked: Sequence[str], opened: Sequence[Mapping[str, Term]], scale: float
) -> dict[str, list[Term]]:
    by_table = {name: [terms[name] for terms in opened if name in terms] for name in picked}
    if scale == 1:
        return {name: terms for name, terms in by_table.items() if terms}
    if opened and (bare := [name for name, terms in by_table.items() if not terms]):
        raise BadInput(
            f"--scale would change {listed(map(repr, bare))} too, for which no term has rows. "
            "Pick the tables with --table."
        )
    if len({len(terms) for terms in by_table.values()}) > 1:
        counts = listed(f"{name} {len(terms)}" for name, terms in by_table.items())
        log.warning(f"the tables get the same scale but different numbers of terms: {counts}")
    return by_table


def _apply(draft: Draft, array: str, scale: float, by_table: Mapping[str, Sequence[Term]]) -> int:
    specs = draft.specs
    for name in by_table:
        _check_array(specs[name], array)
    combinations = [
        Combination(specs[name], array, scale, [term for term in terms if term.alpha])
        for name, terms in by_table.items()
    ]
    whole = [item for item in combinations if item.touches_every_row]
    draft.rewrite([(item.table, _recipes(draft, item)) for item in whole])
    sparse = (item for item in combinations if not item.touches_every_row)
    return sum(item.table.rows for item in whole) + sum(_put_delta(draft, item) for item in sparse)


def _check_array(table: Table, array: str) -> None:
    if not is_float(dtype := row_of(table, array).dtype):
        raise BadInput(f"table {table.name!r}: {array!r} is {dtype.name}, but axpy needs floats.")


def _recipes(draft: Draft, combination: Combination) -> list[Recipe]:
    def compute(block: Block, values: list[np.ndarray]) -> list[np.ndarray]:
        combination.apply(block.ids(), values[0], values[1:])
        return values[:1]

    table, array = draft.table(combination.table.name), combination.array
    carried = [recipe for recipe in table.copies() if array not in recipe.arrays]
    return [Recipe([array], [table.readers[array], *combination.dense], compute), *carried]


def _put_delta(draft: Draft, combination: Combination) -> int:
    spec = combination.table
    readers = draft.table(spec.name).readers
    most = max(1, block_bytes(draft.run.memory) // spec.row_bytes)
    batches = functools.partial(union, combination.sparse_ids, most)

    def changed(ids: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        arrays = take_each(readers, ids)
        combination.apply(ids, arrays[combination.array], [])
        return ids, arrays

    rows = sum(map(len, batches()))
    if draft.run.group.is_chief:
        draft.put_batches(spec.name, rows, map(changed, batches()))
    return rows
