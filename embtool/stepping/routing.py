"""Gradients in a group: workers read their shares, and send each row to its shard's owner."""

import enum
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from embtool.engine.group import NO_BYTES, Group
from embtool.errors import BadInput
from embtool.gradients.steps import Dense, InputStep, Sparse, Step, table_dtype
from embtool.layout.layout import Layout
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import Table

_HEADER = np.dtype([("table", "<i8"), ("rows", "<i8"), ("bytes_read", "<i8")])


class _ReadBy(enum.StrEnum):
    """Who reads the next step."""

    NOBODY = enum.auto()  # There are no more steps.
    CHIEF = enum.auto()  # Its input can only be read whole.
    WORKERS = enum.auto()  # Each reads a share of the same input.


def _reading_of(step: InputStep | None) -> tuple[_ReadBy, str]:
    """Who reads a step, and if the workers do, the fingerprint of its input."""
    if step is None:
        return _ReadBy.NOBODY, ""
    return (_ReadBy.CHIEF, "") if step.fingerprint is None else (_ReadBy.WORKERS, step.fingerprint)


class Router:
    """The `ps` own the shards, or without any, all processes do.

    is_lazy: whether a table's steps touch only the rows with gradients. If not, every process
        rewrites some of its files, and so gets all of its gradients.
    report: is told how many bytes of sparse gradients all workers have read so far.
    """

    def __init__(
        self,
        group: Group,
        layout: Layout,
        specs: Mapping[str, Table],
        is_lazy: Callable[[str], bool],
        report: Callable[[int], None],
    ) -> None:
        self._group = group
        self._layout = layout
        self._specs, self._names = specs, list(specs)
        self._numbers = {name: number for number, name in enumerate(specs)}
        self._is_lazy = is_lazy
        self._report = report
        self._rows_read = 0  # By this process.
        self._bytes_read = 0  # By all workers.

    def steps(self, own: Iterator[InputStep]) -> Iterator[Step]:
        """What this process must step on, given its share of each step.

        Every process sees the same tables in the same order, if only with no rows.
        """
        group = self._group
        while True:
            step = next(own, None) if group.is_chief else None
            read_by, fingerprint = group.collect(_reading_of(step))[0]
            if not group.is_chief and read_by != _ReadBy.CHIEF:
                step = next(own, None)
                if _reading_of(step) != (read_by, fingerprint):
                    raise BadInput(
                        f"the gradients of process {group.rank} are not the chief's. Each process "
                        "reads a share, so give all the same ones, on a shared file system."
                    )
            if read_by == _ReadBy.NOBODY:
                return
            yield self._routed(iter(step or ()), read_by)

    def gradient_rows(self) -> int:
        """How many all processes have read."""
        return sum(self._group.collect(self._rows_read))

    def _routed(self, items: Iterator[Sparse | Dense], read_by: _ReadBy) -> Step:
        group = self._group
        dense: list[Dense] = []
        while True:
            while isinstance(item := next(items, None), Dense):
                if read_by == _ReadBy.CHIEF and group.size > 1:
                    raise BadInput(
                        f"{item.where}: a cluster reads dense gradients from a file only."
                    )
                if group.is_chief:  # Every process has it, but it counts once.
                    self._rows_read += item.reader.rows
                dense.append(item)
            self._rows_read += len(item.ids) if item else 0
            if item and group.size == 1:  # Nothing to pack or send.
                self._count_bytes(item.gradients.nbytes)
                yield item
                continue
            parcels = self._parcels(item) if item else [NO_BYTES] * group.size
            received = [parcel for parcel in group.exchange(parcels) if len(parcel)]
            if not received:
                break
            yield from map(self._unpacked, received)
        yield from dense

    def _count_bytes(self, bytes_read: int) -> None:
        self._bytes_read += bytes_read
        self._report(self._bytes_read)

    def _parcels(self, item: Sparse) -> list[np.ndarray]:
        group, number = self._group, self._numbers[item.table]
        if not self._is_lazy(item.table):
            return [_packed(number, item, slice(None))] * group.size
        owners = group.servers or group.size
        shards, _ = self._layout.placement(self._specs[item.table]).locate(item.ids)
        ranks = group.size - owners + shards * owners // self._layout.shards
        order = np.argsort(ranks, kind="stable")
        parts = np.split(order, np.searchsorted(ranks[order], np.arange(1, group.size)))
        return [_packed(number, item, part) for part in parts]

    def _unpacked(self, parcel: np.ndarray) -> Sparse:
        number, rows, bytes_read = parcel[: _HEADER.itemsize].view(_HEADER)[0].item()
        self._count_bytes(bytes_read)
        spec = self._specs[self._names[number]]
        ids, values = np.split(parcel[_HEADER.itemsize :], [8 * rows])
        gradients = values.view(table_dtype(spec)).reshape(rows, spec.dim)
        return Sparse(spec.name, ids.view(np.int64), gradients)


def _packed(table: int, item: Sparse, rows: np.ndarray | slice) -> np.ndarray:
    ids = item.ids[rows]
    header = np.array([(table, len(ids), item.gradients.nbytes)], _HEADER)
    parts = (header, ids, item.gradients[rows])
    return np.concatenate([raw_bytes(np.ascontiguousarray(part)) for part in parts])
