"""Ordinary arrays as tables in id order, with the state that an optimizer keeps for their rows."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from embtool.containers.text import parse_json
from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.formats.arrays.tables import check_slot_shape, may_be_table
from embtool.formats.checkpoints.keras_optimizers import Variable, match_optimizer
from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint, Leaf
from embtool.formats.checkpoints.orbax.optax import NEGATED, flattened, optax_slots
from embtool.formats.checkpoints.orbax.origin import Origin, SlotLeaf
from embtool.formats.checkpoints.orbax.zarr import Array
from embtool.formats.checkpoints.orbax.zarr_rows import ChunkedRows
from embtool.formats.checkpoints.trainers import with_momentum_buffer
from embtool.formats.interface import Hints
from embtool.rows.readers import RowReader
from embtool.tables.dtypes import is_float
from embtool.tables.table import PARAMETERS, Optimizer

_State = tuple[Optimizer | None, dict[str, Leaf]]
KERAS_CONFIG = "model_config/_strings.json"
_KERAS_WEIGHTS, _KERAS_STATE = "trainable_variables", "optimizer_variables"


def plain_tables(
    checkpoint: Checkpoint, hints: Hints, stacked: Collection[Leaf], reserved: Collection[str]
) -> list[SourceTable]:
    """Every matrix of floats that is no slot and is not `stacked`. A lone one needs no picking.

    `reserved` has the names of the tables in stacks.
    """
    arrays = {
        leaf: array
        for leaf, array in checkpoint.arrays.items()
        if leaf not in stacked and all(array.shape) and array.dtype and is_float(array.dtype)
    }
    matrices = {
        leaf: array
        for leaf, array in arrays.items()
        if array.dtype and may_be_table(array.shape, array.dtype)
    }
    names = {leaf: leaf.name for leaf in matrices}
    if len({*names.values(), *reserved}) < len(names) + len(reserved):
        names = {leaf: leaf.path for leaf in matrices if leaf.path not in reserved}
    picked = [leaf for leaf, name in names.items() if name in hints.tables]
    named = _named_slots(checkpoint, hints.slots)
    free = {leaf: array for leaf, array in arrays.items() if leaf not in (*picked, *named)}
    states = optax_slots(checkpoint, matrices, free) | _keras_slots(checkpoint, matrices, free)
    slots = {*named, *(leaf for _, own in states.values() for leaf in own.values())}
    tables = [leaf for leaf in names if leaf not in slots]
    implied = tables if len(tables) == 1 and not stacked else []
    for leaf, slot in named.items():
        owner = _owner(checkpoint, leaf, slot, picked or implied)
        own = states.setdefault(owner, (None, {}))[1]
        if slot in (PARAMETERS, *own):
            raise BadInput(f"{checkpoint.where}: table {names[owner]!r} already has {slot!r}.")
        own[slot] = leaf
    for leaf in picked or implied:
        if leaf not in states and (flat := flattened(free, math.prod(matrices[leaf].shape))):
            log.warning(
                f"table {names[leaf]!r} may have its optimizer's state inside "
                f"{listed(item.name for item in flat)}, where it does not follow rows that move"
            )
    return [
        replace(_table(checkpoint, names[leaf], leaf, states.get(leaf)), implied=leaf in implied)
        for leaf in tables
    ]


def _table(checkpoint: Checkpoint, name: str, leaf: Leaf, state: _State | None) -> SourceTable:
    optimizer, slots = state or (None, {})
    readers: dict[str, RowReader] = {PARAMETERS: ChunkedRows(_array(checkpoint, leaf))}
    places = {}
    for slot, item in slots.items():
        rows = ChunkedRows(_array(checkpoint, item))
        is_negated = optimizer is not None and slot == NEGATED and "trace" in item.names
        places[slot] = SlotLeaf(
            item, rows.row_type.dtype.name, bool(rows.row_type.shape), is_negated
        )
        readers[slot] = places[slot].signed(rows)
    if optimizer:
        readers = with_momentum_buffer(readers)
    origin = Origin(leaf=leaf, slot_leaves=places).to_json()
    return SourceTable.of(name, readers, optimizer=optimizer, origin=origin)


def _array(checkpoint: Checkpoint, leaf: Leaf) -> Array:
    array = checkpoint.leaves[leaf]
    assert isinstance(array, Array)
    return array


def _named_slots(checkpoint: Checkpoint, slots: Mapping[str, str]) -> dict[Leaf, str]:
    """The slot that the user says each of these arrays is."""
    named, arrays = {}, checkpoint.arrays
    for key, slot in slots.items():
        leaves = [leaf for leaf in arrays if key == leaf.path]
        leaves = leaves or [leaf for leaf in arrays if key == leaf.name]
        if len(leaves) != 1:
            raise unknown("array", key, (leaf.path for leaf in leaves or arrays), checkpoint.where)
        named[leaves[0]] = slot
    return named


def _owner(checkpoint: Checkpoint, leaf: Leaf, slot: str, taken: Collection[Leaf]) -> Leaf:
    """The one of the `taken` tables that the user can mean by a slot."""
    array, what = _array(checkpoint, leaf), f"{checkpoint.where}: {leaf.path} as slot {slot!r}"
    fitting = [item for item in taken if _array(checkpoint, item).shape[:1] == array.shape[:1]]
    owners = taken if len(taken) == 1 else fitting
    if len(owners) != 1 or leaf in taken or array.dtype is None:
        raise BadInput(
            f"{what} must hold numbers, and belong to one table that is not in a SparseCore stack. "
            f"Pick that with --table. Now picked: {listed(item.path for item in taken) or 'none'}."
        )
    (owner,) = owners
    rows, dim = _array(checkpoint, owner).shape
    check_slot_shape(array.shape, (rows, dim), what)
    return owner


def _keras_slots(
    checkpoint: Checkpoint, matrices: Collection[Leaf], free: Collection[Leaf]
) -> dict[Leaf, _State]:
    """Keras saves its optimizer's variables under names that start with their weight's path."""
    leaves = {leaf.path: leaf for leaf in checkpoint.arrays}
    weights, state = (_keras_variables(checkpoint, root) for root in (_KERAS_WEIGHTS, _KERAS_STATE))
    if not state:
        return {}
    state.sort(key=lambda item: not item.path.endswith("/iteration"))
    match = match_optimizer(state, list(weights), *_keras_optimizer(checkpoint))
    paths = {item.key: item.path for item in (*weights, *state)}
    found: dict[Leaf, _State] = {}
    for weight, own in match.slots.items():
        # Orbax sorts the variables, so a match by their order would mean nothing.
        start = f"{paths[weight].replace('/', '_')}_"
        is_named = all(paths[key].rpartition("/")[2].startswith(start) for key in own.values())
        slots = {slot: leaves[key] for slot, key in own.items()}
        if is_named and leaves[weight] in matrices and all(leaf in free for leaf in slots.values()):
            found[leaves[weight]] = match.optimizer, slots
    return found


def _keras_variables(checkpoint: Checkpoint, root: str) -> list[Variable]:
    return [
        Variable(leaf.path, array.shape, "/".join(leaf.names[leaf.names.index(root) + 1 :]))
        for leaf, array in checkpoint.arrays.items()
        if root in leaf.names[:-1]
    ]


def _keras_optimizer(checkpoint: Checkpoint) -> tuple[str, Mapping[str, object] | None]:
    """The class and the config of the optimizer that the model was compiled with, if saved."""
    config = keras_config(checkpoint)
    compiled = config.get("compile_config") if isinstance(config, dict) else None
    optimizer = compiled.get("optimizer") if isinstance(compiled, dict) else None
    if isinstance(optimizer, dict):
        return str(optimizer["class_name"]), dict(optimizer["config"])
    return "", None


def keras_config(checkpoint: Checkpoint) -> object:
    """The model's config, which Keras's `OrbaxCheckpoint` saves unless `save_weights_only`."""
    if (file := checkpoint.files.get(KERAS_CONFIG)) is None:
        return None
    return parse_json(json.loads(file.whole())["config"], f"{checkpoint.where}/model_config")
