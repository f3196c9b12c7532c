"""Lists of keys too long for memory: reading one in batches, finding a repeat, and matching two.

A batch has at most `KEY_BATCH` keys, and ends with the key that takes its text to `CHUNK_BYTES`.
Keys are compared by 128-bit hashes. Among a billion keys, two share one with odds of 1 in 10^20.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from embtool.rows.readers import FileRows, RowReader
from embtool.rows.sorting.reorder import BUCKETS, NO_ROW, Buckets, Moves, Spool
from embtool.storage.blobs import CHUNK_BYTES
from embtool.storage.scratch import Scratch
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import BYTE, ID

KEY_BATCH = 1 << 16
BYTE_ORDER_MARK = "\ufeff"  # Joining files leaves one in front of a key.
_ENTRY = np.dtype([("high", np.uint64), ("low", np.uint64), ("id", np.int64)])


def unpadded(key: str) -> str:
    """A key without the white space around it, and without byte-order marks."""
    return key.replace(BYTE_ORDER_MARK, "").strip()


def has_padding(keys: Sequence[str]) -> bool:
    """Whether `unpadded` would change any of the keys."""
    return list(map(str.strip, keys)) != list(keys) or BYTE_ORDER_MARK in "".join(keys)


def next_batch(keys: Iterator[str], most: int = KEY_BATCH) -> list[str]:
    """Take up to `most` keys, or fewer if they are long. The batch is empty only at their end."""
    batch, size = [], 0
    for key in itertools.islice(keys, most):
        batch.append(key)
        size += len(key)
        if size >= CHUNK_BYTES:
            break
    return batch


def in_batches(keys: Iterable[str]) -> Iterator[list[str]]:
    """Yield the keys in batches of bounded size."""
    rest = iter(keys)
    while batch := next_batch(rest):
        yield batch


def decode_batches(ends: RowReader, text: RowReader) -> Iterator[list[str]]:
    """Yield keys in batches of bounded size, from their UTF-8 text and where each one ends."""
    start = 0
    for chunk in ends.chunks(KEY_BATCH):
        edges = np.append(start, chunk)
        for first, stop in spans(starts_of_runs((edges[:-1] - start) // CHUNK_BYTES)):
            data = text.slice(int(edges[first]), int(edges[stop])).tobytes()
            yield _decode(data, edges[first : stop + 1] - edges[first])
        start = int(edges[-1])


class KeyText:
    """Keys in scratch, in id order."""

    def __init__(self, batches: Iterable[Sequence[str]] = ()) -> None:
        self._text, self._ends = Scratch(), Spool(ID)
        for batch in batches:
            self.append(batch)

    def __len__(self) -> int:
        return self._ends.rows

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.batches())

    def append(self, keys: Sequence[str]) -> None:
        self._append_encoded(list(map(str.encode, keys)))

    def extend(self, keys: "KeyText") -> None:
        for batch in keys.batches():
            self.append(batch)

    def _append_encoded(self, keys: list[bytes]) -> None:
        sizes = np.fromiter(map(len, keys), np.int64)
        self._ends.append(self._text.append(b"".join(keys)) + sizes.cumsum())

    def readers(self) -> tuple[RowReader, RowReader]:
        """The offset at which each key ends, and the UTF-8 text of all keys."""
        return self._ends.reader(), FileRows(self._text, 0, self._text.size, BYTE)

    def batches(self) -> Iterator[list[str]]:
        return decode_batches(*self.readers())

    def take(self, ids: np.ndarray) -> list[str]:
        """The keys of distinct ids, in the order given."""
        starts, sizes = self._extents(ids)
        data = bytearray(int(sizes.sum()))
        self._text.read_extents(starts.tolist(), sizes.tolist(), memoryview(data))
        return _decode(data, np.append(0, sizes.cumsum()))

    def take_in_batches(self, ids: RowReader) -> Iterator[list[str]]:
        """The keys of distinct ids, in the order given and in batches of bounded size."""
        for chunk in ids.chunks(KEY_BATCH):
            _, sizes = self._extents(chunk)
            for first, stop in spans(starts_of_runs((sizes.cumsum() - sizes) // CHUNK_BYTES)):
                yield self.take(chunk[first:stop])

    def _extents(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the text of each of these keys starts, and its size."""
        order, ends = np.argsort(ids), self._ends.reader()
        not_first = order[ids[order] > 0]
        starts, stops = np.zeros((2, len(ids)), np.int64)
        starts[not_first], stops[order] = ends.take(ids[not_first] - 1), ends.take(ids[order])
        return starts, stops - starts

    def key_at(self, id: int) -> str:
        return self.take(np.array([id]))[0]


