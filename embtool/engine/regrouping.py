"""Two passes, for blocks whose rows are scattered all over the source.

The first reads the source in its own order, and writes each stretch as a temporary object whose
rows are sorted by the block that wants them. A block then reads one range of each object.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from embtool.engine.group import Group
from embtool.engine.move import Task
from embtool.engine.ordering import Route
from embtool.engine.plan import Transfer
from embtool.errors import SystemFailure
from embtool.layout.placement import Block
from embtool.rows.readers import RowReader
from embtool.rows.sharded import as_items
from embtool.storage.location import Location
from embtool.storage.threads import concurrently
from embtool.tables.dtypes import raw_bytes
from embtool.tables.ids import sorted_with_order, spans, starts_of_runs
from embtool.units import ceil_div

_Range = tuple[int, int, int, int, str]  # The object, its rows, a first row, a count and a hash.


class RegroupedRows(RowReader):
    """A route's rows by way of the objects `prefix-N`. It reads only the route's own blocks."""

    def __init__(self, route: Route, prefix: Location) -> None:
        assert route.first_pass is not None
        super().__init__(route.reader.rows, route.reader.row_type)
        self.costs = prefix.store.costs
        self.source = route.reader
        self._route = route
        self._tiling = route.first_pass
        self._prefix = prefix
        self._block_rows = route.files.block_rows(route.transfer)
        self._written: list[tuple[int, _Range]] = []  # By this process, with the block's number.
        self._ranges: defaultdict[int, list[_Range]] = defaultdict(list)

    @functools.cached_property
    def _column_of_shard(self) -> np.ndarray:
        """-1 for the shards that are not wanted."""
        columns = np.full(self._route.transfer.placement.shards, -1)
        for number, shards in enumerate(self._route.files.all_columns(self._route.stack)):
            columns[np.array(shards)] = number
        return columns

    def _block_numbers(self, ids: np.ndarray) -> np.ndarray:
        placement = self._route.transfer.placement
        shards, rows = placement.locate(ids)
        bands = ceil_div(placement.longest_shard, self._block_rows)
        return self._column_of_shard[shards] * bands + rows // self._block_rows

    def _object_numbers(self, ids: np.ndarray) -> np.ndarray:
        tiling = self._tiling
        shards, rows = tiling.placement.locate(ids)
        bands = ceil_div(tiling.placement.longest_shard, tiling.rows)
        return shards // tiling.shards * bands + rows // tiling.rows

    def _object(self, number: int) -> Location:
        return self._prefix.with_name(f"{self._prefix.name}-{number}")

    def first_pass(self) -> Iterator[Task]:
        transfer = Transfer([self.source], self._write, self._tiling.placement)
        return (Task(transfer, block) for block in self._tiling.blocks(self._tiling.all_shards))

    def _write(self, block: Block, values: list[np.ndarray]) -> None:
        ids = block.ids()
        numbers = self._block_numbers(ids)
        wanted = np.flatnonzero(numbers >= 0)
        if not len(wanted):
            return
        numbers, order = sorted_with_order(numbers[wanted])
        order, own = wanted[order], int(self._object_numbers(ids[:1])[0])
        row_bytes, path = self.row_type.nbytes, self._object(own)
        upload = path.create(len(order) * row_bytes)
        for start, stop in spans(starts_of_runs(numbers)):
            data = raw_bytes(values[0].take(order[start:stop], axis=0))
            found = own, len(order), start, stop - start, xxhash.xxh3_64_hexdigest(data)
            self._written.append((int(numbers[start]), found))
            upload.write(start * row_bytes, data)
        path.sync()

    def share_ranges(self, group: Group) -> None:
        """Learn what every process has written, once the first pass is over."""
        for number, found in sorted(itertools.chain(*group.collect(self._written))):
            self._ranges[number].append(found)
        self._written = []

    def read(self, start: int, out: np.ndarray) -> None:
        self.gather(np.arange(start, start + len(out)), out)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        ranges = self._ranges[int(self._block_numbers(ids[:1])[0])]
        objects, order = sorted_with_order(self._object_numbers(ids))
        runs = list(spans(starts_of_runs(objects)))
        expected = [(int(objects[start]), stop - start) for start, stop in runs]
        assert expected == [(number, count) for number, _, _, count, _ in ranges]
        row_bytes = self.row_type.nbytes

        def read(item: tuple[tuple[int, int], _Range]) -> None:
            (start, stop), (number, size, first, count, digest) = item
            path, rows = self._object(number), self.row_type.empty(count)
            blob = path.store.open(path.key, size * row_bytes, None)
            blob.read_into(first * row_bytes, raw_bytes(rows))
            if xxhash.xxh3_64_hexdigest(raw_bytes(rows)) != digest:
                raise SystemFailure(f"the temporary object {path} has changed. Run this again.")
            as_items(out)[order[start:stop]] = as_items(rows)

        concurrently(self.costs, read, zip(runs, ranges, strict=True))


def first_pass(readers: Sequence[RegroupedRows], group: Group) -> list[Task]:
    """This process's tasks. Tables that share compressed chunks use up one chunk at a time."""
    sharing: defaultdict[object, list[Task]] = defaultdict(list)
    for reader in readers:
        sharing[reader.source.unpacks or reader] += reader.first_pass()
    tasks = [
        task
        for some in sharing.values()
        for task in sorted(some, key=lambda task: task.block.shards[0])
    ]
    own = group.share(len(tasks))  # Consecutive, so that few chunks are decoded twice.
    return tasks[own.start : own.stop]
