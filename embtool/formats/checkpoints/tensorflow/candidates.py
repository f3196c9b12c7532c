"""Which variables of a checkpoint could be tables, and which others are their slots."""

import bisect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from embtool.containers.text import read_json
from embtool.errors import BadInput, listed, unknown
from embtool.formats.arrays.tables import check_slot_shape, may_be_table
from embtool.formats.checkpoints.tensorflow import names
from embtool.formats.checkpoints.tensorflow.bundle import Variable, number_type
from embtool.formats.checkpoints.tensorflow.names import OPTIMIZER_SLOT, V1, V2, VALUE
from embtool.formats.checkpoints.tensorflow.optimizer_slots import OptimizerSlots
from embtool.layout.layout import DIV, MOD
from embtool.storage.location import Location
from embtool.tables.table import PARAMETERS, Optimizer

# What layers call their tables. `parameters` is TPUEmbedding's word.
TABLE_WORDS = ("embeddings", "_embeddings", "embedding", "embedding_weights", PARAMETERS)
_DENSE_WORDS = ("kernel", "_kernel", "recurrent_kernel")
_SPEC_FIELDS = ("key", "slots", "layout", "optimizer")


@dataclass(frozen=True)
class Candidate:
    """A matrix with its slots.

    implied: it shows signs of being a table.
    order: `div` or `mod`, if a spec says.
    under_optimizer: an optimizer object keeps slots for it.
    """

    name: str
    flavour: str
    arrays: Mapping[str, Variable]
    optimizer: Optimizer | None
    implied: bool
    order: str | None = None
    under_optimizer: bool = False

    @property
    def key(self) -> str:
        return self.arrays[PARAMETERS].key

    @property
    def spellings(self) -> set[str]:
        """What `--table` may call it."""
        return {self.name, self.key, self.key.removesuffix(VALUE)}

    @property
    def rows(self) -> int:
        return self.arrays[PARAMETERS].shape[0]


def is_matrix(variable: Variable) -> bool:
    dtype = number_type(variable.dtype)
    return dtype is not None and may_be_table(variable.shape, dtype)


def find_candidates(variables: Mapping[str, Variable], marked: Collection[str]) -> list[Candidate]:
    """Every matrix that is no slot. The object graph calls the `marked` keys tables."""
    ordered, found = [variables[key] for key in sorted(variables)], []
    slots: set[str] = set()
    # The shortest first, so that a table comes before its slots.
    for table in sorted(ordered, key=lambda variable: len(variable.key)):
        if table.key not in slots and is_matrix(table):
            is_v2 = table.key.endswith(VALUE)
            found.append(_v2(table, ordered, marked) if is_v2 else _v1(table, ordered))
            slots.update(variable.key for variable in found[-1].arrays.values())
    layers = {_owner(item) for item in found if item.flavour == V2 and item.optimizer} - {""}
    # Beside a TPUEmbedding's tables with slots, those without are its SGD tables.
    found = [
        replace(item, implied=True) if item.flavour == V2 and _owner(item) in layers else item
        for item in found
    ]
    counts = Counter(item.name for item in found)
    return [
        replace(item, name=item.key.removesuffix(VALUE)) if counts[item.name] > 1 else item
        for item in sorted(found, key=lambda item: item.key)
    ]


def _owner(item: Candidate) -> str:
    return names.split_object_key(item.key)[0]


def _has_rows(variable: Variable, table: Variable) -> bool:
    is_shaped = variable.shape in (table.shape, table.shape[:1])
    return is_shaped and number_type(variable.dtype) is not None


def _same_rows(table: Variable, ordered: Sequence[Variable], start: str) -> dict[str, Variable]:
    """The variables with a row for each of the table's, by what follows `start` in their keys."""
    found = {}
    for position in range(bisect.bisect(ordered, start, key=attrgetter("key")), len(ordered)):
        variable = ordered[position]
        if not variable.key.startswith(start):
            break
        if _has_rows(variable, table):
            found[variable.key[len(start) :]] = variable
    return found


