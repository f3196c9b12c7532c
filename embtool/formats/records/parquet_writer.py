"""Writing Parquet. It has no bfloat16, so that is widened, and narrowed again when read."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.arrays.details import details_text
from embtool.formats.interface import Destination
from embtool.formats.records.encoding import DETAILS, ID, KEY, RowWriter
from embtool.tables.dtypes import bits


class ParquetWriter(RowWriter):
    format = "parquet"
    holds_slots = True
    piece_values = 1 << 21  # Each piece is a row group.

    def __init__(self, source: Source, destination: Destination) -> None:
        super().__init__(source, destination)
        self.nbytes = self.spec.nbytes
        if clashes := [slot for slot in self.spec.slots if slot in (ID, KEY)]:
            raise BadInput(
                f"table {self.spec.name!r} has a slot named {clashes[0]!r}, which collides with "
                "a column of Parquet's. Pass --no-slots."
            )

    def write_header(self) -> None:
        empty = {name: row.empty(0) for name, row in self.spec.arrays.items()}
        schema = _records(range(0), [] if self.table.keys else None, empty).schema
        schema = schema.with_metadata({DETAILS: details_text(self.spec)})
        writer = pq.ParquetWriter(
            self.stream, schema, use_dictionary=False, write_page_checksum=True
        )
        self._writer = self.open_parts.enter_context(writer)

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        self._writer.write_table(_records(ids, keys, arrays))


def _records(ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]) -> pa.Table:
    columns = {ID: pa.array(np.arange(ids.start, ids.stop))}
    if keys is not None:
        columns[KEY] = pa.array(keys, pa.string())
    return pa.table(columns | {name: _column(values) for name, values in arrays.items()})


def _column(values: np.ndarray) -> pa.Array:
    if values.dtype.name == "bfloat16":
        values = (bits(values).astype(np.uint32) << 16).view(np.float32)
    flat = pa.array(values.reshape(-1))
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
