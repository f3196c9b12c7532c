"""keras-rs weights from SparseCores: stacked and sharded, with no record of how.

The config of their `DistributedEmbedding` gives the tables, and the rule that stacked them.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embtool.containers.arrays import StoredArray
from embtool.containers.text import read_json
from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, unknown
from embtool.formats.checkpoints.keras.files import Model, objects_in
from embtool.formats.checkpoints.stacked_rows import unstacked
from embtool.formats.interface import Hints
from embtool.layout.layout import DIV, SPARSECORE, Layout, Stack
from embtool.layout.stacking import auto_groups, pad_stack, rotated_stack, stack_name
from embtool.tables.table import PARAMETERS, Feature, Optimizer, RowType, Setting, Table


def unstack(
    model: Model, layers: Mapping[str, Sequence[str]], hints: Hints
) -> tuple[list[SourceTable], Layout]:
    """The tables of these layers, each given as its group and the keys of its variables."""
    said = hints.layout
    if said is None or said.shards is None or said.strategy == DIV:
        raise BadInput(
            f"{model.path} holds keras-rs SparseCore weights, which do not record their sharding. "
            "Pass the slice that saved them, such as --source-layout v5p-8, or pick other "
            "layers with --table."
        )
    layout = said.layout(said.shards, model.path)
    config = read_json(hints.spec) if hints.spec else model.config
    tables: list[SourceTable] = []
    stacks: list[Stack] = []
    for group, keys in layers.items():
        own = _config_of(model, group, config, len(layers) == 1)
        groups = _stacks_of(own, layout.shards, str(hints.spec or f"{model.path}: config.json"))
        layer = replace(
            layout, strategy=SPARSECORE, stacks=tuple(_stack(some, layout) for some in groups)
        )
        tables += _layer_tables([model.arrays[key] for key in keys], groups, layer, model)
        stacks += (stack for stack in layer.stacks if stack.tables[1:])
    batch_sizes = {item.input_shape[:1] for table in tables for item in table.spec.features}
    batch_size = min(batch_sizes)[0] if len(batch_sizes) == 1 and min(batch_sizes) else None
    # Lone tables have no rotation, so `mod:N` describes them as well as a topology does.
    return tables, replace(layout, stacks=tuple(stacks), batch_size=batch_size)


def _config_of(model: Model, group: str, config: object, alone: bool) -> Mapping[str, object]:
    found = [
        item
        for item in objects_in(config)
        if isinstance(tables := item.get("tables"), list)
        and all(isinstance(table, dict) for table in tables)
    ]
    name = model.names.get(group)
    if not (alone and len(found) == 1):
        found = [item for item in found if item.get("name") == name]
    if not found or any(item != found[0] for item in found):
        raise BadInput(
            f"{model.path} does not record the tables of its SparseCore layer {name or group!r}. "
            "Pass --spec with the layer's get_config() as JSON, or with "
            '{"tables": [{"name", "vocabulary_size", "embedding_dim", "optimizer"}]}.'
        )
    return found[0]


def _stack(tables: Sequence[Table], layout: Layout) -> Stack:
    names = [table.name for table in tables]
    if names[1:] and layout.sparsecores_per_device is None:
        raise BadInput(
            f"the rows of the stacked tables {listed(names)} depend on the SparseCores that a "
            "device has. Give --source-layout as a topology, such as v5p-8."
        )
    return rotated_stack(
        stack_name(names) if names[1:] else names[0],
        names,
        layout.shards,
        layout.sparsecores_per_device or 0,
    )


def _layer_tables(
    arrays: Sequence[StoredArray], groups: Sequence[Sequence[Table]], layout: Layout, model: Model
) -> Iterator[SourceTable]:
    *saved, counter = arrays
    specs = {table.name: table for group in groups for table in group}
    padded = [pad_stack(stack, specs, layout.shards) for stack in layout.stacks]
    shapes = [[sizes.rows, sizes.width] for sizes in padded]
    held = [list(array.shape) for array in saved]
    slots = _slots(groups, shapes, held)
    wanted = [shape for shape, some in zip(shapes, slots, strict=True) for _ in (PARAMETERS, *some)]
    if wanted != held:
        raise BadInput(
            f"{model.path} holds the stacks and slots {listed(held)}, but on {layout.shards} "
            f"SparseCores its tables take {listed(wanted)}. Check --source-layout and --spec."
        )
    step = max(0, int(np.nan_to_num(counter.rows(0).slice(0, 1)[0], posinf=0)))
    remaining = iter(saved)
    for group, sizes, some in zip(groups, padded, slots, strict=True):
        stored = {array: next(remaining).rows(1) for array in (PARAMETERS, *some)}
        for spec in group:
            place = (layout.placement(spec), sizes.row_offsets[spec.name], spec.dim)
            readers = {array: unstacked(rows, *place) for array, rows in stored.items()}
            yield SourceTable(replace(spec, step=step), readers).with_readers(readers)


def _slots(
    groups: Sequence[Sequence[Table]], shapes: list[list[int]], held: list[list[int]]
) -> list[tuple[str, ...]]:
    """The names of each stack's slots. Without its optimizer, they are counted and numbered."""
    if len(held) == len(groups):  # A layer that is not trainable has none.
        return [()] * len(groups)
    runs = {number: len(list(run)) for number, (_, run) in enumerate(itertools.groupby(held))}
    countable = all(one != other for one, other in itertools.pairwise(shapes))
    found = []
    for number, group in enumerate(groups):
        names = listed(table.name for table in group)
        known = {_KINDS[table.optimizer.name].slots for table in group if table.optimizer}
        if len(known) > 1:
            raise BadInput(f"{names} cannot share a stack: their optimizers differ.")
        if not (known or countable):
            raise BadInput(
                f'--spec must give the "optimizer" of {names}, to tell slots from stacks.'
            )
        counted = tuple(f"slot_{slot}" for slot in range(runs.get(number, 1) - 1))
        found.append(known.pop() if known else counted)
    return found


