"""Writing a checkpoint: a data file for each host, filled in any order, and then the index."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, log
from embtool.formats.checkpoints.stacked_rows import widened
from embtool.formats.checkpoints.tensorflow import extras, flavours, graph, names, protos, stacks
from embtool.formats.checkpoints.tensorflow.bundle import bundle_index
from embtool.formats.checkpoints.tensorflow.crc import ScatteredChecksum
from embtool.formats.checkpoints.tensorflow.extras import Carried
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME, GRAPH_KEY, V3, VALUE
from embtool.formats.checkpoints.tensorflow.optimizers import for_tensorflow
from embtool.formats.checkpoints.tensorflow.origin import Origin
from embtool.formats.checkpoints.tensorflow.output import claim
from embtool.formats.checkpoints.tensorflow.prefixes import STATE_FILE, state_text
from embtool.formats.checkpoints.tensorflow.variables import (
    DTYPE_CODES,
    Piece,
    Variable,
    read_string,
)
from embtool.formats.checkpoints.trainers import warn_of_foreign_extras
from embtool.formats.interface import Destination
from embtool.layout.layout import Stack
from embtool.layout.placement import Block, Placement
from embtool.layout.stacking import pad_stack
from embtool.rows.readers import RowReader
from embtool.rows.sharded import write_slabs
from embtool.storage.interface import Upload
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import RowType


@dataclass(frozen=True)
class _Slice:
    """A piece that is being written."""

    files: Mapping[int, Upload]  # By number, once they are made.
    piece: Piece
    checksum: ScatteredChecksum

    def write(self, offset: int, data: memoryview) -> None:
        self.checksum.add(offset, data)
        self.files[self.piece.file].write(self.piece.offset + offset, data)


class Writer(Sink):
    divisible = True

    def __init__(self, source: Source, destination: Destination) -> None:
        self._layout = destination.layout
        self._source = source.with_tables(
            for_tensorflow(table, flavours.flavour_of(table.spec, self._layout))
            for table in source.tables.values()
        )
        warn_of_foreign_extras(source, FORMAT_NAME)
        self._extras = source.extras_of(FORMAT_NAME)
        self._step = max(spec.step for spec in source.specs.values())
        self._staging = claim(destination, self._extras, self._step)
        self.outputs = self._staging.outputs
        self._files: dict[int, Upload] = {}
        self._sizes = [0] * len(self._staging.data)
        self._variables: dict[str, Variable] = {}
        self._slices: dict[str, list[_Slice]] = {}
        self._transfers: list[Transfer] = []
        self._add_others(self._add_tables(destination))
        self.transfers, self.nbytes = self._transfers, sum(self._sizes)
        self.files = len(self._sizes) + (2 if self._staging.folder else 1)

    def _add_tables(self, destination: Destination) -> list[Carried]:
        """Returns the records of the SparseCore layouts."""
        layout, tables = self._layout, self._source.tables
        stacked = {
            name: name for name in tables if flavours.flavour_of(tables[name].spec, layout) == V3
        }
        placements = {
            name: flavours.placement_of(table.spec, destination)
            for name, table in tables.items()
            if name not in stacked
        }
        flavours.warn_of_orders(placements, self._source, bool(destination.target.strategy))
        for name, placement in placements.items():
            self._add_table(tables[name], placement)
        records: dict[str, list[protos.TableLayout]] = {}
        for stack in layout.keeping(stacked).stacks_of(stacked):
            owner = flavours.owner_of(tables[stack.tables[0]].spec)
            records.setdefault(owner, []).extend(self._add_stack(stack))
        return [
            Carried.string(
                names.object_key(owner, names.LAYOUTS_NAME),
                protos.new("TableLayouts", tables=members).SerializeToString(),
            )
            for owner, members in records.items()
        ]

    def _add_table(self, table: SourceTable, placement: Placement) -> None:
        spec = table.spec
        counts = [placement.shard_rows(shard) for shard in range(placement.shards)]
        # Even one shard is a slice, unless it came whole: that marks the matrix as a table.
        sliced = placement.shards > 1 or Origin.of(spec).sliced
        files = self._files_for(placement.shards)
        for array, key in flavours.keys_of(spec).items():
            row_type = spec.arrays[array]
            slices = self._add_variable(key, row_type, counts, sliced)
            write = functools.partial(_write_rows, slices, 1, 0, 0)
            self._transfers.append(Transfer([table.readers[array]], write, placement, files=files))

    def _add_stack(self, stack: Stack) -> list[protos.TableLayout]:
        layout, members = self._layout, [self._source.tables[name] for name in stack.tables]
        first, per_chip = members[0].spec, stacks.cores_per_chip(layout)
        _check_alike(stack, members)
        if stack.tables == (stack.name,):
            stack = replace(stack, name=flavours.member_name(first))
        padded, chips = (
            pad_stack(stack, self._source.specs, layout.shards),
            layout.shards // per_chip,
        )
        for array, key in flavours.object_keys(first, stack.name).items():
            own = first.arrays[array]
            row_type = RowType(own.dtype, (padded.width,) if own.shape else ())
            slices = self._add_variable(key, row_type, [padded.rows // chips] * chips, sliced=True)
            for table in members:
                place = (per_chip, padded.shard_rows, padded.row_offsets[table.spec.name])
                write = functools.partial(_write_rows, slices, *place)
                placement, files = layout.placement(table.spec), self._files_for(chips)
                reader = widened(table.readers[array], row_type, 0)
                self._transfers.append(Transfer([reader], write, placement, files=files))
        return [
            stacks.describe(table.spec, flavours.member_name(table.spec), stack, padded, chips)
            for table in members
        ]

    def _files_for(self, slices: int) -> int:
        """Over how many files a variable's slices spread: all, if each gets an equal share."""
        return 1 if slices % len(self._sizes) else len(self._sizes)

    def _place(self, piece: Piece) -> Piece:
        placed = replace(piece, offset=self._sizes[piece.file])
        self._sizes[piece.file] += piece.size
        return placed

    def _add_variable(
        self, key: str, row_type: RowType, counts: Sequence[int], sliced: bool
    ) -> list[_Slice]:
        """A variable with a slice of each of these row counts. Empty ones come last, unsaved."""
        if key in self._variables:
            raise BadInput(f"two arrays would have the key {key!r}. Use --rename OLD=NEW.")
        per_file, start, slices = len(counts) // self._files_for(len(counts)), 0, []
        for number, rows in enumerate(filter(None, counts)):
            extents = ((start, rows), *((0, size) for size in row_type.shape)) if sliced else None
            piece = self._place(Piece(extents, number // per_file, 0, rows * row_type.nbytes, 0))
            slices.append(_Slice(self._files, piece, ScatteredChecksum(piece.size)))
            start += rows
        dtype = DTYPE_CODES[row_type.dtype.name]
        self._variables[key] = Variable(key, dtype, (start, *row_type.shape), ())
        self._slices[key] = slices
        return slices

    def _add_others(self, records: Sequence[Carried]) -> None:
        """Add what is no table. A table that took one's key replaces it."""
        others = {item.variable.key: item for item in self._carried() + list(records)}
        others = {key: item for key, item in others.items() if key not in self._variables}
        keys = dict.fromkeys((*self._variables, *others))
        if any(key.endswith(VALUE) for key in self._variables):
            stored = read_string(others[GRAPH_KEY].blobs[0]) if GRAPH_KEY in others else b""
            others[GRAPH_KEY] = Carried.string(GRAPH_KEY, graph.graph_for(stored, keys))
        for key, item in others.items():
            pieces = tuple(map(self._place, item.variable.pieces))
            self._variables[key] = replace(item.variable, pieces=pieces)
            self._transfers += map(self._copy, item.blobs, pieces)

    def _carried(self) -> list[Carried]:
        """The other variables, with the step counter at the tables' step."""
        specs = self._source.specs.values()
        if len({spec.step for spec in specs}) > 1:
            log.warning(f"the tables' steps differ, but a checkpoint has one: {self._step:,}")
        carried = list(extras.unpack(self._extras)) if self._extras else []
        about = self._extras.about if self._extras else {}
        for position, item in enumerate(carried):
            if item.variable.key == about["counter"] and self._step != about["step"]:
                carried[position] = Carried.counter(
                    about["counter"], self._step, item.variable.dtype
                )
        if not about.get("counter") and (self._extras is None or self._step):
            if any(flavours.flavour_of(spec, self._layout) == names.V1 for spec in specs):
                carried.insert(0, Carried.counter(extras.GLOBAL_STEP, self._step))
            elif self._step:
                log.warning(f"the checkpoint has no step counter to hold step {self._step:,}")
        return carried

    def _copy(self, blob: RowReader, piece: Piece) -> Transfer:
        def write(block: Block, values: list[np.ndarray]) -> None:
            self._files[0].write(piece.offset + block.start, raw_bytes(values[0]))

        return Transfer([blob], write, Placement(blob.rows), files=1)

    def begin(self, group: Group) -> None:
        mine = group.share(len(self._sizes))
        for number in mine:
            self._files[number] = self._staging.data[number].create(self._sizes[number])
        self.written_here = [self._staging.data[number] for number in mine]

    def finish(self, group: Group) -> None:
        slices = [item for some in self._slices.values() for item in some]
        by_process = group.collect([item.checksum.terms for item in slices])
        if not group.is_chief:
            return
        terms = (functools.reduce(operator.xor, some) for some in zip(*by_process, strict=True))
        for key, some in self._slices.items():
            pieces = (replace(it.piece, checksum=it.checksum.result(next(terms))) for it in some)
            self._variables[key] = replace(self._variables[key], pieces=tuple(pieces))
        index = bundle_index(self._variables.values(), len(self._sizes))
        self._staging.index.write(index)
        if folder := self._staging.folder:
            (folder / STATE_FILE).write(state_text(self._staging.index.key.stem))


def _check_alike(stack: Stack, members: Sequence[SourceTable]) -> None:
    def kind(table: SourceTable) -> object:
        arrays = {name: (row.dtype, len(row.shape)) for name, row in table.spec.arrays.items()}
        return flavours.owner_of(table.spec), arrays

    for table in members:
        if kind(table) != kind(members[0]):
            raise BadInput(
                f"stack {stack.name!r}: {members[0].spec.name!r} and {table.spec.name!r} differ in "
                "their slots, dtype or layer, so they cannot share it. Pass --stack auto or none."
            )


def _write_rows(
    slices: Sequence[_Slice],
    shards_per_slice: int,
    shard_rows: int,
    row_offset: int,
    block: Block,
    values: list[np.ndarray],
) -> None:
    """Write a block of a table that starts at `row_offset` in shards of `shard_rows` rows."""
    row_bytes = values[0][:1].nbytes

    def write(shard: int, row: int, data: memoryview) -> None:
        number, within = divmod(shard, shards_per_slice)
        slices[number].write(int(within * shard_rows + row_offset + row) * row_bytes, data)

    write_slabs(block, values[0], write)
