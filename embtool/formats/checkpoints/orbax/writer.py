"""Writing a step: uncompressed chunks, a file for each device, filled in place."""

import io
import math
from collections.abc import Mapping

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.orbax.checkpoint import Leaf, join
from embtool.formats.checkpoints.orbax.optimizers import TrainerTable, for_trainer
from embtool.formats.checkpoints.orbax.origin import (
    FORMAT_NAME,
    NOTE_FILE,
    Origin,
    StepOrigin,
    bytes_reader,
    json_reader,
)
from embtool.formats.checkpoints.orbax.reader import SLOT, TABLE
from embtool.formats.checkpoints.orbax.spec import DEFAULT_LIMIT, read_spec, spec_text
from embtool.formats.checkpoints.orbax.steps import (
    MANAGER_FOLDER,
    check_step_name,
    names_in,
    steps_in,
)
from embtool.formats.checkpoints.orbax.trees import NewStep
from embtool.formats.checkpoints.orbax.zarr import Grid, Shape
from embtool.formats.checkpoints.stacked_rows import into_slices, widened
from embtool.formats.checkpoints.trainers import warn_of_foreign_extras
from embtool.formats.interface import Destination
from embtool.formats.metadata import reading_back
from embtool.layout.layout import SPARSECORE, Layout, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import PaddedStack, auto_stacks_alike, pad_stack
from embtool.rows.readers import OffsetRows, RowReader
from embtool.storage.inputs import Input
from embtool.storage.interface import Location, Upload
from embtool.storage.publishing import Output
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import PARAMETERS, RowType
from embtool.units import MIB, ceil_div

_PLAIN_CHUNK_BYTES = 256 * MIB
_ACCUMULATOR_PADDING = 0.1
_NOTED = ("shards", "hosts", "topology", "sparsecores_per_device", "batch_size")


