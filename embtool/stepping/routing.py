"""Gradients in a group: workers read their shares, and send each row to its shard's owner."""

from collections.abc import Callable, Iterator

import numpy as np

from embtool.errors import BadInput
from embtool.gradients.steps import Dense, InputStep, Sparse, Step, table_dtype
from embtool.tables.dtypes import raw_bytes
from embtool.tableset import Draft

_NOTHING = np.empty(0, np.uint8)
_HEADER = np.dtype([("table", "<i8"), ("rows", "<i8"), ("bytes_read", "<i8")])


class Router:
    """The `ps` own the shards, or without any, all processes do.

    is_lazy: whether a table's steps touch only the rows with gradients. If not, every process
    rewrites some of its files, and so gets all of them.
    """

    def __init__(self, draft: Draft, is_lazy: Callable[[str], bool]) -> None:
        self._group = draft.run.group
        self._layout = draft.layout
        self._specs = list(draft.specs.values())
        self._numbers = {spec.name: number for number, spec in enumerate(self._specs)}
        self._is_lazy = is_lazy
        self._rows_read = 0
        self._run = draft.run
        self._bytes_read = 0  # By all workers.

    def steps(self, own: Iterator[InputStep]) -> Iterator[Step]:
        """What this process must step on, given its share of each step.

        Every process sees the same tables in the same order, if only with no rows.
        """
        group = self._group
        while True:
            step = next(own, None) if group.is_chief else None
            shared_as = group.collect(step and step.shared_as)[0]
            if not group.is_chief:
                step = InputStep(()) if shared_as == "" else next(own, None)
            if (step and step.shared_as) != shared_as:
                raise BadInput(
                    f"the gradients of process {group.rank} are not the chief's. Each process "
                    "reads a share, so give all the same ones, on a shared file system."
                )
            if step is None:
                return
            yield self._routed(iter(step), bool(shared_as))

    def gradient_rows(self) -> int:
        return sum(self._group.collect(self._rows_read))

    def _routed(self, items: Iterator[Sparse | Dense], is_shared: bool) -> Step:
        dense: list[Dense] = []
        while True:
            while isinstance(item := next(items, None), Dense):
                if not is_shared and self._group.size > 1:
                    raise BadInput(
                        f"{item.where}: a cluster reads dense gradients from a file only."
                    )
                self._rows_read += item.reader.rows * self._group.is_chief
                dense.append(item)
            self._rows_read += len(item.ids) if item else 0
            if item and self._group.size == 1:  # Nothing to pack or send.
                self._report(item.gradients.nbytes)
                yield item
                continue
            parcels = self._parcels(item) if item else [_NOTHING] * self._group.size
            received = [parcel for parcel in self._group.exchange(parcels) if len(parcel)]
            if not received:
                break
            yield from map(self._unpacked, received)
        yield from dense

    def _report(self, bytes_read: int) -> None:
        self._bytes_read += bytes_read
        self._run.report("updating", self._bytes_read, 0)

    def _parcels(self, piece: Sparse) -> list[np.ndarray]:
        group, number = self._group, self._numbers[piece.table]
        if not self._is_lazy(piece.table):
            return [_packed(number, piece, slice(None))] * group.size
        owners = group.servers or group.size
        shards, _ = self._layout.placement(self._specs[number]).locate(piece.ids)
        ranks = group.size - owners + shards * owners // self._layout.shards
        order = np.argsort(ranks, kind="stable")
        parts = np.split(order, np.searchsorted(ranks[order], np.arange(1, group.size)))
        return [_packed(number, piece, part) for part in parts]

    def _unpacked(self, parcel: np.ndarray) -> Sparse:
        number, rows, bytes_read = parcel[: _HEADER.itemsize].view(_HEADER)[0].item()
        self._report(bytes_read)
        spec, (ids, values) = self._specs[number], np.split(parcel[_HEADER.itemsize :], [8 * rows])
        return Sparse(
            spec.name, ids.view(np.int64), values.view(table_dtype(spec)).reshape(rows, spec.dim)
        )


def _packed(table: int, piece: Sparse, rows: np.ndarray | slice) -> np.ndarray:
    ids = piece.ids[rows]
    parts = (
        np.array([(table, len(ids), piece.gradients.nbytes)], _HEADER),
        ids,
        piece.gradients[rows],
    )
    return np.concatenate([raw_bytes(np.ascontiguousarray(part)) for part in parts])
