"""Which variables of a checkpoint could be tables, and which others are their slots."""

import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from embtool.errors import BadInput, unknown
from embtool.formats.arrays.tables import check_slot_shape
from embtool.formats.checkpoints.spec_file import read_json
from embtool.formats.checkpoints.tensorflow import names
from embtool.formats.checkpoints.tensorflow.names import OPTIMIZER_SLOT, V1, V2, VALUE
from embtool.formats.checkpoints.tensorflow.variables import Variable, number_type
from embtool.layout.layout import DIV, MOD
from embtool.storage.interface import Location
from embtool.tables.bounds import MAX_DIM
from embtool.tables.dtypes import is_float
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
    """

    name: str
    flavour: str
    arrays: Mapping[str, Variable]
    optimizer: Optimizer | None
    implied: bool
    order: str | None = None

    @property
    def key(self) -> str:
        return self.arrays[PARAMETERS].key

    @property
    def rows(self) -> int:
        return self.arrays[PARAMETERS].shape[0]


def is_matrix(variable: Variable) -> bool:
    dtype, shape = number_type(variable.dtype), variable.shape
    is_shaped = len(shape) == 2 and shape[0] > 0 and 0 < shape[1] <= MAX_DIM
    return is_shaped and dtype is not None and is_float(dtype)


def find_candidates(variables: Mapping[str, Variable], marked: Collection[str]) -> list[Candidate]:
    """Every matrix that is no slot. The object graph calls the `marked` keys tables."""
    keys, found = sorted(variables), []
    slots: set[str] = set()
    # The shortest first, so that a table comes before its slots.
    for key in sorted(keys, key=len):
        if key not in slots and is_matrix(variables[key]):
            below = _Below(variables, keys, variables[key])
            found.append(_v2(below, key in marked) if key.endswith(VALUE) else _v1(below))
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


@dataclass(frozen=True)
class _Below:
    variables: Mapping[str, Variable]
    keys: list[str]
    table: Variable

    def __call__(self, start: str) -> Iterator[tuple[str, Variable]]:
        """The variables with a row for each of the table's, by what follows `start` in the key."""
        for position in range(bisect.bisect(self.keys, start), len(self.keys)):
            variable, shape = self.variables[self.keys[position]], self.table.shape
            if not variable.key.startswith(start):
                return
            if variable.shape in (shape, shape[:1]) and number_type(variable.dtype) is not None:
                yield variable.key[len(start) :], variable


def _with_slots(table: Variable, *slots: tuple[str, Variable]) -> dict[str, Variable]:
    arrays = {PARAMETERS: table}
    for name, variable in slots:
        name = name.replace("/", "_")
        while name in arrays or name in ("", "."):
            name += "_"
        arrays[name] = variable
    return arrays


def _is_partitioned_table(variable: Variable, last: str) -> bool:
    return variable.is_sliced and last not in _DENSE_WORDS and _by_rows(variable)


def _by_rows(variable: Variable) -> bool:
    return all(variable.piece_shape(piece)[1:] == variable.shape[1:] for piece in variable.pieces)


def _v1(below: _Below) -> Candidate:
    table, last = below.table, below.table.key.rpartition("/")[2]
    rest = dict(below(f"{table.key}/"))
    spelling = names.spelling_of(rest)
    suffixes = spelling.suffixes if spelling else {}
    known = [(slot, rest.pop(suffix)) for slot, suffix in suffixes.items() if suffix in rest]
    optimizer = Optimizer(spelling.optimizer, dict(spelling.settings)) if spelling else None
    implied = last in TABLE_WORDS or _is_partitioned_table(table, last)
    implied = implied or bool(spelling and spelling.only_tables)
    return Candidate(table.key, V1, _with_slots(table, *known, *rest.items()), optimizer, implied)


def _v2(below: _Below, marked: bool) -> Candidate:
    table, path = below.table, below.table.key.removesuffix(VALUE)
    _, last = names.split_object_key(table.key)
    own = [
        (names.unescape(rest.removesuffix(VALUE)), variable)
        for rest, variable in below(path + names.escape("/"))
        if rest.endswith(VALUE) and "/" not in rest.removesuffix(VALUE)
    ]
    others = [
        (names.split_object_key(rest)[1], variable)
        for rest, variable in below(path + OPTIMIZER_SLOT)
    ]
    optimizer = names.optimizer_for([slot for slot, _ in own])
    implied = marked or bool(own) or last in TABLE_WORDS or _is_partitioned_table(table, last)
    says_little = last in TABLE_WORDS + _DENSE_WORDS or last.isdigit() or not last
    name = path if says_little else last
    return Candidate(name, V2, _with_slots(table, *own, *others), optimizer, implied)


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
    def variable_at(key: object) -> Variable:
        for spelled in (str(key), f"{key}{VALUE}"):
            if spelled in variables:
                return variables[spelled]
        raise unknown("key", str(key), variables, where)

    if not isinstance(fields, dict) or not isinstance(fields.get("slots", {}), dict):
        raise BadInput(f"{where} must be a JSON object, and so must its slots.")
    if strange := sorted(set(fields).difference(_SPEC_FIELDS)):
        raise unknown("field", strange[0], _SPEC_FIELDS, where)
    if (order := fields.get("layout")) not in (None, DIV, MOD):
        raise unknown("layout", str(order), (DIV, MOD), where)
    table = variable_at(fields.get("key", usual_key))
    if not is_matrix(table):
        raise BadInput(f"{where}: {table.key!r} is no matrix of floats, so it cannot be a table.")
    flavour = V2 if table.key.endswith(VALUE) else V1
    item = found.get(table.key) or Candidate(name, flavour, {PARAMETERS: table}, None, True)
    if "slots" in fields:
        slots = {slot: variable_at(key) for slot, key in fields["slots"].items()}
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
