"""Writing shard files."""

import functools
import json
from typing import TYPE_CHECKING

import numpy as np

from embtool.containers import hdf5
from embtool.containers.hdf5_arrays import group_paths
from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.arrays.details import details_text
from embtool.formats.interface import Destination
from embtool.layout.layout import layout_to_json
from embtool.layout.placement import Block
from embtool.rows.sharded import write_slabs
from embtool.tables.ids import spans
from embtool.tables.table import Table

if TYPE_CHECKING:
    import h5py

DETAILS, LAYOUT, IDENTITY = "embtool", "embtool_layout", "embtool_source"
_OVERHEAD_BYTES = 4096  # For each table in each file, roughly.


def file_name(shard: int, shards: int) -> str:
    return f"shard-{shard:05d}-of-{shards:05d}.h5"


class ShardWriter(Sink):
    divisible = resumable = True

    def __init__(self, source: Source, destination: Destination) -> None:
        self._source = source
        self._layout = layout = destination.layout
        self._groups = group_paths(source.specs)
        shards = sorted(set(destination.shards)) or range(layout.shards)
        for shard in shards:
            layout.check_shard(shard)
        names = {shard: file_name(shard, layout.shards) for shard in shards}
        if destination.shards:  # These join whatever shards the directory has already.
            self.outputs = [destination.file(destination.path / name) for name in names.values()]
            paths = {shard: item.staging for shard, item in zip(names, self.outputs, strict=True)}
        else:
            self.outputs = [destination.folder()]
            paths = {shard: self.outputs[0].staging / name for shard, name in names.items()}
        self._files = {shard: hdf5.FlatFile(path) for shard, path in paths.items()}
        runs = spans(np.diff(shards, prepend=-2) != 1)
        self.transfers = [
            Transfer(
                [reader],
                functools.partial(self._write, f"{self._groups[name]}/{array}"),
                layout.placement(table.spec),
                files=layout.shards,
                shards=range(shards[start], shards[stop - 1] + 1),
            )
            for name, table in source.tables.items()
            for array, reader in table.readers.items()
            for start, stop in runs
        ]
        self.files = len(shards)
        self.nbytes = sum(item.nbytes for item in self.transfers)
        self.nbytes += self.files * len(source.tables) * _OVERHEAD_BYTES

    def begin(self, group: Group) -> None:
        mine = group.share(self._layout.shards)
        files = {shard: file for shard, file in self._files.items() if shard in mine}
        for shard, flat in files.items():
            datasets = {}
            for name, spec in self._source.specs.items():
                # The ops refuse an empty shard, so it gets one row of zeros.
                rows = max(1, self._layout.placement(spec).shard_rows(shard))
                for array, row_type in spec.arrays.items():
                    datasets[f"{self._groups[name]}/{array}"] = rows, row_type
            flat.create(datasets, functools.partial(self._describe, shard))
        self.written_here = [flat.path for flat in files.values()]

    def _describe(self, shard: int, file: "h5py.File") -> None:
        file.attrs[LAYOUT] = json.dumps(layout_to_json(self._layout))
        file.attrs[IDENTITY] = self._source.identity
        for name, spec in self._source.specs.items():
            file.require_group(self._groups[name]).attrs.update(self._attributes(spec, shard))

    def _attributes(self, table: Table, shard: int) -> dict[str, object]:
        return {
            "table_name": table.name,
            "table_id": table.table_id,
            "num_shards": self._layout.shards,
            "shard_id": shard,
            "config": np.frombuffer(table.config, np.uint8),
            "strategy": self._layout.strategy,
            "rotation": self._layout.placement(table).rotation,
            "rows": table.rows,
            "step": table.step,
            DETAILS: details_text(table),
        }

    def _write(self, key: str, block: Block, values: list[np.ndarray]) -> None:
        write_slabs(
            block, values[0], lambda shard, row, data: self._files[shard].write(key, row, data)
        )
