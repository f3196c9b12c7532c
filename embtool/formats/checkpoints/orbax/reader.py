"""An Orbax checkpoint as a source: its spec matched with the arrays of its trees."""

import itertools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from embtool.containers.detect import Container
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint, Leaf, open_step, outside
from embtool.formats.checkpoints.orbax.optimizers import read_optimizer
from embtool.formats.checkpoints.orbax.origin import (
    FORMAT_NAME,
    NOTE_FILE,
    Origin,
    StepOrigin,
    pack,
)
from embtool.formats.checkpoints.orbax.spec import (
    SPEC_FILE,
    Member,
    Spec,
    StackSpec,
    feature_ranks,
    read_spec,
    spec_paths,
)
from embtool.formats.checkpoints.orbax.steps import find_step
from embtool.formats.checkpoints.orbax.zarr import Array, ChunkedRows
from embtool.formats.checkpoints.stacked_rows import unstacked
from embtool.formats.interface import Hints
from embtool.formats.metadata import parsing
from embtool.layout.layout import DIV, SPARSECORE, Layout, Limits, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import ACTIVATION_BYTES_LIMIT, auto_stacks_alike
from embtool.rows.readers import RowReader
from embtool.storage.inputs import Input, open_input
from embtool.storage.interface import Key, Location
from embtool.tables.dtypes import is_float
from embtool.tables.table import PARAMETERS, Optimizer, Table

_COUNTERS = (("step",), ("step", "value"), ("global_step",), ("global_step", "value"))
TABLE, SLOT = "table", "slot"
_CONTAINERS = {"embedding_table", "sc_embedding_variables"}  # Of NNX and Linen.
_CORES_PER_DEVICE = (2, 4)


@dataclass(frozen=True)
class _Variables:
    """The node of a tree that holds a stack's `table` and `slot`."""

    node: Leaf
    table: Array
    slots: Mapping[Leaf, Array]
    no_slots: str | None  # The type of the empty `slot`, if there is one.

    @property
    def name(self) -> str:
        return self.node.names[-1]

    @property
    def leaves(self) -> list[Leaf]:
        return [self.node.child(TABLE), *(self.slots or [self.node.child(SLOT)])]

    @property
    def slot_names(self) -> list[str]:
        return [".".join(leaf.names[len(self.node.keys) + 1 :]) for leaf in self.slots]


def read(container: Container, hints: Hints) -> Source:
    path, step = container.location, find_step(container, hints.version)
    checkpoint = open_step(step)
    spec, spec_path = _find_spec(checkpoint, hints.spec)
    found = _find_variables(checkpoint, {stack.name for stack in spec.stacks} if spec else ())
    note_path = next((path for path in checkpoint.files if Key(path).name == NOTE_FILE), None)
    counter = _counter(checkpoint)
    steps = (step.number or 0) if counter is None else counter
    with parsing(checkpoint.where):
        note = json.loads(checkpoint.files[note_path].whole()) if note_path else {}
        if spec:
            tables, layout = _stacked_tables(checkpoint, spec, found, hints, note)
            taken = [leaf for variables in found.values() for leaf in variables.leaves]
        elif found:
            raise BadInput(
                f"{checkpoint.where} holds the SparseCore stacks {listed(found)}, but not the "
                "embedding spec that says where their rows lie. Pass it with --spec FILE."
            )
        else:
            (tables, taken), layout = _plain_tables(checkpoint, hints.tables), None
        tables = [_with_notes(table, note.get("tables", {}), steps) for table in tables]
    furthest = max(table.spec.step for table in tables)
    origin = StepOrigin(
        furthest if step.number is None else step.number,
        furthest,
        step.prefix,
        step.digits,
        next(iter(found.values())).node.parent.to_json() if found else None,
        [leaf.path for leaf in taken],
        spec_path,
        spec.message if spec else {},
    )
    others = outside(checkpoint.files, set(origin.taken))
    rest = {name: item for name, item in others.items() if name not in (note_path, spec_path)}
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


def _find_spec(checkpoint: Checkpoint, given: Location | None) -> tuple[Spec | None, str | None]:
    with parsing(checkpoint.where):
        paths = spec_paths(checkpoint.files)
    if given is not None:
        with open_input(given / SPEC_FILE if given.is_folder() else given) as stream:
            return read_spec(stream), paths[0] if len(paths) == 1 else None
    if len(paths) > 1:
        raise BadInput(f"{checkpoint.where} has several specs: {listed(paths)}. Pick with --spec.")
    if not paths:
        return None, None
    stream = Input(checkpoint.files[paths[0]].stream(), f"{checkpoint.where}/{paths[0]}")
    return read_spec(stream), paths[0]