class CheckpointWriter(Sink):
    divisible = resumable = True

    def __init__(self, source: Source, destination: Destination) -> None:
        steps = max(spec.step for spec in source.specs.values())
        leaves = {
            name: leaf for name, spec in source.specs.items() if (leaf := Origin.of(spec).leaf)
        }
        extras = source.extras_of(FORMAT_NAME)
        origin = StepOrigin(**extras.about) if extras else StepOrigin()
        self.outputs = [_step_output(destination, origin, steps)]
        self._step = NewStep(extras, steps, leaves.values())
        self._layout = destination.layout
        self._root = self.outputs[0].staging
        self.transfers: list[Transfer] = []
        self._parts: list[tuple[Grid, range, int]] = []  # Each transfer's files, and their size.
        # A process knows only the files that it made, as a pod has millions.
        self._uploads: dict[tuple[str, int], Upload] = {}
        self.files = 0
        if self._layout.strategy == SPARSECORE:
            own = self._add_stacks(source, destination)
        else:
            own = self._add_plain(source, leaves)
        if self._step.manager_files and not (destination.path / MANAGER_FOLDER).exists():
            self.outputs.append(destination.folder(destination.path / MANAGER_FOLDER))
        warn_of_foreign_extras(source, FORMAT_NAME)
        self._small_files = self._step.files(destination) | own
        self.files += len(self._small_files)
        self.nbytes += sum(reader.rows for reader in self._small_files.values())

    def _add_stacks(self, source: Source, destination: Destination) -> dict[str, RowReader]:
        layout, step = self._layout, self._step
        tables = {name: for_trainer(table) for name, table in source.tables.items()}
        _check_stacks(layout, tables, chosen=destination.target.stack is not None)
        stacks = layout.stacks_of(tables)
        items = [self._add_stack(stack, tables).item for stack in stacks]
        # A new item would upset a trainer that saved none for its spec.
        spec_path = step.spec_path or join(items[0], "embedding_spec.pbtxt")
        with reading_back(destination.path):
            specs = {name: (item.spec, item.optimizer) for name, item in tables.items()}
            spec = spec_text(step.origin.spec, layout, specs).encode()
            read_spec(Input(io.BytesIO(spec), spec_path))
        note = {
            "layout": {name: value for name in _NOTED if (value := getattr(layout, name))},
            "stacks": {stack.name: _stack_note(stack) for stack in stacks},
            "tables": {name: table.note() for name, table in tables.items()},
        }
        return {spec_path: bytes_reader(spec), join(items[0], NOTE_FILE): json_reader(note)}

    def _add_stack(self, stack: Stack, tables: Mapping[str, TrainerTable]) -> Leaf:
        members, layout = [tables[name] for name in stack.tables], self._layout
        padded = pad_stack(stack, {item.spec.name: item.spec for item in members}, layout.shards)
        first, origin = members[0], Origin.of(members[0].spec)
        node = self._step.place_for(origin.home).child(stack.name)
        if not first.slot_keys:
            self._step.add_empty(node.child(SLOT), origin.no_slots or "None")
        for array, row in first.spec.arrays.items():
            keys = first.slot_keys.get(array)
            leaf = Leaf(node.item, node.child(SLOT).keys + keys) if keys else node.child(TABLE)
            wide = RowType(row.dtype, (padded.width,) if row.shape else ())
            grid = self._add_array(leaf, *_shapes(padded, wide, layout, origin.leading_axis), wide)
            for item in members:
                own = next(
                    (name for name, its in item.slot_keys.items() if its == keys), PARAMETERS
                )
                # Padded columns are trained too, and Adagrad divides by the root of this slot.
                fill = _ACCUMULATOR_PADDING if own == "accumulators" else 0
                self._add_rows(
                    widened(item.table.readers[own], wide, fill),
                    layout.placement(item.spec),
                    grid,
                    range(grid.file_count),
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
            leaf = Leaf(self._step.place_for(leaves[name]).item, leaves[name].keys)
            chunks = ceil_div(spec.rows * reader.row_type.nbytes, _PLAIN_CHUNK_BYTES)
            rows = ceil_div(spec.rows, chunks)
            grid = self._add_array(leaf, (spec.rows, spec.dim), (rows, spec.dim), reader.row_type)
            for number in range(grid.file_count):
                part = OffsetRows(reader, number * rows, min(rows, spec.rows - number * rows))
                self._add_rows(part, Placement(part.rows), grid, range(number, number + 1))
        notes = {name: {"step": spec.step} for name, spec in source.specs.items()}
        return {join(self._step.first_item, NOTE_FILE): json_reader({"tables": notes})}

    def _add_array(self, leaf: Leaf, shape: Shape, chunk: Shape, row: RowType) -> Grid:
        grid = self._step.add_array(leaf, shape, chunk, row.dtype)
        self.files += grid.file_count
        self.nbytes += grid.file_count * math.prod(chunk) * row.dtype.itemsize
        return grid

    def _add_rows(
        self,
        reader: RowReader,
        placement: Placement,
        grid: Grid,
        files: range,
        shard_rows: int = 0,
        row_offset: int = 0,
    ) -> None:
        def write(number: int, offset: int, data: memoryview) -> None:
            self._uploads[grid.key, files[number]].write(offset, data)

        write_block = into_slices(write, placement.shards // len(files), shard_rows, row_offset)
        self.transfers.append(Transfer([reader], write_block, placement, files=len(files)))
        size = math.prod(grid.file_shape) * reader.row_type.dtype.itemsize
        self._parts.append((grid, files, size))

    def begin(self, group: Group) -> None:
        self.written_here: list[Location] = []
        for grid, files, size in self._parts:
            for index in group.share(len(files)):
                if (grid.key, files[index]) not in self._uploads:  # A stack's tables share them.
                    path = self._root / grid.nth_path(files[index])
                    self._uploads[grid.key, files[index]] = path.create(size)
                    self.written_here.append(path)
        if group.is_chief:
            for name, reader in self._small_files.items():
                stream = (self._root / name).create().writer()
                for chunk in reader.chunks():
                    stream.write(raw_bytes(chunk))
            for output in self.outputs[1:]:
                for name, reader in self._step.manager_files.items():
                    (output.staging / name).write(reader.slice(0, reader.rows).tobytes())


def _step_output(destination: Destination, origin: StepOrigin, steps: int) -> Output:
    """The step's number goes up by the steps that its tables have taken since it was saved."""
    folder, number = destination.path, max(0, origin.number + steps - origin.steps)
    with reading_back(folder):
        check_step_name(name := f"{origin.prefix}{number:0{origin.digits}d}")
    if folder.name.endswith((".tgz", ".tar", ".tar.gz")) and not folder.is_folder():
        raise BadInput(f"{folder} names an archive, but orbax is written as a directory.")
    newest = next(iter(steps_in(folder, names_in(folder))), None)
    if newest and (newest.number or 0) > number:
        log.warning(f"a trainer would restore {newest.folder}, which is later than step {number}")
    return destination.folder(folder / name)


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


def _stack_note(stack: Stack) -> dict[str, object]:
    note: dict[str, object] = {"estimated": bool(stack.limits and stack.limits.estimated)}
    return note if stack.stride is None else {**note, "stride": stack.stride}


def _check_stacks(layout: Layout, tables: Mapping[str, TrainerTable], chosen: bool) -> None:
    """`chosen` says that the user has said how to stack."""
    stacks, specs = layout.stacks_of(tables), [item.spec for item in tables.values()]
    automatic = [stack for stack in stacks if stack.auto_budget]
    budget = automatic[0].auto_budget if automatic and not chosen else None
    if budget and not auto_stacks_alike(automatic, specs, layout, budget):
        raise BadInput(
            f"the stacks {listed(stack.name for stack in automatic)} look auto-stacked, and on "
            "this slice and batch size the trainer would make other stacks, with other names. "
            "Pass --stack auto to regroup as it will, or --stack keep."
        )
    for stack in stacks:
        if len({_arrays_of(tables[name]) for name in stack.tables}) > 1:
            raise BadInput(
                f"stack {stack.name!r}: {listed(stack.tables)} differ in slots or dtype, so they "
                "cannot share arrays. Pass --stack auto or --stack none."
            )
    if layout.shards & (layout.shards - 1):
        log.warning(
            f"jax-tpu-embedding trains on a power of two of SparseCores, not {layout.shards}"
        )
    if (layout.batch_size or 0) % layout.shards:
        log.warning(
            f"jax-tpu-embedding cannot share a batch of {layout.batch_size} evenly among "
            f"{layout.shards} SparseCores: see --batch-size"
        )
    if odd := [
        spec.name for spec in specs if any(row.dtype != "float32" for row in spec.arrays.values())
    ]:
        log.warning(
            f"jax-tpu-embedding trains float32 only, but these keep their dtype: {listed(odd)}"
        )
    if bare := [stack.name for stack in stacks if not stack.limits]:
        log.warning(
            f"no FDO limits are known for {listed(bare)}, so the spec has the library's "
            f"{DEFAULT_LIMIT}/{DEFAULT_LIMIT}: measure them with fdo scan"
        )


def _arrays_of(item: TrainerTable) -> frozenset[object]:
    arrays = item.spec.arrays.items()
    return frozenset((item.slot_keys.get(name), row.dtype, len(row.shape)) for name, row in arrays)
