"""Bags of ids that pool into one row: the gain of each id, forwards and backwards alike."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from embtool.containers.arrays import StoredArray
from embtool.errors import BadInput, unknown
from embtool.gradients.steps import Sparse, checked_gradients
from embtool.tables.dtypes import is_number
from embtool.tables.ids import checked_ids
from embtool.tables.table import Table

COMBINERS = ("sum", "mean", "sqrtn")


def combiner_for(table: Table, asked: str | None) -> str:
    """The one asked for, else the table's own, else `sum`."""
    combiner = table.combiner or "sum" if asked is None else asked
    if combiner not in COMBINERS:
        raise unknown("combiner", combiner, COMBINERS, f"table {table.name!r}")
    return combiner


@dataclass(frozen=True)
class Bags:
    """Checked ids, of which bag k has those from `edges[k]` up to `edges[k + 1]`."""

    ids: np.ndarray
    edges: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def checked(
        cls,
        ids: np.ndarray,
        edges: np.ndarray,
        weights: np.ndarray | None,
        table: Table,
        where: str,
    ) -> "Bags":
        ids = checked_ids(ids, table, where)
        if weights is not None:
            weights = weights.astype(np.float64)
            if (bad := ~np.isfinite(weights)).any():
                cause = "NaN" if np.isnan(weights[bad][0]) else "infinite"
                raise BadInput(
                    f"{where}: table {table.name!r}: the weight of id {ids[bad][0]} is {cause}."
                )
        return cls(ids, edges, weights)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def slice(self, start: int, stop: int) -> "Bags":
        """The bags from `start` up to `stop`."""
        edges = self.edges[start : stop + 1]
        weights = None if self.weights is None else self.weights[edges[0] : edges[-1]]
        return Bags(self.ids[edges[0] : edges[-1]], edges - edges[0], weights)

    def split(self, most: int) -> Iterator["Bags"]:
        """Runs of at most `most` bags, with at most as many ids if they allow."""
        return itertools.starmap(self.slice, runs_of_bags(self.edges, most))

    def entries(self, combiner: str, most: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Some ids at a time, with the bag of each and what its row is multiplied by."""
        bags = np.repeat(np.arange(len(self)), np.diff(self.edges))
        gains = np.ones(len(bags)) if self.weights is None else self.weights
        if combiner != "sum":
            with np.errstate(over="ignore"):
                totals = np.bincount(bags, gains if combiner == "mean" else gains * gains)
            divisors = (totals if combiner == "mean" else np.sqrt(totals))[bags]
            # As in TensorFlow, a bag whose weights come to zero pools to zero.
            gains = np.divide(gains, divisors, out=np.zeros(len(bags)), where=divisors != 0)
        for start in range(0, max(1, len(bags)), most):
            some = slice(start, start + most)
            yield self.ids[some], bags[some], gains[some]

    def spread(
        self, gradients: np.ndarray, table: Table, combiner: str | None, most: int, where: str
    ) -> Iterator[Sparse]:
        """From a gradient row for each bag to one for each id."""
        for ids, bags, gains in self.entries(combiner_for(table, combiner), most):
            rows = checked_gradients(gradients.take(bags, axis=0), ids, table, where)
            if (gains != 1).any():
                with np.errstate(over="ignore", invalid="ignore"):
                    rows *= gains.astype(rows.dtype)[:, None]
                checked_gradients(rows, ids, table, where)
            yield Sparse(table.name, ids, rows)


def runs_of_bags(edges: np.ndarray, most: int) -> Iterator[tuple[int, int]]:
    """The `(start, stop)` of each run of bags. There is at least one, perhaps empty."""
    start, count = 0, len(edges) - 1
    while True:
        fitting = int(np.searchsorted(edges, edges[start] + most, side="right")) - 1
        stop = min(max(start + 1, fitting), start + most, count)
        yield start, stop
        if stop == count:
            return
        start = stop


class StoredBags:
    """The arrays `ids`, `offsets` and perhaps `weights`, for one step or with a row for each.

    `offsets` says where each of `count` bags starts, and may add where the last one ends.
    """

    def __init__(
        self, arrays: Mapping[str, StoredArray], count: int, table: Table, where: str
    ) -> None:
        ids, offsets, weights = arrays["ids"], arrays["offsets"], arrays.get("weights")
        prefix, lead = f"{where}: table {table.name!r}:", ids.shape[:-1]
        if offsets.dtype.kind not in "iu" or offsets.shape not in (
            (*lead, count),
            (*lead, count + 1),
        ):
            raise BadInput(
                f"{prefix} offsets is {offsets}, but {count} bags need integers "
                f"{[*lead, count]} or {[*lead, count + 1]}."
            )
        if weights and (weights.shape != ids.shape or not is_number(weights.dtype)):
            raise BadInput(f"{prefix} weights is {weights}, but needs numbers {list(ids.shape)}.")
        self._table = table
        self._count = count
        self._length = ids.shape[-1]
        self._width = offsets.shape[-1]
        # The steps of one array are equally long, so shorter ones have to be padded.
        self._may_be_padded = bool(lead)
        self._ids, self._offsets = ids.rows(len(ids.shape)), offsets.rows(len(ids.shape))
        self._weights = weights.rows(len(ids.shape)) if weights else None

    def batches(self, step: int, most: int, where: str) -> Iterator[tuple[int, Bags]]:
        """Whole bags, at most `most` with as many ids if they allow, and the first's number."""
        for first in range(0, max(1, self._count), most):
            edges = self._edges(step, first, min(first + most, self._count), where)
            for start, stop in runs_of_bags(edges, most):
                yield first + start, self._bags(step, edges[start : stop + 1], where)

    def _bags(self, step: int, edges: np.ndarray, where: str) -> Bags:
        start, stop = (step * self._length + int(edge) for edge in edges[[0, -1]])
        weights = self._weights.slice(start, stop) if self._weights else None
        ids = self._ids.slice(start, stop)
        return Bags.checked(ids, edges - edges[0], weights, self._table, where)

    def _edges(self, step: int, first: int, stop: int, where: str) -> np.ndarray:
        base = step * self._width
        edges = self._offsets.slice(base + first, base + min(stop + 1, self._width))
        edges = edges.astype(np.int64)
        if stop == self._width:
            edges = np.append(edges, self._length)
        ends_early = stop == self._count and edges[-1] < self._length and not self._may_be_padded
        if first == 0 and edges[0] != 0:
            cause = f"start at {edges[0]}"
        elif edges.max() > self._length or ends_early:
            cause = f"end at {edges.max()}"
        elif len(falls := np.flatnonzero(edges[1:] < edges[:-1])):
            cause = f"fall from {edges[falls[0]]} to {edges[falls[0] + 1]}"
        else:
            return edges
        raise BadInput(
            f"{where}: table {self._table.name!r}: the offsets {cause}, but must rise from 0 "
            f"to the number of ids, {self._length}."
        )
