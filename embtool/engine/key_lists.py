"""Lists of keys too long for memory: finding a repeat in one, and matching two.

Keys are compared by 128-bit hashes. Among a billion keys, two share one with odds of 1 in 10^20.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from embtool.core.ids import starts_of_runs
from embtool.engine.reorder import BUCKETS, ID, Buckets, Moves, Spool
from embtool.engine.rows import RowReader
from embtool.storage.files import CHUNK_BYTES, Scratch

KEY_BATCH = 1 << 16
_FEW_KEYS = 64
_ENTRY = np.dtype([("high", np.uint64), ("low", np.uint64), ("id", np.int64)])


def in_batches(keys: Iterable[str]) -> Iterator[list[str]]:
    """Batches of modest size, however long the keys."""
    rest = iter(keys)
    while batch := list(itertools.islice(rest, _FEW_KEYS)):
        size = sum(map(len, batch))
        while len(batch) < KEY_BATCH and size < CHUNK_BYTES:
            if not (more := list(itertools.islice(rest, _FEW_KEYS))):
                break
            batch += more
            size += sum(map(len, more))
        yield batch


class KeyList:
    """Keys in scratch, in id order. `digest` stands for the whole list."""

    def __init__(self, batches: Iterable[Sequence[str]] = ()) -> None:
        self._text, self._edges = Scratch(), Spool(ID)
        self._edges.append(np.zeros(1, np.int64))
        self._entries = Buckets(_ENTRY)
        self._hash = xxhash.xxh3_128()
        self._batch_edges = [0]
        for batch in batches:
            self.append(batch)

    def __len__(self) -> int:
        return self._edges.rows - 1

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def append(self, keys: Sequence[str]) -> None:
        encoded = list(map(str.encode, keys))
        hashes = b"".join(map(xxhash.xxh3_128_digest, encoded))
        entries = np.empty(len(keys), _ENTRY)
        entries["high"], entries["low"] = np.frombuffer(hashes, np.uint64).reshape(-1, 2).T
        entries["id"] = np.arange(len(self), len(self) + len(keys))
        self._entries.add(entries, entries["low"] % BUCKETS)
        self._hash.update(hashes)
        start = self._text.append(b"".join(encoded))
        self._edges.append(start + np.fromiter(map(len, encoded), np.int64).cumsum())
        self._batch_edges.append(len(self))

    def batches(self) -> Iterator[list[str]]:
        for start, stop in itertools.pairwise(self._batch_edges):
            edges = self._edges.reader().slice(start, stop + 1)
            data = self._text.read(int(edges[0]), int(edges[-1] - edges[0]))
            yield _cut(data, edges - edges[0])

    def take(self, ids: np.ndarray) -> list[str]:
        """The keys of distinct ids, in the order given."""
        order, edges = np.argsort(ids), self._edges.reader()
        starts, stops = np.empty((2, len(ids)), np.int64)
        starts[order], stops[order] = edges.take(ids[order]), edges.take(ids[order] + 1)
        sizes = stops - starts
        data = bytearray(int(sizes.sum()))
        self._text.read_extents(starts.tolist(), sizes.tolist(), memoryview(data))
        return _cut(data, np.append(0, sizes.cumsum()))

    def first_repeat(self) -> tuple[str, int, int] | None:
        """The first key that comes again, with its two ids."""
        repeats = []
        for bucket in self._entries.with_at_least(2):
            earlier, later = _equal_pairs(self._entries.heap(bucket))
            if len(later):
                repeats.append((int(later.min()), int(earlier[later.argmin()])))
        if not repeats:
            return None
        second, first = min(repeats)
        return self.take(np.array([first]))[0], first, second

    def origins_in(self, old: "KeyList") -> tuple[RowReader, int]:
        """Each key's id in `old`, or `NO_ROW`, and how many have one. Neither list has repeats."""
        moves, kept = Moves(len(self)), 0
        for bucket in self._entries.with_at_least(1):
            both = np.concatenate([old._entries.heap(bucket), self._entries.heap(bucket)])
            there, here = _equal_pairs(both)
            moves.add(here, there)
            kept += len(here)
        return moves.origins(), kept


def _cut(data: bytearray, edges: np.ndarray) -> list[str]:
    bounds = itertools.pairwise(edges.tolist())
    if data.isascii():
        text = data.decode()
        return [text[low:high] for low, high in bounds]
    return [data[low:high].decode() for low, high in bounds]


def _equal_pairs(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids of entries with the same key: the earlier of each pair, and the later."""
    entries = entries[np.lexsort((entries["low"], entries["high"]))]
    again = np.flatnonzero(~(starts_of_runs(entries["high"]) | starts_of_runs(entries["low"])))
    return entries["id"][again - 1], entries["id"][again]
