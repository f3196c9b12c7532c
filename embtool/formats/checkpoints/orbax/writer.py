"""Writing a step: uncompressed chunks, a file for each device, filled in place."""

import math
from collections.abc import Mapping

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.orbax import export, textproto
from embtool.formats.checkpoints.orbax.checkpoint import Leaf
from embtool.formats.checkpoints.orbax.export import Exported
from embtool.formats.checkpoints.orbax.extras import (
    FORMAT_NAME,
    NOTE_FILE,
    bytes_reader,
    json_reader,
)
from embtool.formats.checkpoints.orbax.folders import join
from embtool.formats.checkpoints.orbax.frame import Frame
from embtool.formats.checkpoints.orbax.origin import Origin
from embtool.formats.checkpoints.orbax.stacks import SLOT, TABLE
from embtool.formats.checkpoints.orbax.steps import steps_in
from embtool.formats.checkpoints.orbax.zarr import Grid, Shape
from embtool.formats.checkpoints.stacked_rows import widened
from embtool.formats.checkpoints.trainers import warn_of_foreign_extras
from embtool.formats.interface import Destination
from embtool.layout.layout import SPARSECORE, Layout, Stack
from embtool.layout.placement import Block, Placement
from embtool.layout.stacking import PaddedStack, pad_stack
from embtool.rows.readers import OffsetRows, RowReader
from embtool.rows.sharded import write_slabs
from embtool.storage.interface import Location, Upload
from embtool.storage.publishing import Output
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import PARAMETERS, RowType
from embtool.units import MIB, ceil_div

_PLAIN_CHUNK_BYTES = 256 * MIB
_ACCUMULATOR_PADDING = 0.1
_NOTED = ("shards", "hosts", "topology", "sparsecores_per_device", "batch_size")


class _ChunkFiles:
    """One array's files. A process knows only those that it made, as a pod has millions."""

    def __init__(self, root: Location, grid: Grid, size: int) -> None:
        self._root = root
        self._grid = grid
        self.size = size
        self.count = math.prod(grid.counts)
        self.made: dict[int, Upload] = {}

    def make(self, number: int) -> None:
        if number not in self.made:
            self.made[number] = self.path(number).create(self.size)

    def path(self, number: int) -> Location:
        position = tuple(map(int, np.unravel_index(number, self._grid.counts)))
        return self._root / self._grid.path(position)


