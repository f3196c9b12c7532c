"""A tables file: the short JSON that describes tables whose checkpoint does not.

The config of a keras-rs `DistributedEmbedding` is one too.
"""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embtool.errors import BadInput, listed, log, unknown
from embtool.formats.checkpoints.keras_optimizers import settings_in
from embtool.layout.stacking import auto_groups, stack_name
from embtool.tables.table import PARAMETERS, SCHEDULE, Feature, Optimizer, RowType, Setting, Table

# The optimizers that keras-rs has on SparseCores, with the settings that they start from there.
_OPTIMIZERS: Mapping[str, Mapping[str, Setting]] = {
    "sgd": {},
    "adagrad": {},
    "adam": {"bias_correction": "moments", "epsilon": 1e-7},
    "ftrl": {},
}
_IGNORED = {"adagrad": "epsilon", "ftrl": "l2_shrinkage"}  # SparseCores have no such setting.


def objects_in(config: object) -> Iterator[dict[str, object]]:
    """Every JSON object in a config, at any depth."""
    waiting = [config]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            yield item
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item


def layer_configs(config: object) -> list[dict[str, Any]]:
    """The configs of keras-rs layers in that of a model."""
    return [
        item
        for item in objects_in(config)
        if isinstance(tables := item.get("tables"), list)
        and all(isinstance(table, dict) for table in tables)
    ]


def stacks_of(config: Mapping[str, object], shards: int, where: str) -> list[list[Table]]:
    """The tables on SparseCores, stack by stack in the order saved, each in physical order."""
    with _understanding(where):
        tables = _tables(config, where)
        groups = _groups(config, tables, shards, where)
    return [[tables[name] for name in group] for group in sorted(groups, key=min)]


@dataclass(frozen=True)
class TablesFile:
    """The tables on SparseCores that a file describes, for a checkpoint that names its stacks.

    listed_stacks: those that the file spells out. The other tables are stacked automatically.
    rotation: the `rotation=` that the trainer stacks with, if it passes one.
    """

    where: str
    tables: Mapping[str, Table]
    listed_stacks: Mapping[str, Sequence[str]]
    rotation: int | None

    @classmethod
    def of(cls, config: object, where: str) -> "TablesFile":
        """`config` is a tables file, or a model's config with such layers anywhere in it."""
        layers: list[dict[str, object]] = []
        for item in layer_configs(config):
            if item not in layers:
                layers.append(item)
        if not layers:
            raise BadInput(f'{where} is not a tables file: it has no list of "tables".')
        tables: dict[str, Table] = {}
        stacks: dict[str, Sequence[str]] = {}
        with _understanding(where):
            for layer in layers:
                found = _tables(layer, where)
                if not tables.keys().isdisjoint(found):
                    raise BadInput(f"{where} lists two tables of one name.")
                tables |= found
                if (stacking := without_tuple(layer.get("table_stacking", "auto"))) != "auto":
                    stacks |= {
                        name: group
                        for name, group in _listed_stacks(stacking, found, where).items()
                        if not isinstance(stacking, dict) or name in stacking
                    }
        rotation = layers[0].get("rotation")
        if rotation is not None and not (type(rotation) is int and rotation >= 0):
            raise BadInput(f'{where}: "rotation" must be a whole number, not {rotation!r}.')
        return cls(where, tables, stacks, rotation)

    def stacks_named(self, names: Sequence[str], shards: int) -> dict[str, list[Table]]:
        """The tables of each of these stacks, in physical order, as its name tells them."""
        spoken_for = {table for group in self.listed_stacks.values() for table in group}
        free = [table for name, table in self.tables.items() if name not in spoken_for]
        readings = {
            name: {tuple(self.listed_stacks[name])}
            if name in self.listed_stacks
            else _readings(name, free, shards)
            for name in names
        }
        certain = {table for some in readings.values() if len(some) == 1 for table in min(some)}
        stacks: dict[str, list[Table]] = {}
        placed: set[str] = set()
        for name, some in readings.items():
            groups = [group for group in some if len(some) == 1 or certain.isdisjoint(group)]
            if len(groups) != 1 or not placed.isdisjoint(groups[0]):
                raise BadInput(
                    f"{self.where} does not tell which tables the stack {name!r} holds. List every "
                    f'table under "tables", and if need be add "table_stacking": '
                    f"{{{json.dumps(name)}: [its tables, in order]}}."
                )
            stacks[name] = [self.tables[table] for table in groups[0]]
            placed.update(groups[0])
        if others := [name for name in self.tables if name not in placed]:
            log.warning(f"{self.where}: left out {listed(others)}, which no stack holds")
        return stacks

    def in_visiting_order(self, stacks: Collection[Sequence[Table]]) -> list[Table]:
        """The stacks' tables as the trainer visits them, which decides how it stacks elsewhere.

        That is the order of the features, if known. Otherwise it is the first of these that the
        stacks agree with: by name, as JAX visits a dict; as listed; stack after stack.
        """
        places = {
            table.name: (number, place)
            for number, group in enumerate(stacks)
            for place, table in enumerate(group)
        }
        given = [name for name in self.tables if name in places]
        if all(self.tables[name].features for name in given):
            return [self.tables[name] for name in given]
        orders = (sorted(given), given, list(places))
        order = next(it for it in orders if sorted(it, key=lambda n: places[n][0]) == list(places))
        return [self.tables[name] for name in order]


