"""Batches of records kept in scratch, for input that can be read only once."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from embtool.containers.records import Batch
from embtool.storage.scratch import Scratch

_NUMBERS = "numbers"  # The other columns are named by their positions.


class HeldBatches:
    def __init__(self) -> None:
        self._scratch = Scratch()
        self._held: list[tuple[Batch, int, int]] = []  # Without records; their offset and size.

    def append(self, batch: Batch) -> None:
        data, sink = (
            batch.data.append_column(_NUMBERS, pa.array(batch.numbers)),
            pa.BufferOutputStream(),
        )
        with pa.ipc.new_stream(sink, data.schema) as writer:
            writer.write_batch(data)
        stream = sink.getvalue()
        empty = replace(batch, data=pa.record_batch({}), numbers=batch.numbers[:0].copy())
        self._held.append((empty, self._scratch.append(stream.to_pybytes()), stream.size))

    def __iter__(self) -> Iterator[Batch]:
        for empty, offset, size in self._held:
            data = pa.ipc.open_stream(self._scratch.read(offset, size)).read_next_batch()
            numbers = data.column(_NUMBERS).to_numpy()
            yield replace(empty, data=data.drop_columns(_NUMBERS), numbers=numbers)