class CheckpointWriter(Sink):
    divisible = resumable = True

    def __init__(self, source: Source, destination: Destination) -> None:
        steps = max(spec.step for spec in source.specs.values())
        leaves = {
            name: leaf for name, spec in source.specs.items() if (leaf := Origin.of(spec).leaf)
        }
        self._frame = frame = Frame(source.extras_of(FORMAT_NAME), steps, leaves.values())
        self._layout = destination.layout
        self.outputs = [_claim_step(destination, frame, steps)]
        self._root = self.outputs[0].staging
        self._arrays: list[_ChunkFiles] = []
        self._transfers: list[Transfer] = []
        self._filled: list[tuple[_ChunkFiles, range]] = []  # The files of each transfer.
        if self._layout.strategy == SPARSECORE:
            own = self._add_stacks(source, chosen=destination.target.stack is not None)
        else:
            own = self._add_plain(source, leaves)
        warn_of_foreign_extras(source, FORMAT_NAME)
        self._small_files = frame.files() | own
        self.transfers = self._transfers
        self.files = len(self._small_files) + sum(files.count for files in self._arrays)
        self.nbytes = sum(reader.rows for reader in self._small_files.values())
        self.nbytes += sum(files.count * files.size for files in self._arrays)

    def _add_stacks(self, source: Source, chosen: bool) -> dict[str, RowReader]:
        layout, frame = self._layout, self._frame
        tables = {name: export.exported(table) for name, table in source.tables.items()}
        export.check_stacks(layout, tables, chosen)
        stacks = layout.stacks_of(tables)
        items = [self._add_stack(stack, tables).item for stack in stacks]
        messages = [export.stack_message(stack, tables, layout) for stack in stacks]
        spec = textproto.updated(frame.about.spec, stacked_table_specs=messages)
        note = {
            "layout": {name: value for name in _NOTED if (value := getattr(layout, name))},
            "stacks": {stack.name: export.stack_note(stack) for stack in stacks},
            "tables": {name: table.note() for name, table in tables.items()},
        }
        # A new item would upset a trainer that saved none for its spec.
        spec_path = frame.spec_path or join(items[0], "embedding_spec.pbtxt")
        return {
            spec_path: bytes_reader("".join(textproto.render(spec)).encode()),
            join(items[0], NOTE_FILE): json_reader(note),
        }

    def _add_stack(self, stack: Stack, tables: Mapping[str, Exported]) -> Leaf:
        members, layout = [tables[name] for name in stack.tables], self._layout
        padded = pad_stack(stack, {item.spec.name: item.spec for item in members}, layout.shards)
        first, origin = members[0], Origin.of(members[0].spec)
        node = self._frame.place_for(origin.home).down(stack.name)
        if not first.slot_keys:
            self._frame.add_empty(node.down(SLOT), origin.no_slots or "None")
        for array, row in first.spec.arrays.items():
            keys = first.slot_keys.get(array)
            leaf = Leaf(node.item, node.down(SLOT).keys + keys) if keys else node.down(TABLE)
            wide = RowType(row.dtype, (padded.width,) if row.shape else ())
            files = self._add_array(leaf, *_shapes(padded, wide, layout, origin.leading_axis), wide)
            for item in members:
                own = next(
                    (name for name, its in item.slot_keys.items() if its == keys), PARAMETERS
                )
                # Padded columns are trained too, and Adagrad divides by the root of this slot.
                fill = _ACCUMULATOR_PADDING if own == "accumulators" else 0
                self._add_rows(
                    widened(item.table.readers[own], wide, fill),
                    layout.placement(item.spec),
                    (files, range(files.count)),
                    padded.shard_rows,
                    padded.row_offsets[item.spec.name],
                )
        return node

    def _add_plain(self, source: Source, leaves: Mapping[str, Leaf]) -> dict[str, RowReader]:
        """Put arrays that came from an ordinary checkpoint back in their places."""
        if others := [name for name in source.tables if name not in leaves]:
            raise BadInput(
                f"an Orbax checkpoint of {listed(others)} needs a sparsecore layout, not "
                f"{self._layout}. Pass a --topology with SparseCores, such as v5p-8 or v6e-8, "
                "or --shards N --strategy sparsecore."
            )
        for name, table in source.tables.items():
            spec, reader = table.spec, table.readers[PARAMETERS]
            if spec.slots:
                log.warning(f"table {name!r}: its checkpoint has no place for {listed(spec.slots)}")
            leaf = Leaf(self._frame.place_for(leaves[name]).item, leaves[name].keys)
            rows = ceil_div(
                spec.rows, ceil_div(spec.rows * reader.row_type.nbytes, _PLAIN_CHUNK_BYTES)
            )
            files = self._add_array(leaf, (spec.rows, spec.dim), (rows, spec.dim), reader.row_type)
            for number in range(files.count):
                part = OffsetRows(reader, number * rows, min(rows, spec.rows - number * rows))
                self._add_rows(
                    part, Placement(part.rows), (files, range(number, number + 1)), rows, 0
                )
        notes = {name: {"step": spec.step} for name, spec in source.specs.items()}
        return {join(self._frame.first_item, NOTE_FILE): json_reader({"tables": notes})}

    def _add_array(self, leaf: Leaf, shape: Shape, chunk: Shape, row: RowType) -> _ChunkFiles:
        grid = self._frame.add_array(leaf, shape, chunk, row.dtype)
        self._arrays.append(_ChunkFiles(self._root, grid, math.prod(chunk) * row.dtype.itemsize))
        return self._arrays[-1]

    def _add_rows(
        self,
        reader: RowReader,
        placement: Placement,
        into: tuple[_ChunkFiles, range],
        shard_rows: int,
        offset: int,
    ) -> None:
        files, numbers = into
        per_file, row_bytes = placement.shards // len(numbers), reader.row_type.nbytes

        def write(shard: int, row: int, data: memoryview) -> None:
            index, within = divmod(shard, per_file)
            files.made[numbers[index]].write((within * shard_rows + offset + row) * row_bytes, data)

        def write_block(block: Block, values: list[np.ndarray]) -> None:
            write_slabs(block, values[0], write)

        self._transfers.append(Transfer([reader], write_block, placement, files=len(numbers)))
        self._filled.append(into)

    def begin(self, group: Group) -> None:
        for files, numbers in self._filled:
            for index in group.share(len(numbers)):
                files.make(numbers[index])
        self.written_here = [files.path(number) for files in self._arrays for number in files.made]
        if group.is_chief:
            for name, reader in self._small_files.items():
                _copy(reader, self._root / name)


def _claim_step(destination: Destination, frame: Frame, steps: int) -> Output:
    about, folder = frame.about, destination.path
    if folder.name.endswith((".tgz", ".tar", ".tar.gz")) and not folder.is_folder():
        raise BadInput(f"{folder} names an archive, but orbax is written as a directory.")
    number = about.step_at(steps)
    newest = next(iter(steps_in(folder)), None)
    if newest and (newest.number or 0) > number:
        log.warning(f"a trainer would restore {newest.folder}, which is later than step {number}")
    return destination.folder(folder / f"{about.prefix}{number:0{about.digits}d}")


def _shapes(
    padded: PaddedStack, row: RowType, layout: Layout, leading_axis: str | None
) -> tuple[Shape, Shape]:
    """The shape of a stack's array, and of its chunks."""
    per_device = layout.sparsecores_per_device
    if not per_device or layout.shards % per_device or leading_axis == "shard":
        if leading_axis == "device":
            raise BadInput("pmap variables have an axis of devices, so they need a --topology.")
        per_device = 1
    part = (padded.shard_rows * per_device, *row.shape)
    if leading_axis and row.shape:
        return (layout.shards // per_device, *part), (1, *part)
    return (padded.rows, *row.shape), part


def _copy(reader: RowReader, path: Location) -> None:
    stream = path.create().writer()
    for chunk in reader.chunks():
        stream.write(raw_bytes(chunk))
