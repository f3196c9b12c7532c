"""A table as CSV or TSV: a line for each row, with its id or key and a column for each value."""

from collections.abc import Mapping, Sequence

import numpy as np

from embtool.containers.kinds import Kind
from embtool.containers.spreadsheets import guard
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.interface import Destination
from embtool.formats.records import record_format
from embtool.formats.records.encoding import RowWriter, is_named, text_lines
from embtool.tables.table import PARAMETERS

VALUE_PREFIX = f"{PARAMETERS}_"


class _Writer(RowWriter):
    format = "csv"
    separator = ","

    def write_header(self) -> None:
        dtype = "" if self.spec.dtype == np.float32 else f":{self.spec.dtype.name}"
        names = (f"{VALUE_PREFIX}{number}{dtype}" for number in range(self.spec.dim))
        label = "key" if self.table.keys else "id"
        self.stream.write(f"{self.separator.join([label, *names])}\n".encode())

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        self.check_one_line(keys or ())
        labels = map(_cell, keys) if keys else map(str, ids)
        self.stream.write(text_lines(labels, arrays[PARAMETERS], self.separator))


def _cell(key: str) -> str:
    return '"' + guard(key).replace('"', '""') + '"'


class TabWriter(_Writer):
    format = "tsv"
    separator = "\t"


def _write(source: Source, destination: Destination) -> Sink:
    return (TabWriter if is_named(destination, ".tsv") else _Writer)(source, destination)


FORMAT = record_format("csv", {Kind.DELIMITED}, _write, [".csv"])
