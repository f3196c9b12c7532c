"""Samples of ids, and cutting a stream of them into batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embtool.tables.bounds import INT32_MAX


@dataclass(frozen=True)
class Bags:
    """One feature of some samples: sample i has `ids[offsets[i]:offsets[i + 1]]`.

    Both are integers of 32 or 64 bits. The narrow ones halve the memory that a scan passes over.
    """

    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "Bags":
        offsets = _new_offsets(len(lengths), len(ids))
        np.cumsum(lengths, dtype=offsets.dtype, out=offsets[1:])
        return cls(ids, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def cut(self, start: int, stop: int) -> "Bags":
        if start == 0 and stop == len(self):
            return self
        offsets = self.offsets[start : stop + 1]
        return Bags(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])


def _new_offsets(samples: int, ids: int) -> np.ndarray:
    return np.zeros(samples + 1, np.int32 if ids <= INT32_MAX else np.int64)


Samples = Sequence[Bags]  # A `Bags` for each feature, all of one length.


class Batch(NamedTuple):
    """Batch `number` of a log, from 0. Behind its `real` samples, empty ones fill the last."""

    number: int
    real: int
    samples: Samples


def flattened(cells: Iterable[object]) -> tuple[list[object], np.ndarray]:
    """All the items of the cells, and how many each has. A cell is a list, one item or missing."""
    items: list[object] = []
    lengths = []
    for cell in cells:
        some = cell if isinstance(cell, list) else _as_list(cell)
        items += some
        lengths.append(len(some))
    return items, np.array(lengths, np.int64)


def _as_list(cell: object) -> Sequence[object]:
    if isinstance(cell, int):
        return [cell]
    if hasattr(cell, "__array__"):
        cell = np.asanyarray(cell).tolist()
    if isinstance(cell, list | tuple):
        return cell
    is_missing = cell is None or cell != cell or cell in ("", b"")  # NaN differs from itself.
    return [] if is_missing else [cell]


def without_first(chunks: Iterable[Samples], count: int) -> Iterator[Samples]:
    """The chunks after their first `count` samples."""
    for chunk in chunks:
        length = len(chunk[0])
        if count < length:
            yield [bags.cut(count, length) for bags in chunk]
        count = max(0, count - length)


def in_batches(chunks: Iterable[Samples], size: int, first: int = 0) -> Iterator[Batch]:
    """Batches of `size` samples, numbered from `first`."""
    numbers = itertools.count(first)
    pieces: list[Samples] = []
    held = 0
    for chunk in chunks:
        start, length = 0, len(chunk[0])
        while start < length:
            stop = min(length, start + size - held)
            pieces.append([bags.cut(start, stop) for bags in chunk])
            held, start = held + stop - start, stop
            if held == size:
                yield Batch(next(numbers), size, _joined(pieces))
                pieces, held = [], 0
    if held:
        filler = Bags.of(np.zeros(0, np.int64), np.zeros(size - held, np.int64))
        yield Batch(next(numbers), held, _joined([*pieces, [filler] * len(pieces[0])]))


def _joined(pieces: Sequence[Samples]) -> Samples:
    if len(pieces) == 1:
        return pieces[0]
    return [_joined_bags(feature) for feature in zip(*pieces, strict=True)]


def _joined_bags(pieces: Sequence[Bags]) -> Bags:
    ids = np.concatenate([bags.ids for bags in pieces])
    offsets, done = _new_offsets(sum(map(len, pieces)), len(ids)), 0
    for bags in pieces:
        np.add(bags.offsets, offsets[done], out=offsets[done : done + len(bags.offsets)])
        done += len(bags)
    return Bags(ids, offsets)
