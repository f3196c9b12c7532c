"""Temporary copies of shards, for a writer that reads one shard after another.

Where a shard's rows lie between those of the others, each shard would fetch all of a bucket's
array again. Copying all the shards together fetches it once or twice.
"""

import functools
from collections.abc import Sequence

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Reading, Transfer
from embtool.engine.sink import Sink
from embtool.layout.placement import Block, Placement
from embtool.rows.readers import FileRows, RowReader
from embtool.rows.sharded import OneShard, write_slabs
from embtool.storage.blobs import Upload
from embtool.storage.journal import hidden_beside
from embtool.storage.location import Location
from embtool.storage.publishing import Output
from embtool.storage.threads import concurrently

_MOST_READS = 3  # The copies take up to as many.


class ShardCopies(Sink):
    """A file of bare rows for each shard, beside `output`. It has only the arrays that need it."""

    def __init__(self, output: Output, shards: int) -> None:
        self.outputs = [output]
        self.transfers: list[Transfer] = []
        self.folder = hidden_beside(output.location, f"{output.token}.shards.regrouped")
        self._sizes = [0] * shards
        self._uploads: list[Upload] = []

    def shards_of(self, reader: RowReader, placement: Placement) -> list[RowReader]:
        """A reader of each shard's rows. They can be read once this sink has run."""
        shards, row_type = range(placement.shards), reader.row_type
        times = Reading.of(reader, Block(placement, [0], range(placement.longest_shard))).times
        if reader.costs.concurrency == 1 or times <= _MOST_READS:
            return [OneShard(reader, placement, shard) for shard in shards]
        offsets, copies = list(self._sizes), list[RowReader]()
        for shard in shards:
            path, rows = self._path(shard), placement.shard_rows(shard)
            self._sizes[shard] += rows * row_type.nbytes
            blob = path.store.open(path.key, self._sizes[shard], None)
            copies.append(FileRows(blob, offsets[shard], rows, row_type))
        write = functools.partial(self._write, offsets, row_type.nbytes)
        self.transfers.append(
            Transfer([reader], write, placement, files=len(shards), path=self._path)
        )
        self.nbytes = sum(self._sizes)
        return copies

    def _path(self, shard: int) -> Location:
        return self.folder / str(shard)

    def _write(
        self, offsets: Sequence[int], row_bytes: int, block: Block, values: list[np.ndarray]
    ) -> None:
        def write(shard: int, row: int, data: memoryview) -> None:
            self._uploads[shard].write(offsets[shard] + row * row_bytes, data)

        write_slabs(block, values[0], write)

    def begin(self, group: Group) -> None:
        for shard, size in enumerate(self._sizes):
            self._uploads.append(self._path(shard).create(size))

    def abandon(self) -> None:
        paths = map(self._path, range(len(self._uploads)))
        concurrently(self.folder.store.costs, Location.delete_file, paths)
