"""Putting tables back into the checkpoint that they came from."""

import itertools
from collections.abc import Mapping

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, log
from embtool.formats.checkpoints.counters import counter_at
from embtool.formats.checkpoints.places import by_saved_name, without_tables
from embtool.formats.checkpoints.torch import collision, plain
from embtool.formats.checkpoints.torch.origin import FORMAT_NAMES, Origin, Place, unpack
from embtool.formats.checkpoints.torch.states import (
    STEP,
    States,
    count_in,
    row_shape,
    state_tensor,
    trainer_counters,
)
from embtool.formats.checkpoints.torch.tensors import Tensor, item_type
from embtool.formats.checkpoints.torch.trees import Checkpoint, Node, nodes_of, tensors_of
from embtool.formats.checkpoints.trainers import SavedSlot, slots_to_write, warn_of_foreign_extras
from embtool.formats.interface import Destination, Format
from embtool.rows.readers import MemoryRows
from embtool.tables.table import PARAMETERS, RowType

_OTHER_FORMS = {
    "ranks": "a file of ShardedTensors for each rank, but the output has whole tensors",
    "huggingface": "safetensors files, but the output is for dcp.load's usual reader",
}


def checkpoint_for(source: Source, into: Format, destination: Destination) -> Checkpoint:
    """What is to be saved."""
    extras = into.extras_in(source)
    if extras is None:
        warn_of_foreign_extras(source, into.name)
        return plain.checkpoint_of(source)
    origin = unpack(extras)
    if form := _OTHER_FORMS.get(origin.checkpoint.form):
        log.warning(f"the checkpoint was saved as {form}")
    nodes = nodes_of(origin.checkpoint.tree)
    has_none = f"the PyTorch checkpoint of {source.name} has no place"
    tables = by_saved_name(source, FORMAT_NAMES, origin.places, has_none)
    tensors = tensors_of(nodes)
    filled: set[Tensor] = set()
    for name, table in tables.items():
        place = origin.places[name]
        _check_keys(table, place, tensors)
        for key, new in _tensors_for(table, place, tensors).items():
            old = tensors[key]  # Changed in place, so that the weights tied to it follow.
            old.dtype, old.shape, old.cut = new.dtype, new.shape, new.cut
            filled.add(old)
    _check_whole(origin, tensors, filled)
    for key, step in _steps(tables, origin, nodes, destination.step).items():
        _set_counter(nodes[key], key, step)
    return origin.checkpoint


def _check_whole(origin: Origin, tensors: Mapping[str, Tensor], filled: set[Tensor]) -> None:
    missing = [
        name
        for name, place in origin.places.items()
        if {tensors[key] for key in place.keys.values()} - filled - origin.blobs.keys()
    ]
    if missing:
        raise without_tables("the PyTorch checkpoint", missing)


def _check_keys(table: SourceTable, place: Place, tensors: Mapping[str, Tensor]) -> None:
    """The map from raw ids to rows is carried as it is, so the rows must not have moved."""
    if not place.collision:
        return
    rows = tensors[place.keys[PARAMETERS]].shape[0]
    saved = collision.keys_from(place.collision, tensors, rows)
    both = (itertools.chain.from_iterable(keys()) for keys in (saved, table.keys or saved))
    if rows != table.spec.rows or any(one != two for one, two in zip(*both, strict=True)):
        raise BadInput(
            f"table {table.spec.name!r} no longer has the rows that {place.collision[1]} gives "
            "to its raw ids, and embtool does not write that map. Give it its old keys with remap."
        )


def _tensors_for(
    table: SourceTable, place: Place, saved: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The table's parameters and slots, by their keys."""
    (_, weight), *slots = place.keys.items()
    shape, wanted = saved[weight].shape, {}
    for slot, key in slots:
        old = saved[key]
        row = (table.spec.dim,) if old.shape == shape else row_shape(old.shape, shape) or ()
        wanted[slot] = SavedSlot(key, RowType(item_type(old.dtype), row))
    readers = slots_to_write(table, wanted, place.optimizer, first_sum=0)
    states = {key: state_tensor(readers[slot], saved[key].shape) for slot, key in slots}
    return {weight: Tensor.of(table.readers[PARAMETERS]), **states}


def _steps(
    tables: Mapping[str, SourceTable], origin: Origin, nodes: Mapping[str, Node], step: int | None
) -> dict[str, int]:
    """Every counter at `step`, or else each of the tables' at that of its furthest table."""
    if step is not None:
        of_states = [key for key in States(nodes).keys if key.endswith(f".{STEP}")]
        return dict.fromkeys([*trainer_counters(nodes), *of_states], step)
    steps: dict[str, int] = {}
    for name, table in tables.items():
        if counter := origin.places[name].counter:
            steps[counter] = max(table.spec.step, steps.get(counter, 0))
    return steps


def _set_counter(node: Node, key: str, step: int) -> None:
    if count_in(node) in (None, step):
        return
    if not isinstance(node.value, Tensor):
        node.holder[node.place] = type(node.value)(step)
        return
    value = counter_at(step, item_type(node.value.dtype), key)
    node.value.cut = Tensor.of(MemoryRows(value)).cut