def _readings(name: str, tables: Sequence[Table], shards: int) -> set[tuple[str, ...]]:
    """Every list of tables to whose stack the library would give this name."""
    found = set(_spellings(name, {table.name for table in tables}))
    if found or "..." not in name:
        return found
    # A long name ends in a hash, so groups that auto stacking could have made are tried.
    for order in (tables, sorted(tables, key=lambda table: table.name)):
        alike = auto_groups((replace(table, features=()) for table in order), shards, None)
        for group in (*auto_groups(order, shards, None), *alike):
            found.update(run for run in _runs(group, name) if stack_name(run) == name)
    return found


def _spellings(name: str, tables: Collection[str]) -> Iterator[tuple[str, ...]]:
    if name in tables:
        yield (name,)
    for cut, char in enumerate(name):
        if char == "_" and name[:cut] in tables:
            for rest in _spellings(name[cut + 1 :], {*tables} - {name[:cut]}):
                yield (name[:cut], *rest)


def _runs(group: Sequence[str], name: str) -> Iterable[tuple[str, ...]]:
    """The runs of tables in a group that start as the shortened name does."""
    shown = name.rpartition("...")[0]
    starts = (start for start, table in enumerate(group) if shown.startswith(table[: len(shown)]))
    return (tuple(group[start : end + 1]) for start in starts for end in range(start, len(group)))


@contextlib.contextmanager
def _understanding(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise BadInput(f"{where}: a table or feature has no {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError):
        raise BadInput(f"{where} is not laid out like a DistributedEmbedding's config.") from None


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


def without_tuple(item: object) -> Any:
    """Keras saves a tuple as an object, which this unwraps."""
    if isinstance(item, dict) and item.get("class_name") == "__tuple__":
        return item["config"]["value"]
    return item


def _shape(item: object) -> tuple[int, ...]:
    return tuple(int(size or 1) for size in without_tuple(item))


def _features(nest: object, path: tuple[object, ...]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    item = without_tuple(nest)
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
    if (rule := name.lower()) not in _OPTIMIZERS:
        raise unknown("optimizer", name, _OPTIMIZERS, where)
    given = settings_in(options, rule)
    settings = {key: value for key, value in given.items() if key != _IGNORED.get(rule)}
    if isinstance(schedule := options.get("learning_rate"), dict):
        unmarked = json.loads(json.dumps(schedule), object_hook=_unmarked)
        text = json.dumps(unmarked, sort_keys=True)
        settings[SCHEDULE] = hashlib.sha256(text.encode()).hexdigest()[:12]
    return Optimizer(rule, {**_OPTIMIZERS[rule], **settings})


def _unmarked(item: Mapping[str, object]) -> dict[str, object]:
    """Keras marks a shared object in every place but the first, so the marks would mislead."""
    return {key: value for key, value in item.items() if key != "shared_object_id"}


def _groups(
    config: Mapping[str, object], tables: Mapping[str, Table], shards: int, where: str
) -> list[list[str]]:
    stacking = without_tuple(config.get("table_stacking", "auto"))
    if stacking == "auto":
        groups = auto_groups(tables.values(), shards, None)
        shared = next((group for group in groups if group[1:]), None)
        if shared and not all(table.features for table in tables.values()):
            raise BadInput(
                f"{where}: {listed(shared)} may share a stack, in an order that depends on their "
                'features. Add "feature_configs", or list the stacks in "table_stacking".'
            )
        return groups
    return list(_listed_stacks(stacking, tables, where).values())


def _listed_stacks(stacking: Any, tables: Mapping[str, Table], where: str) -> dict[str, list[str]]:
    """Every table's stack, by name. `stacking` has one list of tables, several, or named ones."""
    if isinstance(stacking, dict):
        named = [(name, list.copy(group)) for name, group in stacking.items()]
    else:
        lists = list.copy([] if stacking is None else stacking)
        groups = [lists] if lists and isinstance(lists[0], str) else list(map(list.copy, lists))
        named = [(stack_name(list(map(str, group))), group) for group in groups]
    stacked = [name for _, group in named for name in group]
    for name in stacked:
        if name not in tables:
            raise unknown("table", str(name), tables, f"{where}: table_stacking")
        if stacked.count(name) > 1:
            raise BadInput(f"{where}: table_stacking has {name!r} twice.")
    named = [item for item in named if item[1]]
    named += [(name, [name]) for name in tables if name not in stacked]
    if len(dict(named)) < len(named):
        raise BadInput(f"{where}: table_stacking gives two stacks one name.")
    return dict(named)
