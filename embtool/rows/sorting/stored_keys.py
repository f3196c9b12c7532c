"""Keys in storage, of which a few can be read without the rest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import decode_batches
from embtool.storage.blobs import CHUNK_BYTES
from embtool.tables.ids import spans, starts_of_runs


@dataclass(frozen=True)
class StoredKeys:
    """A table's keys. Calling it streams them in id order, in batches of bounded size.

    parts: opens each run of keys in turn: the offset at which each ends, and their UTF-8 text.
    """

    parts: Callable[[], Iterable[tuple[RowReader, RowReader]]]

    def __call__(self) -> Iterator[list[str]]:
        for ends, text in self.parts():
            yield from decode_batches(ends, text)

    def take(self, ids: np.ndarray) -> Iterator[list[str]]:
        """The keys of `ids`, which are sorted and distinct, in batches."""
        first = 0
        for ends, text in self.parts():
            low, high = np.searchsorted(ids, [first, first + ends.rows])
            if low < high:
                yield from _take(ends, text, ids[low:high] - first)
            first += ends.rows


def _take(ends: RowReader, text: RowReader, ids: np.ndarray) -> Iterator[list[str]]:
    starts, stops = np.zeros(len(ids), np.int64), ends.take(ids)
    starts[ids > 0] = ends.take(ids[ids > 0] - 1)
    # Keys that lie close together are read as one slice of the text.
    apart = np.append(True, starts[1:] - stops[:-1] > text.costs.gap_bytes)
    for low, high in spans(apart | starts_of_runs(starts // CHUNK_BYTES)):
        offset = int(starts[low])
        data = text.slice(offset, int(stops[high - 1])).tobytes()
        bounds = zip(
            (starts[low:high] - offset).tolist(), (stops[low:high] - offset).tolist(), strict=True
        )
        yield [data[start:stop].decode() for start, stop in bounds]