def _with_slots(table: Variable, *slots: tuple[str, Variable]) -> dict[str, Variable]:
    arrays = {PARAMETERS: table}
    for name, variable in slots:
        name = name.replace("/", "_")
        while name in arrays or name in ("", "."):
            name += "_"
        arrays[name] = variable
    return arrays


def _is_partitioned_table(variable: Variable, last: str) -> bool:
    by_rows = (variable.slice_shape(part)[1:] == variable.shape[1:] for part in variable.slices)
    return variable.is_sliced and last not in _DENSE_WORDS and all(by_rows)


def _v1(table: Variable, ordered: Sequence[Variable]) -> Candidate:
    last, rest = table.key.rpartition("/")[2], _same_rows(table, ordered, f"{table.key}/")
    naming = names.naming_of(rest)
    suffixes = naming.suffixes if naming else {}
    known = [(slot, rest.pop(suffix)) for slot, suffix in suffixes.items() if suffix in rest]
    optimizer = Optimizer(naming.optimizer, dict(naming.settings)) if naming else None
    implied = last in TABLE_WORDS or _is_partitioned_table(table, last)
    implied = implied or bool(naming and naming.only_tables)
    return Candidate(table.key, V1, _with_slots(table, *known, *rest.items()), optimizer, implied)


def _is_generic(key: str) -> bool:
    """Whether the last part of an object's path is a layer's own word, and no name of a table."""
    last = names.split_object_key(key)[1]
    return last in TABLE_WORDS + _DENSE_WORDS or last.isdigit() or not last


def _v2(table: Variable, ordered: Sequence[Variable], marked: Collection[str]) -> Candidate:
    path, last = table.key.removesuffix(VALUE), names.split_object_key(table.key)[1]
    own = [
        (names.unescape(rest.removesuffix(VALUE)), variable)
        for rest, variable in _same_rows(table, ordered, path + names.escape("/")).items()
        if rest.endswith(VALUE) and "/" not in rest.removesuffix(VALUE)
    ]
    others = [
        (names.split_object_key(rest)[1], variable)
        for rest, variable in _same_rows(table, ordered, path + OPTIMIZER_SLOT).items()
    ]
    optimizer = names.optimizer_for([slot for slot, _ in own])
    is_named = table.key in marked or last in TABLE_WORDS
    implied = is_named or bool(own) or _is_partitioned_table(table, last)
    name = path if _is_generic(table.key) else last
    arrays = _with_slots(table, *own, *others)
    return Candidate(name, V2, arrays, optimizer, implied, under_optimizer=bool(others))


def with_optimizer_slots(
    found: list[Candidate],
    optimizer: OptimizerSlots,
    wanted: Collection[str],
    variables: Mapping[str, Variable],
    stacks: Collection[str],
) -> list[Candidate]:
    """Give each matrix the slots that an optimizer keeps for it, unless those are picked too."""
    asked = {item.key for item in found if not item.spellings.isdisjoint(wanted)}
    changed, taken = [], set()
    for item in found:
        if item.key in stacks:  # Their layer keeps their slots.
            changed.append(item)
            continue
        table = item.arrays[PARAMETERS]
        slots = [
            (slot, variables[key])
            for slot, key in optimizer.slots.get(item.key, {}).items()
            if key not in asked and key != item.key and _has_rows(variables[key], table)
        ]
        keys = {variable.key for _, variable in slots}
        others = [pair for pair in item.arrays.items() if pair[1].key not in {item.key, *keys}]
        taken |= keys
        changed.append(
            replace(
                item,
                arrays=_with_slots(table, *others, *slots),
                optimizer=item.optimizer or optimizer.rules.get(item.key),
                under_optimizer=item.under_optimizer or bool(slots),
            )
        )
    return [item for item in changed if item.key not in taken]


def _variable_at(key: object, variables: Mapping[str, Variable], where: str) -> Variable:
    for spelled in (str(key), f"{key}{VALUE}"):
        if spelled in variables:
            return variables[spelled]
    raise unknown("key", str(key), (key.removesuffix(VALUE) for key in variables), where)