def _counter(checkpoint: Checkpoint) -> int | None:
    for leaf, array in checkpoint.arrays.items():
        if leaf.names in _COUNTERS and not array.shape and array.dtype and array.dtype.kind in "iu":
            return max(0, int(ChunkedRows(array).slice(0, 1)[0]))
    return None


def _stacked_tables(
    checkpoint: Checkpoint,
    spec: Spec,
    found: Mapping[str, _Variables],
    hints: Hints,
    note: Mapping[str, Any],
) -> tuple[list[SourceTable], Layout]:
    sharded = _is_sharded(checkpoint, spec, found, hints)
    tables, ranks = [], feature_ranks(spec)
    for stack in spec.stacks:
        for members in [stack.members] if sharded else [(member,) for member in stack.members]:
            variables = found[stack.name if sharded else members[0].name]
            wanted = [member for member in members if member.name in hints.tables] or members
            arrays = _open_arrays(variables, sum(item.rows for item in wanted))
            for member in members:
                readers = [_unstacked(member, stack, item) if sharded else item for item in arrays]
                tables.append(_member_table(member, stack, variables, readers, ranks[member.name]))
    tables.sort(key=lambda table: min(ranks[table.spec.name]))  # Auto stacking depends on it.
    layout = _saved_layout(checkpoint, spec, found)
    if note.get("layout", {}).get("shards") == spec.shards:
        layout = replace(layout, **note["layout"])
    specs = [table.spec for table in tables]
    layout = _with_stacks(layout, spec, specs, note.get("stacks", {}))
    return tables, layout if sharded else Layout(batch_size=layout.batch_size, stacks=layout.stacks)


def _is_sharded(
    checkpoint: Checkpoint, spec: Spec, found: Mapping[str, _Variables], hints: Hints
) -> bool:
    """Without a target, the library's converter unshards the tables but keeps the old spec."""
    fault, said = _mismatch(spec, found), hints.layout
    unpadded = {member.name: (member.rows, member.dim) for member in spec.members}
    is_unstacked = unpadded == {name: variables.table.shape for name, variables in found.items()}
    if is_unstacked and said and said.strategy == DIV and said.shards in (None, 1):
        return False
    if fault and not is_unstacked:
        raise BadInput(f"{checkpoint.where} does not match the spec: {fault}.")
    if fault:
        log.warning(
            f"{checkpoint.where} holds its tables in id order, although its spec has stacks"
        )
    return not fault


def _plain_tables(
    checkpoint: Checkpoint, picked: Sequence[str]
) -> tuple[list[SourceTable], list[Leaf]]:
    """Every matrix of floats, and the leaves of those that are going to be taken."""
    matrices = {
        leaf: array
        for leaf, array in checkpoint.arrays.items()
        if len(array.shape) == 2 and all(array.shape) and array.dtype and is_float(array.dtype)
    }
    if not matrices:
        raise BadInput(f"{checkpoint.where} holds no table, which is a 2-D array of floats.")
    names = {leaf: leaf.name for leaf in matrices}
    if len(set(names.values())) < len(names):
        names = {leaf: leaf.path for leaf in matrices}
    tables = []
    for leaf, array in matrices.items():
        origin = Origin(leaf=leaf).to_json()
        table = SourceTable.of(names[leaf], {PARAMETERS: ChunkedRows(array)}, origin=origin)
        tables.append(replace(table, implied=len(matrices) == 1))
    return tables, [leaf for leaf in matrices if len(matrices) == 1 or names[leaf] in picked]


def _with_notes(table: SourceTable, notes: Mapping[str, Any], steps: int) -> SourceTable:
    """The table with its step, and with the optimizer that the spec could only call CUSTOM."""
    note = notes.get(table.spec.name, {})
    table = table.with_spec(step=int(note.get("step", steps)))
    if "optimizer" not in note:
        return table
    origin, names = Origin.of(table.spec), note["slots"]
    optimizer = Optimizer(str(note["optimizer"]["name"]), dict(note["optimizer"]["settings"]))
    slots = {names.get(slot, slot): keys for slot, keys in origin.slots.items()}
    readers = {names.get(array, array): reader for array, reader in table.readers.items()}
    return table.with_readers(readers).with_spec(
        optimizer=optimizer, origin=replace(origin, slots=slots).to_json()
    )


