"""A table's base: one file for each host, with that host's shards back to back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Plan, Transfer
from embtool.engine.run import Run
from embtool.engine.sink import Sink
from embtool.engine.source import Recipe
from embtool.layout.layout import Layout
from embtool.layout.placement import Block, Index
from embtool.rows.readers import RowReader
from embtool.rows.sharded import ShardedRows, write_slabs
from embtool.storage.location import Location
from embtool.storage.threads import concurrently
from embtool.tableset.checksums import CHECKSUM, CheckedRows, Dataset, Placed
from embtool.tableset.datafile import Blank, NewFile
from embtool.tableset.files import SetFiles
from embtool.tableset.manifest import Batch, FileRecord, StoredTable, file_name

_FILE_OVERHEAD, _DATASET_OVERHEAD = 4096, 1024  # HDF5's metadata, roughly.


def host_dataset(table: StoredTable, array: str, layout: Layout, host: int) -> Dataset:
    shards = layout.host_shards(host)
    rows = layout.placement(table.base_spec).shard_rows(np.arange(shards.start, shards.stop))
    name = f"tables/{table.id}/{array}"
    return Dataset(name, table.spec.arrays[array], tuple(rows.tolist()), table.block_rows)


def _position(table: StoredTable, array: str) -> int:
    """Of an array's dataset in the index of each host's file."""
    return table.first_dataset + list(table.spec.arrays).index(array)


@dataclass(frozen=True, eq=False)
class BaseArray:
    """One array of a table's base."""

    files: SetFiles
    layout: Layout
    table: StoredTable
    array: str

    def reader(self) -> RowReader:
        placement = self.layout.placement(self.table.base_spec)
        per_host = self.layout.shards_per_host

        def where(shard: Index) -> tuple[Index, Index]:
            host = shard // per_host
            return host, placement.rows_before(shard) - placement.rows_before(host * per_host)

        row_type = self.table.spec.arrays[self.array]
        costs = self.files.root.store.costs
        return ShardedRows(placement, row_type, where, self.on_host, costs=costs)

    def on_host(self, host: int) -> CheckedRows:
        table = self.table
        dataset = host_dataset(table, self.array, self.layout, host)

        def ids_between(start: int, stop: int) -> tuple[int, int]:
            shards, edges = self.layout.host_shards(host), np.cumsum([0, *dataset.segments])
            lows, highs = (
                np.clip(start, edges[:-1], edges[1:]),
                np.clip(stop, edges[:-1], edges[1:]),
            )
            hit = np.flatnonzero(lows < highs)
            placement = self.layout.placement(table.base_spec)
            id_at = functools.partial(placement.id_at, shards.start + hit)
            firsts, lasts = id_at(lows[hit] - edges[hit]), id_at(highs[hit] - 1 - edges[hit])
            return int(firsts.min()), int(lasts.max())

        position = _position(table, self.array)
        file = self.files.file(table.base, host)
        return file.rows(position, dataset, table.spec.name, ids_between)


class HostFiles(Sink):
    """Writes a new base for some tables. `batch` describes it once it is finished."""

    divisible = resumable = True
    batch: Batch

    def __init__(
        self,
        files: SetFiles,
        layout: Layout,
        tables: Sequence[StoredTable],
        recipes: Sequence[Sequence[Recipe]],
        seed: str,
    ) -> None:
        self._set_files = files
        self._layout = layout
        self._tables = tables
        self._seed = seed
        self._new: dict[int, NewFile] = {}
        self.files = layout.hosts
        self.nbytes = layout.hosts * _FILE_OVERHEAD + sum(map(self._size, tables))
        self._costs = files.root.store.costs
        pairs = list(zip(tables, recipes, strict=True))
        if self._costs.part_bytes:
            # HDF5 puts a small table's checksums into any hole, where an upload would wait.
            pairs.sort(key=lambda pair: pair[0].spec.rows // pair[0].block_rows)
        self._order = [_position(table, name) for table, _ in pairs for name in table.spec.arrays]
        self.transfers = [item for pair in pairs for item in self._transfers(*pair)]

    @property
    def temporary(self) -> Location:
        return self._set_files.root / f"{self._tables[0].base}-regrouped"

    def plan(self, run: Run) -> Plan:
        plan = super().plan(run)
        held = sum(map(self._checksum_bytes, self._tables)) if self._costs.part_bytes else 0
        return replace(plan, scratch_bytes=plan.scratch_bytes + held)

    def _path(self, host: int) -> Location:
        return self._set_files.root / file_name(self._tables[0].base, host)

    def _checksum_bytes(self, table: StoredTable) -> int:
        spec = table.spec
        blocks = spec.rows // table.block_rows + min(spec.rows, self._layout.shards)
        return len(spec.arrays) * blocks * CHECKSUM.nbytes

    def _size(self, table: StoredTable) -> int:
        metadata = len(table.spec.arrays) * self._layout.hosts * _DATASET_OVERHEAD
        return table.spec.nbytes + self._checksum_bytes(table) + metadata

    def _transfers(self, table: StoredTable, recipes: Sequence[Recipe]) -> list[Transfer]:
        if not self._costs.part_bytes:
            return [self._transfer(table, recipe, recipe.arrays) for recipe in recipes]
        # A file takes one array after another, so a recipe for several is followed for each.
        by_array = {array: recipe for recipe in recipes for array in recipe.arrays}
        return [self._transfer(table, by_array[array], [array]) for array in table.spec.arrays]

    def _transfer(self, table: StoredTable, recipe: Recipe, arrays: Sequence[str]) -> Transfer:
        def write(block: Block, inputs: list[np.ndarray]) -> None:
            for array, values in zip(recipe.arrays, recipe.compute(block, inputs), strict=True):
                if array in arrays:
                    self._write(table, array, block, values)

        placement, hosts = self._layout.placement(table.spec), self._layout.hosts
        return Transfer(recipe.readers, write, placement, table.block_rows, hosts, path=self._path)

    def _write(self, table: StoredTable, array: str, block: Block, values: np.ndarray) -> None:
        position = _position(table, array)

        @functools.cache
        def placed(host: int) -> Placed:
            return self._new[host].place(position)

        def write(shard: int, row: int, data: memoryview) -> None:
            host, segment = divmod(shard, self._layout.shards_per_host)
            self._new[host].write(placed(host), segment, row, data)

        write_slabs(block, values, write, table.block_rows)

    def begin(self, group: Group) -> None:
        blank, shapes, paths = None, None, []
        for host in group.share(self._layout.hosts):
            datasets = [
                host_dataset(table, array, self._layout, host)
                for table in self._tables
                for array in table.spec.arrays
            ]
            if blank is None or datasets != shapes:
                blank, shapes = Blank.of(datasets, self._order), datasets
            path = self._set_files.path_for(self._tables[0].base, host)
            self._new[host] = NewFile(path, self._seed, host, blank)
            paths.append(path)
        self.written_here = paths

    def finish(self, group: Group) -> None:
        mine = list(map(vars, concurrently(self._costs, NewFile.finish, self._new.values())))
        records = tuple(FileRecord(**record) for theirs in group.collect(mine) for record in theirs)
        datasets = sum(len(table.spec.arrays) for table in self._tables)
        self.batch = Batch(self._seed, datasets, records)
