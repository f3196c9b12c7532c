"""Writing a step: uncompressed chunks, a file for each device, filled in place."""

import io
import math
from collections.abc import Mapping

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.byte_rows import bytes_of, bytes_reader, json_reader
from embtool.formats.checkpoints.orbax.checkpoint import Leaf, join
from embtool.formats.checkpoints.orbax.optimizers import TrainerTable, for_trainer
from embtool.formats.checkpoints.orbax.origin import FORMAT_NAME, NOTE_FILE, Origin, StepOrigin
from embtool.formats.checkpoints.orbax.spec import (
    DEFAULT_LIMIT,
    read_spec,
    saved_padding,
    saved_spec_text,
    spec_text,
)
from embtool.formats.checkpoints.orbax.stacks import SLOT, array_leaf
from embtool.formats.checkpoints.orbax.steps import (
    COMMIT_MARK,
    MANAGER_FOLDER,
    check_step_name,
    names_in,
    steps_in,
)
from embtool.formats.checkpoints.orbax.textproto import string
from embtool.formats.checkpoints.orbax.trees import NewStep
from embtool.formats.checkpoints.orbax.zarr import Grid, Shape
from embtool.formats.checkpoints.stack_transfers import pad_on_disk, stack_transfer
from embtool.formats.checkpoints.stacked_rows import into_slices, widened
from embtool.formats.checkpoints.tpu_slots import (
    check_stackable,
    padded_row,
    padding_for,
    without_zero_accumulators,
)
from embtool.formats.checkpoints.trainers import SavedSlot, slots_to_write, warn_of_foreign_extras
from embtool.formats.interface import Destination
from embtool.formats.metadata import reading_back
from embtool.layout.layout import SPARSECORE, Layout, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import PaddedStack, auto_stacks_alike, pad_stack
from embtool.layout.target import Target, resolve_layout
from embtool.rows.readers import OffsetRows, RowReader
from embtool.storage.blobs import Upload
from embtool.storage.inputs import Input
from embtool.storage.location import Location
from embtool.storage.publishing import Output
from embtool.tables.dtypes import dtype_named, raw_bytes
from embtool.tables.table import PARAMETERS, RowType
from embtool.units import MIB, ceil_div

_PLAIN_CHUNK_BYTES = 256 * MIB
_NOTED = ("shards", "hosts", "topology", "sparsecores_per_device", "batch_size")


