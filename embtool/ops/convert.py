"""Changing what is written out: without slots, or in another dtype."""

from typing import TYPE_CHECKING, Any

from embtool.core.dtypes import FLOATS, dtype_named, is_float
from embtool.core.errors import unknown
from embtool.core.tables import PARAMETERS, RowType
from embtool.engine.rows import ConvertedRows, RowReader
from embtool.engine.run import Run
from embtool.engine.source import Source, SourceTable

if TYPE_CHECKING:
    from embtool.formats.interface import Format


def without_slots(table: SourceTable) -> SourceTable:
    return table.with_readers({PARAMETERS: table.readers[PARAMETERS]}).with_spec(optimizer=None)


class Conversion:
    """`source` is the one given, with its parameters in `dtype` if there is one."""

    def __init__(self, source: Source, dtype: str | None, format: "Format") -> None:
        tables = source.tables.values()
        self.source = (
            source.with_tables(_with_dtype(item, dtype) for item in tables) if dtype else source
        )

    def report(self, run: Run) -> dict[str, Any]:
        """What to tell the user once the rows are written."""
        return {}


def _with_dtype(table: SourceTable, name: str) -> SourceTable:
    """Parameters take the dtype. A slot takes it only where that loses nothing."""
    if name not in FLOATS:
        raise unknown("dtype", name, FLOATS)
    dtype = dtype_named(name)

    def converted(array: str, reader: RowReader) -> RowReader:
        own = reader.row_type
        widens = is_float(own.dtype) and own.dtype.itemsize < dtype.itemsize
        if own.dtype == dtype or not (array == PARAMETERS or widens):
            return reader
        return ConvertedRows(reader, RowType(dtype, own.shape), lambda rows: rows.astype(dtype))

    return table.with_readers(
        {array: converted(array, item) for array, item in table.readers.items()}
    )