class KeyList(KeyText):
    """Keys in scratch with their hashes, by which they can be compared."""

    def __init__(self, batches: Iterable[Sequence[str]] = ()) -> None:
        self._entries = Buckets(_ENTRY)
        self._hash = xxhash.xxh3_128()
        self._has_padded_keys = False
        super().__init__(batches)

    @property
    def digest(self) -> str:
        """A hash of all the keys and their order."""
        return self._hash.hexdigest()

    def append(self, keys: Sequence[str]) -> None:
        encoded = list(map(str.encode, keys))
        hashes = b"".join(map(xxhash.xxh3_128_digest, encoded))
        entries = np.empty(len(keys), _ENTRY)
        entries["high"], entries["low"] = np.frombuffer(hashes, np.uint64).reshape(-1, 2).T
        entries["id"] = np.arange(len(self), len(self) + len(keys))
        self._entries.add(entries, entries["low"] % BUCKETS)
        self._hash.update(hashes)
        self._has_padded_keys |= has_padding(keys)
        self._append_encoded(encoded)

    def first_repeat(self) -> tuple[str, int, int] | None:
        """The first key that comes again, with its two ids."""
        repeats = []
        for bucket in self._entries.with_at_least(2):
            earlier, later = _equal_pairs(self._entries.read(bucket))
            if len(later):
                repeats.append((int(later.min()), int(earlier[later.argmin()])))
        if not repeats:
            return None
        second, first = min(repeats)
        return self.key_at(first), first, second

    def first_occurrences(self) -> RowReader:
        """The ids of the keys that no earlier one equals."""
        kept, start = Spool(ID), 0
        for is_repeat in self._repeats():
            kept.append(start + np.flatnonzero(~is_repeat))
            start += len(is_repeat)
        return kept.reader()

    def without_repeats(self) -> "KeyList":
        """Each key once, where it first comes."""
        if not self.first_repeat():
            return self
        return KeyList(self.take_in_batches(self.first_occurrences()))

    def with_repeats_renamed(self) -> "KeyList":
        """The same keys, but a repeat has `#` and its id added, until no two are equal."""
        repeats = itertools.chain.from_iterable(self._repeats())
        pairs = enumerate(zip(self, repeats, strict=True))
        keys = KeyList(in_batches(f"{key}#{id}" if again else key for id, (key, again) in pairs))
        return keys.with_repeats_renamed() if keys.first_repeat() else keys

    def _repeats(self) -> Iterator[np.ndarray]:
        """Whether each key equals an earlier one, some keys at a time."""
        moves = Moves(len(self))
        for bucket in self._entries.with_at_least(2):
            earlier, later = _equal_pairs(self._entries.read(bucket))
            moves.add(later, earlier)
        return (chunk != NO_ROW for chunk in moves.origins().chunks(KEY_BATCH))

    def origins_in(self, old: "KeyList") -> tuple[RowReader, int]:
        """Each key's id in `old`, or `NO_ROW`, and how many have one. `old` has no repeats."""
        moves, kept = Moves(len(self)), 0
        for bucket in self._entries.with_at_least(1):
            theirs = old._entries.read(bucket)
            both = np.concatenate([theirs, self._entries.read(bucket)])
            order = np.lexsort((both["low"], both["high"]))
            is_first = starts_of_runs(both["high"][order]) | starts_of_runs(both["low"][order])
            firsts = order[is_first][is_first.cumsum() - 1]  # The earliest with each one's key.
            found = (order >= len(theirs)) & (firsts < len(theirs))
            moves.add(both["id"][order[found]], both["id"][firsts[found]])
            kept += int(found.sum())
        return moves.origins(), kept

    def respaced_from(self, old: "KeyList") -> tuple[str, str] | None:
        """A key only in `old` and one only here that are equal once `unpadded`."""
        if not (self._has_padded_keys or old._has_padded_keys):
            return None
        dropped, added = old.without(self), self.without(old)
        trimmed = KeyList(in_batches(map(unpadded, itertools.chain(dropped, added))))
        for bucket in trimmed._entries.with_at_least(2):
            earlier, later = _equal_pairs(trimmed._entries.read(bucket))
            across = np.flatnonzero((earlier < len(dropped)) & (later >= len(dropped)))
            if len(across):
                pair = across[0]
                return dropped.key_at(earlier[pair]), added.key_at(later[pair] - len(dropped))
        return None

    def without(self, other: "KeyList") -> KeyText:
        """The keys that `other` lacks."""
        origins, _ = self.origins_in(other)
        masks = ((chunk == NO_ROW).tolist() for chunk in origins.chunks(KEY_BATCH))
        return KeyText(in_batches(itertools.compress(self, itertools.chain.from_iterable(masks))))


def _decode(data: bytes | bytearray, edges: np.ndarray) -> list[str]:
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
