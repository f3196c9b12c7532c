"""Where a tree holds SparseCore stacks, as jax-tpu-embedding names them or as keras-rs does."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from embtool.errors import BadInput
from embtool.formats.checkpoints.orbax.checkpoint import (
    DICT_KEY,
    TUPLE_KEY,
    Checkpoint,
    Key,
    Leaf,
    dotted,
    join,
)
from embtool.formats.checkpoints.orbax.shardings import SHARDING_FILE, Sharding, key_of
from embtool.formats.checkpoints.orbax.zarr import Array
from embtool.layout.stacking import ALIGNMENT

TABLE, SLOT = "table", "slot"
CORES_PER_DEVICE = (2, 4)
_CONTAINERS = {"embedding_table", "sc_embedding_variables"}  # Of NNX and Linen.
# A flat tree has the layer's path in front.
_KERAS_VARIABLE = re.compile(r"((?:.*/)?var:)(.+?):table(?::slot:(.+))?", re.DOTALL)
_KERAS_AXIS = "sparsecore"
SlotKeys = tuple[Key, ...]


@dataclass(frozen=True)
class Variables:
    """A stack's arrays.

    node: the stack's name, below the node that holds it.
    no_slots: the type of the empty `slot`, if there is one.
    keras_prefix: what comes before the stack's name in its variables' names, if keras-rs made them.
    """

    node: Leaf
    table: Array
    slots: Mapping[SlotKeys, Array]
    no_slots: str | None = None
    keras_prefix: str | None = None

    @property
    def name(self) -> str:
        return self.node.names[-1]

    @property
    def leaves(self) -> list[Leaf]:
        """The table's leaf comes first."""
        leaves = [array_leaf(self.node, keys, self.keras_prefix) for keys in (None, *self.slots)]
        return leaves if self.slots or self.keras_prefix else [*leaves, self.node.child(SLOT)]

    @property
    def slot_names(self) -> list[str]:
        return [dotted(keys) for keys in self.slots]


def array_leaf(node: Leaf, slot: SlotKeys | None, keras_prefix: str | None) -> Leaf:
    """The leaf of one of a stack's slots, or else of its table."""
    if keras_prefix is None:
        return node.child(TABLE) if slot is None else Leaf(node.item, node.child(SLOT).keys + slot)
    name = f"{keras_prefix}{node.names[-1]}:{TABLE}"
    return node.parent.child(name if slot is None else f"{name}:{SLOT}:{dotted(slot)}")


def find_stacks(checkpoint: Checkpoint, names: Collection[str] = ()) -> dict[str, Variables]:
    """Every stack that has the form of one, or one of these `names`."""
    found: dict[str, Variables] = {}
    for variables in (*_library_stacks(checkpoint, names), *_keras_stacks(checkpoint)):
        if (first := found.setdefault(variables.name, variables)) is not variables:
            raise BadInput(
                f"{checkpoint.where} holds stack {variables.name!r} twice, as {first.node.path} "
                f"and {variables.node.path}. embtool takes one copy of each stack."
            )
    return found


def _library_stacks(checkpoint: Checkpoint, names: Collection[str]) -> Iterator[Variables]:
    slots: dict[Leaf, dict[SlotKeys, Array]] = {}
    for leaf, array in checkpoint.arrays.items():
        for depth, name in enumerate(leaf.names):
            if name == SLOT:
                node = Leaf(leaf.item, leaf.keys[:depth])
                slots.setdefault(node, {})[leaf.keys[depth + 1 :]] = array
    for leaf, array in checkpoint.arrays.items():
        if len(leaf.keys) < 2 or leaf.names[-1] != TABLE:
            continue
        node = leaf.parent
        empty = checkpoint.leaves.get(node.child(SLOT))
        if node.names[-1] in names or node in slots or empty or _CONTAINERS & {*node.names}:
            no_slots = empty if isinstance(empty, str) else None
            yield Variables(node, array, slots.get(node, {}), no_slots)