@dataclass(frozen=True)
class _Kind:
    """An optimizer's slots in the order saved, and embtool's name for each of its options."""

    slots: tuple[str, ...]
    options: Mapping[str, str]
    defaults: Mapping[str, Setting]


_INITIAL = {"initial_accumulator_value": "initial_accumulators"}
_KINDS = {
    "sgd": _Kind((), {}, {}),
    "adagrad": _Kind(("accumulators",), _INITIAL, {}),
    "adam": _Kind(
        ("momenta", "velocities"),
        {"beta_1": "beta1", "beta_2": "beta2", "epsilon": "epsilon"},
        {"bias_correction": "moments", "epsilon": 1e-7},
    ),
    "ftrl": _Kind(
        ("accumulators", "linears"),
        {
            **_INITIAL,
            "learning_rate_power": "lr_power",
            "l1_regularization_strength": "l1",
            "l2_regularization_strength": "l2",
            "beta": "beta",
        },
        {},
    ),
}


def _stacks_of(config: Mapping[str, object], shards: int, where: str) -> list[list[Table]]:
    """The tables on SparseCores, stack by stack in the order saved, each in physical order."""
    try:
        tables = _tables(config, where)
        groups = _groups(config, tables, shards, where)
    except KeyError as error:
        raise BadInput(f"{where}: a table or feature has no {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError):
        raise BadInput(f"{where} is not laid out like a DistributedEmbedding's config.") from None
    return [[tables[name] for name in group] for group in sorted(groups, key=min)]


def _tables(config: Mapping[str, Any], where: str) -> dict[str, Table]:
    """By name, in the order of their features' paths if there are features."""
    listing = [_table(item, where) for item in config["tables"]]
    if len({table.name for table in listing}) < len(listing):
        raise BadInput(f"{where} lists two tables of one name.")
    features: dict[int, list[Feature]] = {}
    for _, item in sorted(_features(config.get("feature_configs", {}), ()), key=lambda at: at[0]):
        shapes = (_shape(item["input_shape"]), _shape(item["output_shape"]))
        features.setdefault(item["table"], []).append(Feature(item["name"], *shapes))
    return {
        listing[number].name: replace(listing[number], features=tuple(features.get(number, ())))
        for number in (*features, *range(len(listing)))
        if config["tables"][number].get("placement") != "default_device"
    }


def _plain(item: object) -> Any:
    """Keras saves a tuple as an object, which this unwraps."""
    if isinstance(item, dict) and item.get("class_name") == "__tuple__":
        return item["config"]["value"]
    return item


def _shape(item: object) -> tuple[int, ...]:
    return tuple(int(size or 1) for size in _plain(item))


def _features(nest: object, path: tuple[object, ...]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    item = _plain(nest)
    if isinstance(item, dict) and isinstance(item.get("name"), str):
        yield ".".join(map(str, path)), item
        return
    for step, inner in item.items() if isinstance(item, dict) else enumerate(list.copy(item)):
        yield from _features(inner, (*path, step))


def _table(item: Mapping[str, Any], where: str) -> Table:
    name, rows, dim = item["name"], item["vocabulary_size"], item["embedding_dim"]
    if (type(name), type(rows), type(dim)) != (str, int, int):
        raise BadInput(f"{where}: table {name!r} needs a name, and whole numbers for its shape.")
    said = item.get("optimizer")
    optimizer = _optimizer(said, f"{where}: table {name!r}") if said else None
    arrays = {PARAMETERS: RowType(np.dtype(np.float32), (dim,))}
    table = Table(name, rows, arrays, optimizer, combiner=str(item.get("combiner", "mean")))
    table.check_shape()
    return table


def _optimizer(item: Any, where: str) -> Optimizer:
    name, options = (item, {}) if isinstance(item, str) else (item["class_name"], item["config"])
    if (kind := _KINDS.get(name.lower())) is None:
        raise unknown("optimizer", name, _KINDS, where)
    settings = {
        ours: float(options[theirs])
        for theirs, ours in {"learning_rate": "lr", **kind.options}.items()
        # A schedule is an object, and leaves the table without a learning rate.
        if isinstance(options.get(theirs), int | float) and math.isfinite(options[theirs])
    }
    return Optimizer(name.lower(), {**kind.defaults, **settings})


def _groups(
    config: Mapping[str, object], tables: Mapping[str, Table], shards: int, where: str
) -> list[list[str]]:
    stacking = _plain(config.get("table_stacking", "auto"))
    if stacking == "auto":
        groups = auto_groups(tables.values(), shards, None)
        shared = next((group for group in groups if group[1:]), None)
        if shared and not all(table.features for table in tables.values()):
            raise BadInput(
                f"{where}: {listed(shared)} may share a stack, in an order that depends on their "
                'features. Add "feature_configs", or list the stacks in "table_stacking".'
            )
        return groups
    lists = list.copy([] if stacking is None else stacking)
    groups = [lists] if lists and isinstance(lists[0], str) else list(map(list.copy, lists))
    stacked = [name for group in groups for name in group]
    for name in stacked:
        if name not in tables:
            raise unknown("table", str(name), tables, f"{where}: table_stacking")
        if stacked.count(name) > 1:
            raise BadInput(f"{where}: table_stacking has {name!r} twice.")
    return [*filter(None, groups), *([name] for name in tables if name not in stacked)]