def with_named_slots(
    found: list[Candidate],
    slots: Mapping[str, str],
    wanted: Collection[str],
    variables: Mapping[str, Variable],
    stacks: Collection[str],
) -> list[Candidate]:
    """Give each array that the user calls a slot to the one table whose rows it fits."""
    named = {_variable_at(key, variables, "--slot").key: slot for key, slot in slots.items()}
    tables = {item.key: item for item in found if item.key not in named or item.key in stacks}
    picked = [key for key, item in tables.items() if not item.spellings.isdisjoint(wanted)]
    picked = picked or [key for key, item in tables.items() if item.implied] or list(tables)
    for key, slot in named.items():
        variable, where = variables[key], f"--slot {slot}={key.removesuffix(VALUE)}"
        if number_type(variable.dtype) is None:
            raise BadInput(f"{where}: it does not hold numbers.")
        fitting = [tables[table] for table in picked if _has_rows(variable, variables[table])]
        if len(fitting) != 1:
            fits = listed(item.name for item in fitting) or "none of the tables"
            advice = " Pick one with --table, or list each table's slots with --spec."
            raise BadInput(
                f"{where}: its shape, {list(variable.shape)}, fits {fits}."
                + (advice if fitting else "")
            )
        for item in tables.values():
            if item is not fitting[0] and variable in item.arrays.values():
                raise BadInput(f"{where}: it is a slot of table {item.name!r}.")
        item = fitting[0]
        if item.key in stacks:
            raise BadInput(f"{where}: only its own layer keeps slots for the stack {item.name!r}.")
        arrays = {name: held for name, held in item.arrays.items() if held.key != key}
        if slot in arrays:
            raise BadInput(f"{where}: table {item.name!r} has {slot!r} at {arrays[slot].key!r}.")
        tables[item.key] = replace(item, arrays={**arrays, slot: variable})
    return list(tables.values())


def specified(
    path: Location, variables: Mapping[str, Variable], found: list[Candidate]
) -> list[Candidate]:
    """The tables that a `--spec` file lists."""
    spec = read_json(path)
    tables = spec.get("tables") if isinstance(spec, dict) else None
    if not tables or not isinstance(tables, dict):
        raise BadInput(f'{path} must look like {{"tables": {{"NAME": {{"key": "KEY"}}}}}}.')
    by_key = {item.key: item for item in found}
    known = {item.name: item.key for item in found}
    return [
        _specified(name, fields, known.get(name) or name, variables, by_key, f"{path}: {name!r}")
        for name, fields in tables.items()
    ]


def _specified(
    name: str,
    fields: object,
    usual_key: str,
    variables: Mapping[str, Variable],
    found: Mapping[str, Candidate],
    where: str,
) -> Candidate:
    if not isinstance(fields, dict) or not isinstance(fields.get("slots", {}), dict):
        raise BadInput(f"{where} must be a JSON object, and so must its slots.")
    if strange := sorted(set(fields).difference(_SPEC_FIELDS)):
        raise unknown("field", strange[0], _SPEC_FIELDS, where)
    if (order := fields.get("layout")) not in (None, DIV, MOD):
        raise unknown("layout", str(order), (DIV, MOD), where)
    table = _variable_at(fields.get("key", usual_key), variables, where)
    if not is_matrix(table):
        raise BadInput(f"{where}: {table.key!r} is no matrix of floats, so it cannot be a table.")
    flavour = V2 if table.key.endswith(VALUE) else V1
    item = found.get(table.key) or Candidate(name, flavour, {PARAMETERS: table}, None, implied=True)
    if "slots" in fields:
        slots = {slot: _variable_at(key, variables, where) for slot, key in fields["slots"].items()}
        for slot, variable in slots.items():
            check_slot_shape(variable.shape, table.shape, f"{where}: slot {slot!r}")
            if number_type(variable.dtype) is None:
                raise BadInput(f"{where}: slot {slot!r} does not hold numbers.")
        arrays = _with_slots(table, *slots.items())
        item = replace(item, arrays=arrays, optimizer=names.optimizer_for(slots))
    wanted = fields.get("optimizer")
    if wanted and not (item.optimizer and item.optimizer.name == wanted):
        item = replace(item, optimizer=Optimizer(str(wanted)))
    return replace(item, name=name, implied=True, order=order)