class CheckpointWriter(Sink):
    divisible = resumable = True

    def __init__(self, source: Source, destination: Destination) -> None:
        steps = max(spec.step for spec in source.specs.values())
        origins = {name: Origin.of(spec) for name, spec in source.specs.items()}
        extras = source.extras_of(FORMAT_NAME)
        origin = StepOrigin(**extras.about) if extras else StepOrigin()
        self.outputs = [_step_output(destination, origin, steps)]
        stacked = _stacked_part(source, destination.layout)
        replaced = [leaf for item in origins.values() for leaf in item.leaves]
        if stacked.tables:
            replaced += map(Leaf.from_json, origin.carried_stacks)
        self._step = NewStep(extras, steps, replaced)
        self._layout = destination.layout
        # A table that is new to a keras-rs model is named as the others are.
        self._keras_prefix = next(filter(None, (it.keras_prefix for it in origins.values())), None)
        self._root = self.outputs[0].staging
        if self._root.scheme == "s3":
            log.warning(
                "on s3://, Orbax takes a step for finished as soon as it appears: do not start a "
                f"trainer on {self._root.parent} until this command ends"
            )
        self.transfers: list[Transfer] = []
        self._filled: list[Transfer] = []  # Those whose padding is not zero.
        self._parts: list[tuple[Grid, range, int]] = []  # Each transfer's files, and their size.
        # A process knows only the files that it made, as a pod has millions.
        self._uploads: dict[tuple[str, int], Upload] = {}
        self.files = 0
        plain = [table for name, table in source.tables.items() if name not in stacked.tables]
        for table in plain:
            self._add_plain(table)
        notes = {table.spec.name: {"step": table.spec.step} for table in plain}
        if stacked.tables:
            own = self._add_stacks(stacked, destination, notes)
        elif origin.carried_stacks:  # Their spec and their note are carried too.
            own = {}
        else:
            own = {join(self._step.first_item, NOTE_FILE): json_reader({"tables": notes})}
        if self._step.manager_files and not (destination.path / MANAGER_FOLDER).exists():
            self.outputs.append(destination.folder(destination.path / MANAGER_FOLDER))
        warn_of_foreign_extras(source, FORMAT_NAME)
        self._small_files = self._step.files(destination) | own
        # An item may be restored by its own path. The step's mark comes first, since it decides.
        marks = [name for name in self._small_files if name.endswith(f"/{COMMIT_MARK}")]
        self.outputs[0].marks = [self._root / name for name in (COMMIT_MARK, *marks)]
        self.files += len(self._small_files)
        self.nbytes += sum(reader.rows for reader in self._small_files.values())

    def _add_stacks(
        self, source: Source, destination: Destination, notes: Mapping[str, object]
    ) -> dict[str, RowReader]:
        layout, step = self._layout, self._step
        tables = {name: for_trainer(table) for name, table in source.tables.items()}
        specs = {name: item.spec for name, item in tables.items()}
        if not destination.is_like:
            _check_stacks(layout, tables, chosen=destination.target.stack is not None)
            _warn_of_inferences(source, destination)
        stacks, items = layout.stacks_of(tables), []
        for stack in stacks:
            if destination.is_like:
                padded = saved_padding([specs[name] for name in stack.tables])
            else:
                padded = pad_stack(stack, specs, layout.shards)
            items.append(self._add_stack(stack, padded, tables).item)
        # A new item would upset a trainer that saved none for its spec.
        spec_path = step.spec_path or join(items[0], "embedding_spec.pbtxt")
        with reading_back(destination.path):
            if destination.is_like:
                spec = saved_spec_text(step.origin.spec, layout, specs).encode()
            else:
                members = {name: (item.spec, item.optimizer) for name, item in tables.items()}
                spec = spec_text(step.origin.spec, layout, members).encode()
            read_spec(Input(io.BytesIO(spec), spec_path))
        note = {
            "layout": {name: value for name in _NOTED if (value := getattr(layout, name))},
            "stacks": {stack.name: _stack_note(stack) for stack in stacks},
            "tables": {**notes, **{name: table.note() for name, table in tables.items()}},
        }
        return {spec_path: bytes_reader(spec), join(items[0], NOTE_FILE): json_reader(note)}

    def _add_stack(
        self, stack: Stack, padded: PaddedStack, tables: Mapping[str, TrainerTable]
    ) -> Leaf:
        members, layout = [tables[name] for name in stack.tables], self._layout
        first, origin = members[0], Origin.of(members[0].spec)
        node = self._step.place_for(origin.home).child(stack.name)
        prefix = origin.keras_prefix or self._keras_prefix
        if not first.slot_keys and prefix is None:
            self._step.add_empty(node.child(SLOT), origin.no_slots or "None")
        for array, row in first.spec.arrays.items():
            keys = first.slot_keys.get(array)
            leaf = array_leaf(node, keys, prefix)
            wide = padded_row(row, padded)
            grid = self._add_array(leaf, *_shapes(padded, wide, layout, origin.leading_axis), wide)
            for item in members:
                own = next(
                    (name for name, its in item.slot_keys.items() if its == keys), PARAMETERS
                )
                check_stackable(item.spec)
                readers, fill = without_zero_accumulators(item.table).readers, padding_for(own)
                self._add_rows(
                    widened(readers[own], wide, fill),
                    layout.placement(item.spec),
                    grid,
                    range(grid.file_count),
                    (padded, item.spec.name),
                    fill,
                )
        return node

    def _add_plain(self, table: SourceTable) -> None:
        """Put an ordinary array and its slots back in their places."""
        for recorded, reader in _plain_readers(table).items():
            leaf, row = Leaf(self._step.place_for(recorded).item, recorded.keys), reader.row_type
            self._step.plain.add(leaf)
            rows = ceil_div(reader.rows, ceil_div(reader.rows * row.nbytes, _PLAIN_CHUNK_BYTES))
            grid = self._add_array(leaf, (reader.rows, *row.shape), (rows, *row.shape), row)
            for number in range(grid.file_count):
                part = OffsetRows(reader, number * rows, min(rows, reader.rows - number * rows))
                self._add_rows(part, Placement(part.rows), grid, range(number, number + 1))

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
        member: tuple[PaddedStack, str] | None = None,
        fill: float = 0,
    ) -> None:
        def write(number: int, offset: int, data: memoryview) -> None:
            self._uploads[grid.key, files[number]].write(offset, data)

        def path(number: int) -> Location:
            return self._root / grid.nth_path(files[number])

        count = len(files)
        if member:
            transfer = stack_transfer(reader, placement, *member, write, count, count, path, fill)
        else:
            transfer = Transfer([reader], into_slices(write), placement, files=count, path=path)
        self.transfers.append(transfer)
        if fill:
            self._filled.append(transfer)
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
        for transfer in self._filled:
            pad_on_disk(transfer, group)
        if group.is_chief:
            for name, reader in self._small_files.items():
                stream = (self._root / name).create().writer()
                for chunk in reader.chunks():
                    stream.write(raw_bytes(chunk))
            for output in self.outputs[1:]:
                for name, reader in self._step.manager_files.items():
                    (output.staging / name).write(bytes_of(reader))


def fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    """Stack by the optimizers that the library will have, without the arrays beside the stacks."""
    if target.stack not in ("auto", "none"):
        return layout
    beside = _beside_stacks(source)
    specs = [for_trainer(table).spec for name, table in source.tables.items() if name not in beside]
    return resolve_layout(target, source.layout, specs)


def _beside_stacks(source: Source) -> set[str]:
    """The tables that were ordinary arrays in a checkpoint with stacks."""
    extras = source.extras_of(FORMAT_NAME)
    if not (extras and StepOrigin(**extras.about).home):
        return set()
    return {name for name, spec in source.specs.items() if Origin.of(spec).leaf}


def _stacked_part(source: Source, layout: Layout) -> Source:
    """The source with just the tables that go into stacks."""
    if layout.strategy != SPARSECORE:
        if others := [name for name, spec in source.specs.items() if not Origin.of(spec).leaf]:
            raise BadInput(
                f"an Orbax checkpoint of {listed(others)} needs a sparsecore layout, not "
                f"{layout}. Pass a --topology with SparseCores, such as v5p-8 or v6e-8, "
                "or --shards N --strategy sparsecore."
            )
        return source.with_tables([])
    beside = _beside_stacks(source)
    if len(beside) == len(source.tables):
        raise BadInput(
            f"{listed(sorted(beside))} lay beside the SparseCore stacks, which were not picked and "
            "so cannot move to another slice. Pick their tables too, or give no SparseCore layout."
        )
    for stack in layout.stacks_of(sorted(beside)):
        if not beside.issuperset(stack.tables):
            raise BadInput(
                f"stack {stack.name!r} has a table that the trainer keeps outside its stacks: "
                f"{listed(sorted(beside.intersection(stack.tables)))}. Pass --stack auto or none."
            )
    return source.with_tables(item for name, item in source.tables.items() if name not in beside)


def _plain_readers(table: SourceTable) -> dict[Leaf, RowReader]:
    """What goes into each of the leaves that an ordinary array and its slots came from."""
    spec, origin = table.spec, Origin.of(table.spec)
    assert origin.leaf is not None
    saved = {
        slot: SavedSlot(
            place.leaf.path, RowType(dtype_named(place.dtype), (spec.dim,) if place.is_wide else ())
        )
        for slot, place in origin.slot_leaves.items()
    }
    readers = {origin.leaf: table.readers[PARAMETERS]}
    for slot, reader in slots_to_write(table, saved, None, first_sum=0.1).items():
        place = origin.slot_leaves[slot]
        readers[place.leaf] = place.signed(reader) if slot in spec.slots else reader
    return readers


def _warn_of_inferences(source: Source, destination: Destination) -> None:
    """Say what is taken for the trainer's habit, as no checkpoint records it."""
    layout, old = destination.layout, source.layout or Layout()
    stacks = layout.stacks_of(source.tables)
    shared = [stack for stack in stacks if stack.tables[1:]]
    for stack in shared:
        if stack.stride not in (None, layout.sparsecores_per_device):
            log.warning(
                f"stack {stack.name!r} is rotated by {stack.stride}, unlike the library's default "
                f"on this slice, so the trainer is taken to pass rotation={stack.stride}"
            )
    automatic = [stack.name for stack in shared if stack.auto_budget]
    origins = [Origin.of(spec) for spec in source.specs.values()]
    names = [stack.name for stack in stacks]
    is_renamed = {*names} != {string(origin.stack_spec, "stack_name") for origin in origins}
    may_regroup = (layout.shards, layout.batch_size) != (old.shards, old.batch_size)
    is_checked = layout.batch_size and all(stack.auto_budget for stack in stacks)
    is_unchecked = may_regroup and len(origins) > 1 and not is_checked
    if any(origin.keras_prefix for origin in origins) and (is_renamed or is_unchecked):
        log.warning(
            f"Keras skips saved variables that the model lacks without a word: build the model "
            f"for the new slice, see that its stacks are {listed(names)}, and call load_weights"
        )
    elif automatic and not layout.batch_size and layout.shards < old.shards:
        log.warning(
            f"the stacks {listed(automatic)} look auto-stacked, and are taken to stay whole on "
            "this smaller slice. Pass --batch-size to have that checked"
        )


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
