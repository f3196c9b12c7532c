"""What `find` can ask of a table: which rows answer, and the score of each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embtool.engine.source import Source, SourceTable, ids_for_keys
from embtool.errors import BadInput, listed, log
from embtool.kernels.optimizers import rule_for_slots
from embtool.ops.read.diff import Tolerance
from embtool.ops.read.matching import counterparts, named_like
from embtool.ops.read.norms import row_norms
from embtool.ops.read.verify.health import Health
from embtool.ops.settings import initial_slots
from embtool.rows.readers import ConstantRows, RowReader
from embtool.rows.sorting.reorder import NO_ROW, MovedRows
from embtool.tables.dtypes import per_row
from embtool.tables.ids import check_id
from embtool.tables.table import PARAMETERS, Optimizer, Table
from embtool.units import counted

Answer = tuple[np.ndarray, np.ndarray]  # Ids, and their scores.


@dataclass(frozen=True)
class Question:
    """`answer` gets some ids and their rows from each of `readers`, from any thread.

    nan_rank: where a score of NaN ranks among the others.
    """

    readers: Sequence[RowReader]
    answer: Callable[[np.ndarray, list[np.ndarray]], Answer]
    nan_rank: float = math.inf


def unhealthy(source: Source) -> dict[str, Question]:
    return {name: _unhealthy(table) for name, table in source.tables.items()}


def _unhealthy(table: SourceTable) -> Question:
    arrays = [PARAMETERS, *table.spec.slots]
    checks = [Health(table.spec, array) for array in arrays]

    def answer(ids: np.ndarray, values: list[np.ndarray]) -> Answer:
        masks = [check.faulty_rows(rows) for check, rows in zip(checks, values, strict=True)]
        chosen = np.logical_or.reduce(masks)
        return ids[chosen], row_norms(values[0][chosen])

    return Question([table.readers[array] for array in arrays], answer)


def untrained(source: Source) -> dict[str, Question]:
    questions = {
        name: _untrained(table, initial)
        for name, table in source.tables.items()
        if (initial := _initial_slots(table))
    }
    return _for_some(
        source,
        questions,
        "no slots whose initial values are known",
        "Compare with its first version or checkpoint instead: --unchanged OTHER.",
    )


def _initial_slots(table: SourceTable) -> dict[str, float]:
    spec = table.spec
    if spec.optimizer is None and (rule := rule_for_slots(spec)):
        initial = initial_slots(table.with_spec(optimizer=Optimizer(rule.name)).spec)
        values = listed(f"{slot}={value:g}" for slot, value in initial.items())
        log.warning(
            f"table {spec.name!r} records no optimizer, so its slots are taken to start as "
            f"{rule.name}'s do by default: {values}"
        )
        return initial
    return {slot: value for slot, value in initial_slots(spec).items() if slot in spec.slots}


def _untrained(table: SourceTable, initial: Mapping[str, float]) -> Question:
    # Rounded to each slot's dtype, as they were when the slot was made.
    starts = [np.array(value).astype(table.spec.arrays[it].dtype) for it, value in initial.items()]

    def answer(ids: np.ndarray, values: list[np.ndarray]) -> Answer:
        moved = [per_row(slot != start) for slot, start in zip(values[1:], starts, strict=True)]
        chosen = ~np.logical_or.reduce(moved)
        return ids[chosen], row_norms(values[0][chosen])

    return Question([table.readers[array] for array in (PARAMETERS, *initial)], answer)


def compared(
    source: Source, other: Source, tolerance: Tolerance, *, changed: bool
) -> dict[str, Question]:
    theirs = named_like(source, other).tables
    questions = {
        name: _compared(table, theirs[name], other.name, tolerance, changed=changed)
        for name, table in source.tables.items()
        if name in theirs
    }
    advice = f"Its tables are: {listed(theirs)}."
    return _for_some(source, questions, f"no namesake in {other.name}", advice)


def _compared(
    table: SourceTable, other: SourceTable, other_name: str, tolerance: Tolerance, *, changed: bool
) -> Question:
    spec, matched = table.spec, counterparts(table, other, other_name)
    ours, theirs = table.readers[PARAMETERS], other.readers[PARAMETERS]
    if absent := spec.rows - matched.count:
        log.warning(
            f"{other_name} lacks {counted(absent, 'row')} of table {spec.name!r}. "
            "Such a row is neither changed nor unchanged"
        )
    readers = [ours, theirs]
    if matched.origins is not None:
        zeros = ConstantRows(spec.rows, theirs.row_type, 0)
        readers = [ours, MovedRows(theirs, matched.origins, zeros), matched.origins]

    def answer(ids: np.ndarray, values: list[np.ndarray]) -> Answer:
        now, then, *origins = values
        chosen = per_row(tolerance.differences(now, then)) == changed
        if origins:
            chosen &= origins[0] != NO_ROW
        now, then = now[chosen].astype(np.float64), then[chosen].astype(np.float64)
        stayed = (now == then) | (np.isnan(now) & np.isnan(then))
        return ids[chosen], row_norms(np.where(stayed, 0, now - then))

    return Question(readers, answer)


def largest(source: Source) -> dict[str, Question]:
    return {
        name: Question([table.readers[PARAMETERS]], lambda ids, rows: (ids, row_norms(rows[0])))
        for name, table in source.tables.items()
    }


def near(source: Source, row: int | str) -> dict[str, Question]:
    """`row` is an id or a key."""
    questions = {}
    for name, table in source.tables.items():
        id = ids_for_keys(table, [row], source.name)[0] if isinstance(row, str) else row
        questions[name] = _near(table.spec, table.readers[PARAMETERS], id, source.name)
    return questions


def _near(table: Table, parameters: RowReader, id: int, where: str) -> Question:
    check_id(id, table, where)
    query = parameters.slice(id, id + 1).astype(np.float64)
    if not 0 < (length := row_norms(query)[0]) < math.inf:
        raise BadInput(
            f"{where}: table {table.name!r}: row {id} has a norm of {length:g}, so it has no "
            "direction for other rows to be near."
        )
    direction = query[0] / length

    def answer(ids: np.ndarray, values: list[np.ndarray]) -> Answer:
        wide = values[0].astype(np.float64, copy=False)
        norms = row_norms(wide)
        # Not `@`, whose rounding depends on a row's place in the block.
        cosines = np.einsum("ij,j->i", wide, direction) / np.where(norms == 0, 1, norms)
        return ids[ids != id], cosines[ids != id].clip(-1, 1)

    return Question([parameters], answer, nan_rank=-math.inf)


def _for_some(
    source: Source, questions: dict[str, Question], lack: str, advice: str
) -> dict[str, Question]:
    """Warn of the tables that cannot be asked, or refuse if none can."""
    if others := [name for name in source.tables if name not in questions]:
        subject = "table {} has" if len(others) == 1 else "tables {} have"
        problem = f"{source.name}: {subject.format(listed(map(repr, others)))} {lack}"
        if not questions:
            raise BadInput(f"{problem}. {advice}")
        log.warning(f"{problem}, so the answer is for the other tables")
    return questions
