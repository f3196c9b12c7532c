"""A tables file: the short JSON that describes tables whose checkpoint does not.

The config of a keras-rs `DistributedEmbedding` is one too.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embtool.errors import BadInput, listed, unknown
from embtool.layout.stacking import auto_groups
from embtool.tables.table import PARAMETERS, Feature, Optimizer, RowType, Setting, Table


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


def slots_of(optimizer: Optimizer) -> tuple[str, ...]:
    """The slots of an optimizer from a tables file, in the order that a trainer saves them."""
    return _KINDS[optimizer.name].slots


def stacks_of(config: Mapping[str, object], shards: int, where: str) -> list[list[Table]]:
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
