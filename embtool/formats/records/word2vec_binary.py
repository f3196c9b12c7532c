"""word2vec's binary form: a line `ROWS DIM`, then each key, a space and its float32 values."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from embtool.containers.kinds import Kind
from embtool.engine.source import Source
from embtool.formats.interface import Destination
from embtool.formats.records import record_format
from embtool.formats.records.encoding import SpacedWriter
from embtool.tables.table import PARAMETERS

CONTROL = re.compile("[\0-\x1f]")
VALUE = np.dtype("<f4")


class Writer(SpacedWriter):
    format = "word2vec-binary"

    def __init__(self, source: Source, destination: Destination) -> None:
        super().__init__(source, destination)
        self.nbytes = self.spec.rows * (self.spec.dim + 2) * VALUE.itemsize

    def write_header(self) -> None:
        self.stream.write(b"%d %d\n" % (self.spec.rows, self.spec.dim))

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        for key in keys or ():
            if " " in key or CONTROL.search(key):
                raise self.refuse_key(key, "which has a space or a control character")
        labels = (f"{label} ".encode() for label in keys or ids)
        rows = map(np.ndarray.tobytes, arrays[PARAMETERS].astype(VALUE))
        parts = zip(labels, rows, itertools.repeat(b"\n"))
        self.stream.write(b"".join(itertools.chain.from_iterable(parts)))


FORMAT = record_format("word2vec-binary", {Kind.WORD2VEC_BINARY}, Writer, [".bin"])
