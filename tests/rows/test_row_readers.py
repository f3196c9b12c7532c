"""What every `RowReader` promises: the same rows by range as by ids, and honest hints."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import embtool
from embtool.engine.source import Source, SourceTable
from embtool.formats.catalog import all_formats
from embtool.formats.checkpoints.stacked_rows import unstacked
from embtool.layout.placement import Placement
from embtool.ops.move.dtypes import Conversion
from embtool.ops.sources import ALL, open_source
from embtool.rows.chained import ChainedRows, ExtendedRows
from embtool.rows.readers import ConstantRows, ConvertedRows, MemoryRows, OffsetRows, Packing
from embtool.rows.retyped import RetypedRows
from embtool.rows.sharded import OneShard, ShardedRows
from embtool.rows.sorting.reorder import MovedRows
from embtool.storage.blobs import Costs
from embtool.tables.table import RowType
from tests.support import assert_same_bits, random_rows

VALUES = random_rows(60, 4)
MOD = Placement(60, 3, interleaved=True)
ROW = RowType(VALUES.dtype, (4,))


def opened(path):
    (table,) = open_source(path, ALL).tables.values()
    return table.readers["parameters"]


def saved(save, values=VALUES):
    save("w.npy", values)
    return opened("w.npy"), VALUES


def stored(path, **options):
    np.save("w.npy", VALUES)
    embtool.load("t.emb", "w.npy", optimizer="sgd", target=embtool.Target(topology="v6e-4"))
    embtool.store("t.emb", path, **options)
    return opened(path), VALUES


def chunked():
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("w", data=VALUES, chunks=(7, 3))
    return opened("w.h5"), VALUES


def quantized():
    levels, scales = np.arange(-120, 120, dtype=np.int8).reshape(60, 4), VALUES[:, 0]
    np.savez("w.npz", parameters=levels, row_scales=scales)
    return opened("w.npz"), levels * scales[:, None]


def updated():
    np.save("w.npy", VALUES)
    embtool.load("t.emb", "w.npy", optimizer="sgd", settings={"lr": 1})
    embtool.update("t.emb", {"ids": [3, 40], "grads": np.ones((2, 4))})
    expected = VALUES.copy()
    expected[[3, 40]] -= 1
    return opened("t.emb"), expected


def converted(inner, dtype):
    source = Source("s", "npy", (Path("s"),), {"t": SourceTable.of("t", {"parameters": inner})})
    return Conversion(source, dtype, all_formats()["h5"]).source.tables["t"].readers["parameters"]


# Each takes a reader of VALUES, and gives a reader with the rows that it must have.
WRAPPERS = {
    "offset": lambda inner: (OffsetRows(inner, 7, 50), VALUES[7:57]),
    "converted": lambda inner: (
        ConvertedRows(inner, ROW, lambda rows, ids: rows + ids[:, None]),
        (VALUES + np.arange(60)[:, None]).astype(np.float32),
    ),
    "narrowed": lambda inner: (converted(inner, "float16"), VALUES.astype(np.float16)),
    "widened": lambda inner: (converted(inner, "float64"), VALUES.astype(np.float64)),
    "one shard": lambda inner: (OneShard(inner, MOD, 1), VALUES[1::3]),
    "shards": lambda inner: (
        ShardedRows.from_shards(MOD, [OffsetRows(inner, 20 * shard, 20) for shard in range(3)]),
        VALUES.reshape(3, 20, 4).swapaxes(0, 1).reshape(60, 4),
    ),
    "unstacked": lambda inner: (
        unstacked(inner, Placement(45, 3, interleaved=True), 5, 2),
        VALUES.reshape(3, 20, 4)[:, 5:, :2].swapaxes(0, 1).reshape(45, 2),
    ),
}
READERS = {
    "memory": lambda: (MemoryRows(VALUES), VALUES),
    "constant": lambda: (ConstantRows(60, ROW, 2), np.full_like(VALUES, 2)),
    "moved": lambda: (MovedRows(MemoryRows(VALUES), MemoryRows(np.arange(60)[::-1])), VALUES[::-1]),
    "extended": lambda: (
        ExtendedRows(MemoryRows(VALUES[:25]), MemoryRows(-VALUES)),
        np.concatenate([VALUES[:25], -VALUES[25:]]),
    ),
    "chained": lambda: (ChainedRows([*map(MemoryRows, np.split(VALUES, [0, 7, 7, 40]))]), VALUES),
    "bytes": lambda: (RetypedRows(MemoryRows(VALUES.reshape(-1).view(np.uint8)), ROW), VALUES),
    "big-endian": lambda: saved(np.save, VALUES.astype(">f4")),
    "fortran": lambda: saved(np.save, np.asfortranarray(VALUES)),
    "chunked": chunked,
    "int8": quantized,
    "set with a delta": updated,
    "npz": lambda: stored("w.npz"),
    "orbax": lambda: stored("ck", format="orbax"),
    "tf": lambda: stored("ck", format="tf"),
    **{name: lambda wrap=wrap: wrap(MemoryRows(VALUES)) for name, wrap in WRAPPERS.items()},
}


@pytest.mark.parametrize("name", READERS)
def test_ranges_and_ids_give_the_same_rows(name):
    reader, expected = READERS[name]()
    rows, expected = len(expected), np.ascontiguousarray(expected)
    assert reader.rows == rows
    for start, stop in [(0, rows), (0, 1), (3, 17), (rows - 1, rows), (5, 5)]:
        assert_same_bits(reader.slice(start, stop), expected[start:stop])
        assert_same_bits(reader.take(np.arange(start, stop)), expected[start:stop])
    ids = np.array([0, 3, 4, 11, rows - 1])
    assert_same_bits(reader.take(ids), expected[ids])


@pytest.mark.parametrize("unpacks", [None, Packing(2, 100)])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_keep_the_hints_that_still_hold(name, unpacks):
    inner = MemoryRows(VALUES)
    inner.placement, inner.unpacks = Placement(60, 5, interleaved=True), unpacks
    inner.costs = Costs(concurrency=2)
    reader, _ = WRAPPERS[name](inner)
    assert bool(reader.unpacks) == bool(unpacks)
    assert reader.costs == inner.costs
    keeps_ids = name in ("converted", "narrowed", "widened")
    assert (reader.placement == inner.placement) == keeps_ids