def _keras_stacks(checkpoint: Checkpoint) -> Iterator[Variables]:
    stacks: dict[tuple[Leaf, str], dict[str | None, Array]] = {}
    for leaf, array in checkpoint.arrays.items():
        if leaf.keys and (match := _KERAS_VARIABLE.fullmatch(leaf.names[-1])):
            stacks.setdefault((leaf.parent.child(match[2]), match[1]), {})[match[3]] = array
    for (node, prefix), arrays in stacks.items():
        if None not in arrays:
            raise BadInput(f"{checkpoint.where} holds the slots of {node.path}, but not its table.")
        slots: dict[SlotKeys, Array] = {
            ((slot, DICT_KEY),): array for slot, array in arrays.items() if slot
        }
        yield Variables(node, arrays[None], slots, keras_prefix=prefix)


def nameless_stacks(checkpoint: Checkpoint, leaves: Collection[Leaf]) -> list[Leaf]:
    """Those of the leaves that look like a keras-rs layer's variables, saved as a list.

    The layer pads them, puts them on a mesh of its own, and follows them with its counter.
    """
    arrays, shardings = checkpoint.arrays, saved_shardings(checkpoint, leaves)

    def is_before_counter(leaf: Leaf) -> bool:
        keys = ((str(index), TUPLE_KEY) for index in itertools.count(int(leaf.names[-1])))
        following = (arrays.get(Leaf(leaf.item, (*leaf.keys[:-1], key))) for key in keys)
        last = next(array for array in following if not _is_padded(array))
        return last is not None and not last.shape and str(last.dtype) == "float32"

    return [
        leaf
        for leaf in leaves
        if _is_padded(arrays[leaf])
        and leaf.keys
        and leaf.keys[-1][1] == TUPLE_KEY
        and (_is_keras_mesh(shardings.get(leaf)) or is_before_counter(leaf))
    ]


def _is_padded(array: Array | None) -> bool:
    shape = array.shape if array else ()
    return len(shape) == 2 and shape[0] % ALIGNMENT == shape[1] % ALIGNMENT == 0


def shapes_of(found: Mapping[str, Variables]) -> dict[str, tuple[int, ...]]:
    return {name: variables.table.shape for name, variables in found.items()}


def keras_counter(checkpoint: Checkpoint, variables: Variables) -> Array | None:
    """The scalar in which a keras-rs layer counts the steps of its tables."""
    if variables.keras_prefix is None:
        return None
    name = f"{variables.keras_prefix.removesuffix('var:')}iteration"
    array = checkpoint.leaves.get(variables.node.parent.child(name))
    return array if isinstance(array, Array) and array.dtype and not array.shape else None


def saved_shardings(checkpoint: Checkpoint, leaves: Collection[Leaf]) -> dict[Leaf, Sharding]:
    """How these arrays lay on a mesh of devices, for those that did."""
    files = {leaf.item: checkpoint.files.get(join(leaf.item, SHARDING_FILE)) for leaf in leaves}
    records: dict[str, dict[str, str]] = {
        item: json.loads(file.whole()) if file else {} for item, file in files.items()
    }
    found = {leaf: Sharding.parse(records[leaf.item].get(key_of(leaf.name))) for leaf in leaves}
    return {leaf: sharding for leaf, sharding in found.items() if sharding}


def saving_devices(checkpoint: Checkpoint, variables: Variables) -> int | None:
    """Among how many devices the stack's rows were divided, if its sharding says."""
    leaf = variables.leaves[0]
    sharding = saved_shardings(checkpoint, [leaf]).get(leaf)
    if sharding is None or min(sharding.mesh.values(), default=0) < 1:
        return None
    # keras-rs makes a mesh of all the devices, whether or not it then shards over it.
    axes = (
        sharding.mesh if variables.keras_prefix and _is_keras_mesh(sharding) else sharding.row_axes
    )
    return math.prod(sharding.mesh[axis] for axis in axes)


def _is_keras_mesh(sharding: Sharding | None) -> bool:
    return sharding is not None and list(sharding.mesh) == [_KERAS_AXIS]
