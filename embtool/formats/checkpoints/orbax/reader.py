"""An Orbax checkpoint as a source: its spec matched with the arrays of its trees."""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from embtool.containers.detect import Container
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats.checkpoints.counters import step_in
from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint, is_counter, open_step, outside
from embtool.formats.checkpoints.orbax.choosing import find_specs
from embtool.formats.checkpoints.orbax.described import Described
from embtool.formats.checkpoints.orbax.optimizers import read_optimizer
from embtool.formats.checkpoints.orbax.origin import (
    FORMAT_NAME,
    NOTE_FILE,
    Origin,
    StepOrigin,
    pack,
)
from embtool.formats.checkpoints.orbax.plain import plain_tables
from embtool.formats.checkpoints.orbax.spec import (
    Member,
    Spec,
    StackSpec,
    feature_ranks,
    mismatch,
)
from embtool.formats.checkpoints.orbax.stacks import (
    CORES_PER_DEVICE,
    Variables,
    find_stacks,
    keras_counter,
    nameless_stacks,
    saving_devices,
    shapes_of,
)
from embtool.formats.checkpoints.orbax.steps import find_step
from embtool.formats.checkpoints.orbax.zarr_rows import ChunkedRows
from embtool.formats.checkpoints.stacked_rows import table_rows_below, unstacked
from embtool.formats.interface import Hints
from embtool.formats.metadata import parsing
from embtool.layout.layout import DIV, SPARSECORE, Layout, Limits, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import ACTIVATION_BYTES_LIMIT, auto_stacks_alike
from embtool.layout.target import SourceLayout
from embtool.rows.readers import RowReader
from embtool.storage.interface import Key
from embtool.tables.table import PARAMETERS, Optimizer, Table

_Note = Mapping[str, Any]


def read(container: Container, hints: Hints) -> Source:
    path, step = container.location, find_step(container, hints.version)
    checkpoint = open_step(step)
    note_path = next((path for path in checkpoint.files if Key(path).name == NOTE_FILE), None)
    counter = _counter(checkpoint)
    steps = (step.number or 0) if counter is None else counter
    with parsing(checkpoint.where):
        note = json.loads(checkpoint.files[note_path].whole()) if note_path else {}
        specs = find_specs(checkpoint, hints.spec)
        found = find_stacks(checkpoint, specs.stack_names)
        in_stacks = [leaf for variables in found.values() for leaf in variables.leaves]
        plain = plain_tables(checkpoint, hints, set(in_stacks), specs.table_names)
        picked = [table for table in plain if table.implied or table.spec.name in hints.tables]
        tables: list[SourceTable] = []
        spec, layout = None, None
        if not (found or specs.stack_names):
            _check_in_id_order(checkpoint, picked or plain, hints.layout)
        elif not picked or len(picked) < len({*hints.tables}):  # Otherwise, no stack is wanted.
            spec, described = specs.choose(found, hints.layout)
            tables, layout = _stacked_tables(checkpoint, spec, described, found, hints, note, steps)
        tables += (table.with_spec(step=steps) for table in plain)
        tables = [_with_notes(table, note.get("tables", {})) for table in tables]
    taken = [leaf for table in picked for leaf in Origin.of(table.spec).leaves]
    furthest = max(table.spec.step for table in tables if table.implied or not spec)
    origin = StepOrigin(
        number=furthest if step.number is None else step.number,
        steps=furthest,
        prefix=step.prefix,
        digits=step.digits,
        home=next(iter(found.values())).node.parent.to_json() if found else None,
        taken=[leaf.path for leaf in (in_stacks + taken if spec else taken)],
        spec_path=specs.path,
        spec=spec.message if spec else {},
        carried_stacks=[] if spec else [leaf.to_json() for leaf in in_stacks],
    )
    others = outside(checkpoint.files, set(origin.taken))
    rewritten = () if origin.carried_stacks else (note_path, specs.path)
    rest = {name: item for name, item in others.items() if name not in rewritten}
    paths = (path, step.folder) if path.is_folder() else (path,)
    return Source(
        container.name,
        FORMAT_NAME,
        paths,
        by_name(tables),
        layout,
        step.number,
        extras=(pack(origin, rest),),
    )


def _check_in_id_order(
    checkpoint: Checkpoint, plain: Sequence[SourceTable], said: SourceLayout | None
) -> None:
    """Refuse a checkpoint without stacks if it has no table, or if its rows may be sharded."""
    if not plain:
        raise BadInput(f"{checkpoint.where} holds no table, which is a 2-D array of floats.")
    if said and said.strategy != DIV and said.shards != 1:
        raise BadInput(
            f"{checkpoint.where} names no SparseCore stack, so embtool cannot apply "
            "--source-layout to it. If its rows are sharded, save the variables under their own "
            "names. If they are in id order, leave the flag out."
        )
    leaves = [Origin.of(table.spec).leaves[0] for table in plain]
    if said is None and (stacks := nameless_stacks(checkpoint, leaves)):
        raise BadInput(
            f"{checkpoint.where}: {listed(leaf.path for leaf in stacks)} may be keras-rs "
            "SparseCore stacks, saved without their names, whose rows are not in id order. Save "
            "the model with keras.callbacks.OrbaxCheckpoint or model.save(). If they are ordinary "
            "arrays, pass --source-layout div."
        )


