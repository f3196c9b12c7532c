"""Stacking tables as a keras-rs layer will, when it is built on another slice."""

import copy
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embtool.engine.plan import Reading
from embtool.engine.source import SourceTable
from embtool.errors import BadInput
from embtool.formats.checkpoints.keras import configs
from embtool.formats.checkpoints.keras.origin import Origin
from embtool.formats.checkpoints.keras.sparsecore import stack_of
from embtool.formats.checkpoints.tables_file import stacks_of
from embtool.formats.checkpoints.tpu_slots import (
    padding_for,
    stack_arrays,
    without_zero_accumulators,
)
from embtool.layout.layout import SPARSECORE, Layout, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import PaddedStack, pad_stack
from embtool.rows.readers import FileRows, RowReader, slowest
from embtool.rows.sharded import OneShard
from embtool.storage.unpacking import scratch_for
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import RowType, Table

_MOST_PASSES = 3  # Regrouping reads the rows twice and writes them once.


@dataclass(frozen=True)
class Layer:
    """A layer's new config, and the stacks that it makes, in the order saved."""

    config: dict[str, Any]
    stacks: list[Stack]


def plan_layers(
    origin: Origin, tables: Mapping[str, Table], layout: Layout, mode: str | None
) -> dict[str, Layer]:
    """The model's keras-rs layers in this layout, by their groups. `mode` is `--stack`."""
    if origin.configs and not layout.interleaved:
        raise BadInput(
            f"keras-rs keeps its tables on SparseCores, not in {layout}. "
            "Pass a --topology that has them, such as v5p-8 or v6e-8."
        )
    layers = {}
    for group, saved in origin.configs.items():
        config = copy.deepcopy(dict(saved))
        for name, table in tables.items():
            configs.resize(config, name, origin.places[name], table)
        configs.rescale(config, origin.batch_size, layout.batch_size)
        configs.restack(config, mode, layout)
        groups = stacks_of(config, layout.shards, f"the config of {origin.name}")
        layers[group] = Layer(config, [stack_of(some, layout, "the slice") for some in groups])
    return layers


def stacked_rows(
    stack: Stack, tables: Mapping[str, SourceTable], layout: Layout
) -> Iterator[RowReader]:
    """A stack's parameters and then its slots, as keras-rs holds them."""
    layout = replace(layout, strategy=SPARSECORE, stacks=(stack,))
    members = {name: without_zero_accumulators(tables[name]) for name in stack.tables}
    specs = {name: table.spec for name, table in members.items()}
    padded = pad_stack(stack, specs, layout.shards)
    for array, row_type in stack_arrays(stack, specs, padded).items():
        by_shard = {
            name: _ByShard(table.readers[array], layout.placement(table.spec))
            for name, table in members.items()
        }
        yield _StackRows(padded, row_type, by_shard, padding_for(array))


class _StackRows(RowReader):
    """A stack's padded array: shard after shard, each with its rows of table after table."""

    def __init__(
        self, padded: PaddedStack, row_type: RowType, members: Mapping[str, "_ByShard"], fill: float
    ) -> None:
        super().__init__(padded.rows, row_type)
        self.costs = slowest(member.reader for member in members.values())
        self._shard_rows, self._fill = padded.shard_rows, fill
        self._members = [(padded.row_offsets[name], member) for name, member in members.items()]

    def read(self, start: int, out: np.ndarray) -> None:
        out[...] = self._fill
        stop = start + len(out)
        for shard in range(start // self._shard_rows, (stop - 1) // self._shard_rows + 1):
            for offset, member in self._members:
                first = shard * self._shard_rows + offset
                low, high = max(start, first), min(stop, first + member.placement.shard_rows(shard))
                if low < high:
                    rows = member.rows(shard, low - first, high - first)
                    out[low - start : high - start, : rows.shape[1]] = rows


class _ByShard:
    """A table's rows, to be read once, shard after shard.

    A new shard takes every few rows of the old ones. Where that would read the source many times
    over, the table is first regrouped in scratch, which is freed after its last row.
    """

    def __init__(self, reader: RowReader, placement: Placement) -> None:
        self.placement = placement
        self.reader = reader
        passes = placement.shards // math.gcd(placement.shards, Reading.shards_of(reader))
        self._regroups = passes > _MOST_PASSES
        self._copy: RowReader | None = None
        self._unread = reader.rows
        self._lock = threading.Lock()

    def rows(self, shard: int, start: int, stop: int) -> np.ndarray:
        if not self._regroups:
            return OneShard(self.reader, self.placement, shard).slice(start, stop)
        with self._lock:
            regrouped = self._copy or self._regrouped()
            self._unread -= stop - start
            self._copy = regrouped if self._unread else None
        first = int(self.placement.rows_before(shard))
        return regrouped.slice(first + start, first + stop)

    def _regrouped(self) -> RowReader:
        reader, placement = self.reader, self.placement
        row_bytes = reader.row_type.nbytes
        scratch = scratch_for(reader.rows * row_bytes)
        origin = scratch.reserve(reader.rows * row_bytes, "a table for its new shards")
        firsts = placement.rows_before(np.arange(placement.shards)).tolist()
        start = 0
        for chunk in reader.chunks():
            for shard, row, which in placement.slabs(start, start + len(chunk)):
                slab = np.ascontiguousarray(chunk[which])
                scratch.write(origin + (firsts[shard] + row) * row_bytes, raw_bytes(slab))
            start += len(chunk)
        return FileRows(scratch, origin, reader.rows, reader.row_type)