def _find_variables(checkpoint: Checkpoint, stacks: Collection[str]) -> dict[str, _Variables]:
    """Every node that has the name of one of the `stacks`, or the form of a stack."""
    slots: dict[Leaf, dict[Leaf, Array]] = {}
    for leaf, array in checkpoint.arrays.items():
        for depth, name in enumerate(leaf.names):
            if name == SLOT:
                slots.setdefault(Leaf(leaf.item, leaf.keys[:depth]), {})[leaf] = array
    found: dict[str, _Variables] = {}
    for leaf, array in checkpoint.arrays.items():
        if len(leaf.keys) < 2 or leaf.names[-1] != TABLE:
            continue
        node = leaf.parent
        empty = checkpoint.leaves.get(node.child(SLOT))
        variables = _Variables(
            node, array, slots.get(node, {}), empty if isinstance(empty, str) else None
        )
        is_stack = (
            variables.name in stacks or variables.slots or empty or _CONTAINERS & {*node.names}
        )
        if is_stack and (first := found.setdefault(variables.name, variables)) is not variables:
            raise BadInput(
                f"{checkpoint.where} holds stack {variables.name!r} twice, as "
                f"{first.node.path} and {node.path}. embtool takes one copy of each stack."
            )
    return found


def _mismatch(spec: Spec, found: Mapping[str, _Variables]) -> str | None:
    """Why the arrays are not the stacks that the spec describes."""
    for stack in spec.stacks:
        if stack.name not in found:
            return f"it has no stack {stack.name!r}, but {listed(found) or 'none at all'}"
        shape = found[stack.name].table.shape
        rows = math.prod(shape[:-1])
        if len(shape) not in (2, 3) or (rows, shape[-1]) != (stack.rows, stack.width):
            return f"stack {stack.name!r} is {list(shape)}, not [{stack.rows}, {stack.width}]"
    others = found.keys() - {stack.name for stack in spec.stacks}
    return f"the spec does not describe {listed(sorted(others))}" if others else None


def _open_arrays(variables: _Variables, rows_per_pass: int) -> list[ChunkedRows]:
    """Readers of the stack's table, then of its slots."""
    shape, readers = variables.table.shape, []
    one_a_row = (math.prod(shape[:-1]),)
    for array in (variables.table, *variables.slots.values()):
        if array.dtype is None or array.shape not in (shape, one_a_row):
            raise BrokenSource(f"{array.where} is not an array of numbers of shape {list(shape)}.")
        readers.append(ChunkedRows(array))
        readers[-1].rows_per_pass = rows_per_pass
    for reader, following in itertools.pairwise(readers):
        reader.following = following
    return readers


def _unstacked(member: Member, stack: StackSpec, array: RowReader) -> RowReader:
    rotation = member.rotation % stack.shards
    placement = Placement(member.rows, stack.shards, interleaved=True, rotation=rotation)
    return unstacked(array, placement, member.offset, member.dim)


def _member_table(
    member: Member,
    stack: StackSpec,
    variables: _Variables,
    readers: Sequence[RowReader],
    ranks: Sequence[int],
) -> SourceTable:
    optimizer, slots = read_optimizer(member.optimizer, variables.slot_names)
    depth, shape = len(variables.node.keys) + 1, variables.table.shape
    leading_axis = "shard" if shape[0] == stack.shards else "device"
    origin = Origin(
        home=variables.node.parent,
        slots={own: leaf.keys[depth:] for own, leaf in zip(slots, variables.slots, strict=True)},
        no_slots=variables.no_slots,
        leading_axis=leading_axis if len(shape) == 3 else None,
        spec=member.message,
        stack_spec=stack.message,
        feature_ranks=ranks,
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


def _saved_layout(checkpoint: Checkpoint, spec: Spec, found: Mapping[str, _Variables]) -> Layout:
    """The slice that saved the checkpoint, as far as its devices' parts and rotations tell.

    Chunks would mislead: Orbax cuts a large part into several.
    """
    shards, processes, first = spec.shards, checkpoint.processes, next(iter(found.values()))
    shape, part = first.table.shape, checkpoint.write_shapes[first.node.child(TABLE)]
    counts: list[float] = []  # Evidence of how many SparseCores a device has, the best first.
    if len(shape) == 3:
        counts.append(shards / shape[0])
    elif part and shape[0] / part[0] > 1:
        counts.append(shards * part[0] / shape[0])
    counts += [stack.physical[1].rotation for stack in spec.stacks if stack.members[1:]]
    per_device = next((int(n) for n in counts if n in _CORES_PER_DEVICE and shards % n == 0), None)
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
    usual = {count % shards for count in ((per_device,) if per_device else _CORES_PER_DEVICE)}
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