def _counter(checkpoint: Checkpoint) -> int | None:
    counters = (array for leaf, array in checkpoint.arrays.items() if is_counter(leaf, array))
    return next((step_in(ChunkedRows(array)) for array in counters), None)


def _stacked_tables(
    checkpoint: Checkpoint,
    spec: Spec,
    described: Described | None,
    found: Mapping[str, Variables],
    hints: Hints,
    note: _Note,
    steps: int,
) -> tuple[list[SourceTable], Layout]:
    sharded = described is not None or _is_sharded(checkpoint, spec, found, hints)
    tables, ranks = [], described.ranks if described else feature_ranks(spec)
    for stack in spec.stacks:
        for members in [stack.members] if sharded else [(member,) for member in stack.members]:
            variables = found[stack.name if sharded else members[0].name]
            wanted = [member for member in members if member.name in hints.tables] or members
            places = [
                (_placement(item, stack), item.offset) if sharded else (Placement(item.rows), 0)
                for item in wanted
            ]
            arrays = _open_arrays(variables, places)
            counter = keras_counter(checkpoint, variables)
            step = step_in(ChunkedRows(counter)) if counter else steps
            for member in members:
                readers = [_unstacked(member, stack, item) if sharded else item for item in arrays]
                table = _member_table(member, stack, variables, readers, ranks[member.name])
                tables.append(table.with_spec(step=step))
    tables.sort(key=lambda table: min(ranks[table.spec.name]))  # Auto stacking depends on it.
    layout, stack_notes = _saved_layout(checkpoint, spec, found), note.get("stacks", {})
    if described:
        layout = replace(described.layout, batch_size=layout.batch_size)
        stack_notes = {
            stack.name: {"stride": stack.stride}
            for stack in layout.stacks
            if stack.stride is not None
        }
    elif note.get("layout", {}).get("shards") == spec.shards:
        layout = replace(layout, **note["layout"])
    if hints.layout and not described:
        _warn_of_other_slice(checkpoint, layout, hints.layout)
    specs = [table.spec for table in tables]
    layout = _with_stacks(layout, spec, specs, stack_notes)
    return tables, layout if sharded else Layout(batch_size=layout.batch_size, stacks=layout.stacks)


def _warn_of_other_slice(checkpoint: Checkpoint, saved: Layout, said: SourceLayout) -> None:
    """Slices with equally many shards, such as v5p-8 and v6e-8, differ in their rotations."""
    if said.topology and said.shards == saved.shards:
        cores = said.layout(saved.shards, checkpoint.where).sparsecores_per_device
        if saved.sparsecores_per_device not in (None, cores):
            log.warning(
                f"{checkpoint.where} was not saved on {said.topology}: its spec holds over "
                "--source-layout"
            )


def _is_sharded(
    checkpoint: Checkpoint, spec: Spec, found: Mapping[str, Variables], hints: Hints
) -> bool:
    """Without a target, the library's converter unshards the tables but keeps the old spec."""
    fault, said = mismatch(spec, shapes_of(found)), hints.layout
    unpadded = {member.name: (member.rows, member.dim) for member in spec.members}
    is_unstacked = unpadded == shapes_of(found)
    if is_unstacked and said and said.strategy == DIV and said.shards in (None, 1):
        return False
    if fault and not is_unstacked:
        raise BadInput(f"{checkpoint.where} does not match the spec: {fault}.")
    if fault:
        log.warning(
            f"{checkpoint.where} holds its tables in id order, although its spec has stacks"
        )
    return not fault


def _with_notes(table: SourceTable, notes: _Note) -> SourceTable:
    """The table with its step, and with the optimizer that the spec could only call CUSTOM."""
    note = notes.get(table.spec.name, {})
    table = table.with_spec(step=int(note.get("step", table.spec.step)))
    if "optimizer" not in note:
        return table
    origin, names = Origin.of(table.spec), note["slots"]
    optimizer = Optimizer(str(note["optimizer"]["name"]), dict(note["optimizer"]["settings"]))
    slots = {names.get(slot, slot): keys for slot, keys in origin.slots.items()}
    readers = {names.get(array, array): reader for array, reader in table.readers.items()}
    return table.with_readers(readers).with_spec(
        optimizer=optimizer, origin=replace(origin, slots=slots).to_json()
    )


