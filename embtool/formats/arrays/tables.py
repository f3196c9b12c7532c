"""Named arrays, whatever holds them, and which of them make tables."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embtool.containers.arrays import StoredArray, is_pickled
from embtool.containers.detect import Container
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, listed, log
from embtool.kernels.optimizers import all_rules
from embtool.rows.readers import RowReader
from embtool.tables.bounds import MAX_DIM
from embtool.tables.dtypes import is_float, is_number
from embtool.tables.table import PARAMETERS, ROW_SCALES, RowType


def file_source(container: Container, format: str, arrays: Mapping[str, StoredArray]) -> Source:
    source = source_from_arrays(container.name, format, arrays, container.stem)
    return replace(source, paths=(container.location,))


def source_from_arrays(
    where: str, format: str, arrays: Mapping[str, StoredArray], stem: str, *, keyed: bool = False
) -> Source:
    """Tables saved as `<table>/parameters` with their slots; else each matrix under its key.

    stem: the name of a table that has none, such as a lone array, unless that is `keyed`.
    """
    groups: dict[str | None, dict[str, StoredArray]] = {}
    for key, array in arrays.items():
        prefix, slash, last = key.rpartition("/")
        if not is_pickled(array):
            groups.setdefault(prefix if slash else None, {})[last] = array
        elif last == PARAMETERS or len(arrays) == 1:
            raise BadInput(f"{where}: {key!r} holds pickled objects, which embtool never loads.")
        else:
            log.warning(f"{where}: left out {key!r}: embtool never loads pickled objects")
    saved = {prefix: group for prefix, group in groups.items() if PARAMETERS in group}
    if len(arrays) == 1 and not saved and not keyed:
        saved = {None: {PARAMETERS: next(iter(arrays.values()))}}
        groups = {}
    tables = [_table(prefix or stem, group, where) for prefix, group in saved.items()]
    loose = {
        key: array
        for prefix, group in groups.items()
        if prefix not in saved
        for last, array in group.items()
        if is_matrix(array) and (key := last if prefix is None else f"{prefix}/{last}")
    }
    for key, array in loose.items():
        table = SourceTable.of(key, {PARAMETERS: array.rows(1)})
        tables.append(replace(table, implied=not saved and len(loose) == 1))
    if not tables:
        raise no_table(where, arrays)
    if len(by_name(tables)) < len(tables):
        raise BadInput(f"{where}: two of its tables would have the same name.")
    unnamed = list(saved) == [None] and not loose
    return Source(where, format, (), by_name(tables), unnamed=unnamed)


def no_table(where: object, arrays: Mapping[str, object]) -> BadInput:
    held = listed(f"{key} {array}" for key, array in arrays.items()) or "nothing"
    return BadInput(f"{where} holds no table, which is a 2-D array of floats. It holds: {held}.")


def may_be_table(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) == 2 and is_float(dtype) and shape[0] > 0 and 0 < shape[1] <= MAX_DIM


def is_matrix(array: StoredArray) -> bool:
    return may_be_table(array.shape, array.dtype)


def _table(name: str, group: Mapping[str, StoredArray], where: str) -> SourceTable:
    if group[PARAMETERS].dtype == np.int8 and ROW_SCALES in group:
        group = _dequantized(group, f"{where}: table {name!r}")
    parameters = group[PARAMETERS]
    if not is_matrix(parameters):
        raise BadInput(
            f"{where}: table {name!r} is {parameters}, but must be [rows, dim] of floats, "
            "with at least one row and one column."
        )
    readers = {PARAMETERS: parameters.rows(1)}
    for slot, array in group.items():
        if not array.shape or not is_number(array.dtype):
            log.warning(f"{where}: table {name!r}: left out {slot!r}, {array}, which is no slot")
        elif slot != PARAMETERS:
            check_slot_shape(
                array.shape, parameters.shape, f"{where}: table {name!r}: slot {slot!r}", slot
            )
            readers[slot] = array.rows(1)
    return SourceTable.of(name, readers)


def _dequantized(group: Mapping[str, StoredArray], where: str) -> dict[str, StoredArray]:
    rest = dict(group)
    levels, scales = rest[PARAMETERS], rest.pop(ROW_SCALES)
    if len(levels.shape) != 2 or scales.shape != levels.shape[:1] or not is_float(scales.dtype):
        raise BadInput(f"{where} is {levels}, so {ROW_SCALES} must be a float a row, not {scales}.")
    log.warning(f"{where} was rounded to int8; it is read as float32, times its {ROW_SCALES}")
    values = ScaledRows(levels.rows(1), scales.rows(1))
    return rest | {PARAMETERS: StoredArray(levels.shape, values.row_type.dtype, lambda _: values)}


class ScaledRows(RowReader):
    """int8 levels times the scale of each row, in float32."""

    def __init__(self, levels: RowReader, scales: RowReader) -> None:
        super().__init__(levels.rows, RowType(np.dtype(np.float32), levels.row_type.shape))
        self.costs = levels.costs
        self._levels = levels
        self._scales = scales

    def read(self, start: int, out: np.ndarray) -> None:
        out[...] = self._levels.slice(start, start + len(out))
        out *= self._scales.slice(start, start + len(out)).astype(np.float32)[:, None]


def check_slot_shape(
    shape: tuple[int, ...], table_shape: tuple[int, ...], what: str, slot: str = ""
) -> None:
    """Given its name, a slot that some optimizer keeps per row may have blocks of columns."""
    in_blocks = shape[:1] == table_shape[:1] and any(
        slot in rule.per_row and rule.takes(slot, shape[1:], table_shape[1])
        for rule in all_rules().values()
    )
    if shape not in (table_shape, table_shape[:1]) and not in_blocks:
        raise BadInput(
            f"{what} has shape {list(shape)}, but must be {list(table_shape)} or "
            f"[{table_shape[0]}] to move with the rows."
        )


def keyed_readers(source: Source) -> dict[str, RowReader]:
    """Every array under the key `<table>/<array>`."""
    return {
        f"{name}/{array}": reader
        for name, table in source.tables.items()
        for array, reader in table.readers.items()
    }
