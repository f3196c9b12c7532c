"""The tables of a SparseCore checkpoint: its spec matched with the arrays of its trees."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, BrokenSource, listed
from embtool.formats.checkpoints.orbax import textproto
from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint, Leaf
from embtool.formats.checkpoints.orbax.chunks import ChunkedRows
from embtool.formats.checkpoints.orbax.optimizers import read_optimizer
from embtool.formats.checkpoints.orbax.origin import Origin
from embtool.formats.checkpoints.orbax.spec import TABLES, Member, Spec, StackSpec
from embtool.formats.checkpoints.orbax.zarr import Array
from embtool.formats.checkpoints.stacked_rows import unstacked
from embtool.layout.layout import SPARSECORE, Layout, Limits, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import ACTIVATION_BYTES_LIMIT, auto_stacks_alike
from embtool.rows.readers import RowReader
from embtool.tables.table import PARAMETERS, Table

TABLE, SLOT = "table", "slot"
_CONTAINERS = {"embedding_table", "sc_embedding_variables"}  # Of NNX and Linen.
_CORES_PER_DEVICE = (2, 4)


@dataclass(frozen=True)
class Variables:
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
        return [self.node.down(TABLE), *(self.slots or [self.node.down(SLOT)])]

    @property
    def slot_names(self) -> list[str]:
        return [".".join(leaf.names[len(self.node.keys) + 1 :]) for leaf in self.slots]


def find_variables(checkpoint: Checkpoint, stacks: Collection[str]) -> dict[str, Variables]:
    """Every node that has the name of one of the `stacks`, or the form of a stack."""
    slots: dict[Leaf, dict[Leaf, Array]] = {}
    for leaf, array in checkpoint.arrays.items():
        for depth in (index for index, name in enumerate(leaf.names) if name == SLOT):
            slots.setdefault(Leaf(leaf.item, leaf.keys[:depth]), {})[leaf] = array
    found: dict[str, Variables] = {}
    for leaf, array in checkpoint.arrays.items():
        if len(leaf.keys) < 2 or leaf.names[-1] != TABLE:
            continue
        node = leaf.up(1)
        empty = checkpoint.leaves.get(node.down(SLOT))
        variables = Variables(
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


def mismatch(spec: Spec, found: Mapping[str, Variables]) -> str | None:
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


def is_unstacked(spec: Spec, found: Mapping[str, Variables]) -> bool:
    """Whether each table has arrays of its own, unpadded, as the converter can leave them."""
    shapes = {member.name: (member.rows, member.dim) for member in spec.members}
    return shapes == {name: variables.table.shape for name, variables in found.items()}


def open_arrays(variables: Variables, rows_per_pass: int) -> list[ChunkedRows]:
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


def member_table(
    member: Member,
    stack: StackSpec,
    variables: Variables,
    arrays: Sequence[RowReader],
    sharded: bool,
    feature_ranks: Sequence[int],
) -> SourceTable:
    optimizer, slots = read_optimizer(
        member.message.get("optimizer", [None])[-1], variables.slot_names
    )
    readers = [_member_rows(member, stack, array) if sharded else array for array in arrays]
    depth, shape = len(variables.node.keys) + 1, variables.table.shape
    leading_axis = "shard" if shape[0] == stack.shards else "device"
    origin = Origin(
        home=variables.node.up(1),
        slots={own: leaf.keys[depth:] for own, leaf in zip(slots, variables.slots, strict=True)},
        no_slots=variables.no_slots,
        leading_axis=leading_axis if len(shape) == 3 else None,
        spec=member.message,
        stack_spec=textproto.without(stack.message, TABLES),
        feature_ranks=feature_ranks,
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


def _member_rows(member: Member, stack: StackSpec, array: RowReader) -> RowReader:
    placement = Placement(member.rows, stack.shards, True, member.rotation % stack.shards)
    return unstacked(array, placement, member.offset, member.dim)


def revealed_layout(checkpoint: Checkpoint, spec: Spec, found: Mapping[str, Variables]) -> Layout:
    """The slice that saved the checkpoint, as far as its devices' parts and rotations tell.

    Chunks would mislead: Orbax cuts a large part into several.
    """
    shards, processes, first = spec.shards, checkpoint.processes, next(iter(found.values()))
    shape, part = first.table.shape, checkpoint.write_shapes[first.node.down(TABLE)]
    devices = shape[0] if len(shape) == 3 else shape[0] / part[0] if part else 1
    counts = [shards / devices] if devices > 1 or len(shape) == 3 else []
    counts += [stack.physical[1].rotation for stack in spec.stacks if stack.members[1:]]
    per_device = next((int(n) for n in counts if n in _CORES_PER_DEVICE and shards % n == 0), None)
    hosts = processes if processes and shards % processes == 0 else 1
    batches = [
        item.output_shape[0] for m in spec.members for item in m.features if item.output_shape
    ]
    return Layout(SPARSECORE, shards, hosts, None, per_device, min(batches, default=0) or None)


def with_stacks(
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
    own_stride = int(note["stride"]) if "stride" in note else None if stride in usual else stride
    return Stack(stack.name, names, rotations, limits, own_stride)