def _open_arrays(
    variables: Variables, wanted: Sequence[tuple[Placement, int]]
) -> list[ChunkedRows]:
    """Readers of the stack's table, then of its slots, for the tables at these row offsets."""
    shape, readers = variables.table.shape, []
    one_a_row = (math.prod(shape[:-1]),)
    for array in (variables.table, *variables.slots.values()):
        if array.dtype is None or array.shape not in (shape, one_a_row):
            raise BrokenSource(f"{array.where} is not an array of numbers of shape {list(shape)}.")
        readers.append(ChunkedRows(array))
        readers[-1].rows_per_pass = sum(placement.rows for placement, _ in wanted)
        readers[-1].wanted_below = functools.partial(table_rows_below, wanted, readers[-1].rows)
    for reader, following in itertools.pairwise(readers):
        reader.following = following
    return readers


def _placement(member: Member, stack: StackSpec) -> Placement:
    rotation = member.rotation % stack.shards
    return Placement(member.rows, stack.shards, interleaved=True, rotation=rotation)


def _unstacked(member: Member, stack: StackSpec, array: RowReader) -> RowReader:
    return unstacked(array, _placement(member, stack), member.offset, member.dim)


def _member_table(
    member: Member,
    stack: StackSpec,
    variables: Variables,
    readers: Sequence[RowReader],
    ranks: Sequence[int],
) -> SourceTable:
    optimizer, slots = read_optimizer(member.optimizer, variables.slot_names)
    shape = variables.table.shape
    leading_axis = "shard" if shape[0] == stack.shards else "device"
    origin = Origin(
        home=variables.node.parent,
        slots=dict(zip(slots, variables.slots, strict=True)),
        no_slots=variables.no_slots,
        leading_axis=leading_axis if len(shape) == 3 else None,
        spec=member.message,
        stack_spec=stack.message,
        feature_ranks=ranks,
        keras_prefix=variables.keras_prefix,
    )
    if len({PARAMETERS, *slots}) != len(readers):
        raise BadInput(f"{variables.table.where}: its slots' names collide: {listed(slots)}.")
    return SourceTable.of(
        member.name,
        dict(zip((PARAMETERS, *slots), readers, strict=True)),
        optimizer=optimizer,
        combiner=member.combiner,
        features=member.features,
        origin=origin.to_json(),
    )


def _saved_layout(checkpoint: Checkpoint, spec: Spec, found: Mapping[str, Variables]) -> Layout:
    """The slice that saved the checkpoint, as far as its devices' parts and rotations tell.

    Chunks would mislead: Orbax cuts a large part into several. So may the shape that a device
    wrote, since replicas share the writing, and it is only used where no sharding was saved.
    """
    shards, processes, first = spec.shards, checkpoint.processes, next(iter(found.values()))
    shape, part = first.table.shape, checkpoint.write_shapes[first.leaves[0]]
    counts: list[float] = []  # Evidence of how many SparseCores a device has, the best first.
    if len(shape) == 3:
        counts.append(shards / shape[0])
    elif devices := saving_devices(checkpoint, first):
        if devices > 1:
            counts.append(shards / devices)
    elif part and shape[0] / part[0] > 1:
        counts.append(shards * part[0] / shape[0])
    counts += [stack.physical[1].rotation for stack in spec.stacks if stack.members[1:]]
    per_device = next((int(n) for n in counts if n in CORES_PER_DEVICE and shards % n == 0), None)
    hosts = processes if processes and shards % processes == 0 else 1
    features = (feature for member in spec.members for feature in member.features)
    batches = [feature.output_shape[0] for feature in features if feature.output_shape]
    return Layout(SPARSECORE, shards, hosts, None, per_device, min(batches, default=0) or None)


def _with_stacks(
    layout: Layout, spec: Spec, tables: Sequence[Table], notes: Mapping[str, Mapping[str, int]]
) -> Layout:
    stacks = [_stack(stack, layout, notes.get(stack.name, {})) for stack in spec.stacks]
    budget = next((stack.budget for stack in spec.stacks if stack.budget), ACTIVATION_BYTES_LIMIT)
    if auto_stacks_alike(stacks, tables, layout, budget):
        stacks = [replace(stack, auto_budget=budget) for stack in stacks]
    return replace(layout, stacks=tuple(stacks))


def _stack(stack: StackSpec, layout: Layout, note: Mapping[str, int]) -> Stack:
    shards, per_device = layout.shards, layout.sparsecores_per_device
    rotations = tuple(member.rotation % shards for member in stack.physical)
    stride = (rotations[1] - rotations[0]) % shards if rotations[1:] else None
    usual = {count % shards for count in ((per_device,) if per_device else CORES_PER_DEVICE)}
    limits = (
        Limits(*stack.limits, shards, layout.batch_size, bool(note.get("estimated")))
        if any(stack.limits)
        else None
    )
    names = tuple(member.name for member in stack.physical)
    if "stride" in note:
        stride = int(note["stride"])
    elif stride in usual:
        stride = None
    return Stack(stack.name, names, rotations, limits, stride)
