"""Batches of records kept in scratch, to be read later."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from embtool.containers.records import Batch
from embtool.storage.blobs import Blob, appender
from embtool.storage.scratch import Scratch

_NUMBERS = "numbers"  # The other columns are named by their positions.


def hold(batches: Iterable[pa.RecordBatch], scratch: Scratch) -> Blob:
    """Append at least one batch, all of one schema. Nobody else may append meanwhile."""
    start, batches = scratch.size, iter(batches)
    first = next(batches)
    with pa.ipc.new_stream(appender(lambda _, data: scratch.append(data)), first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
    return scratch.part(start, scratch.size - start)


def read_held(held: Blob) -> Iterator[pa.RecordBatch]:
    return iter(pa.ipc.open_stream(held.stream()))


class HeldBatches:
    """For input that can be read only once."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._held: list[tuple[Batch, Blob]] = []  # A batch without its records, and those.

    def append(self, batch: Batch) -> None:
        data = batch.data.append_column(_NUMBERS, pa.array(batch.numbers))
        empty = replace(batch, data=pa.record_batch({}), numbers=batch.numbers[:0].copy())
        self._held.append((empty, hold([data], self._scratch)))

    def __iter__(self) -> Iterator[Batch]:
        for empty, held in self._held:
            (data,) = read_held(held)
            numbers = data.column(_NUMBERS).to_numpy()
            yield replace(empty, data=data.drop_columns(_NUMBERS), numbers=numbers)
