"""Which pairs of `-keys` and `-values` make a table, as two libraries name them.

A pair goes by its stem, which is its name without that ending.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.tensorflow import names
from embtool.formats.checkpoints.tensorflow.optimizer_slots import SLOT_WORDS, naming_for
from embtool.tables.table import PARAMETERS, Optimizer

KEYS, VALUES = "-keys", "-values"
_NUMBER = "[0-9]{1,6}"
# TensorFlow Recommenders Addons, in a v1 checkpoint or as files, and in an object checkpoint.
ADDONS = re.compile(
    rf"(?:.*/)?(?P<name>[^/]+)_mht_(?P<part>{_NUMBER})of(?P<parts>{_NUMBER})"
    rf"(?:_rank(?P<rank>{_NUMBER})_size(?P<ranks>{_NUMBER}))?"
)
_ADDONS_OBJECT = re.compile(rf"(?:.*/)?tables_of_([^/]+)/({_NUMBER})/\.ATTRIBUTES/table")
_ADDONS_SLOT = re.compile(
    rf"(.+)_([A-Z][A-Za-z0-9]*|DynamicEmbedding_.+-shadow)_({'|'.join(SLOT_WORDS)})"
)
_DEEPREC_PART = re.compile(rf"/part_({_NUMBER})(?=/|$)")
_DEEPREC_SLOT = re.compile(r"(.+)/([A-Z]\w*)")


@dataclass(frozen=True)
class HashTable:
    """`stems` has those of each array's partitions, in order."""

    name: str
    stems: Mapping[str, Sequence[str]]
    optimizer: Optimizer | None = None


@dataclass
class _Variable:
    """A table or a slot. `parts` has its stems by rank and partition, which count from 0.

    counts: of the ranks and of the partitions of each, where the names say.
    """

    is_addons: bool
    counts: tuple[int, int] | None = None
    parts: dict[tuple[int, int], str] = field(default_factory=dict)


def hash_tables(stems: Iterable[str], where: object) -> list[HashTable]:
    """A variable that is named like no slot of another is a table."""
    variables = _variables(stems, where)
    flat = {name.replace("/", "_"): name for name, item in variables.items() if item.is_addons}
    slots: dict[str, dict[str, tuple[str, str]]] = {}
    for name in sorted(variables, key=len):
        owner = None
        if not variables[name].is_addons:
            if match := _DEEPREC_SLOT.fullmatch(name):
                owner, maker, slot = match[1], "", match[2]
        elif match := _ADDONS_SLOT.fullmatch(name.replace("/", "_")):
            owner, maker, slot = flat.get(match[1]), match[2], match[3]
        if owner in slots and slot not in slots[owner]:
            slots[owner][slot] = name, maker
        else:
            slots[name] = {}
    return [_table(name, slots[name], variables, where) for name in sorted(slots)]


def _variables(stems: Iterable[str], where: object) -> dict[str, _Variable]:
    found: dict[str, _Variable] = {}
    for stem in stems:
        if match := ADDONS.fullmatch(stem):
            name, place = match["name"], (int(match["rank"] or 0), int(match["part"]) - 1)
            new = _Variable(is_addons=True, counts=(int(match["ranks"] or 1), int(match["parts"])))
        elif match := _ADDONS_OBJECT.fullmatch(stem):
            name, place = names.unescape(match[1]), (0, int(match[2]))
            new = _Variable(is_addons=True)
        else:
            name = _DEEPREC_PART.sub("", stem, count=1).removesuffix("/.ATTRIBUTES/table")
            part = _DEEPREC_PART.search(stem)
            place, new = (0, int(part[1]) if part else 0), _Variable(is_addons=False)
        variable = found.setdefault(name, new)
        if variable.counts != new.counts or place in variable.parts:
            other = next(iter(variable.parts.values()))
            raise BrokenSource(
                f"{where}: {other!r} and {stem!r} cannot both be parts of the hash table {name!r}. "
                "Are they from two saves?"
            )
        variable.parts[place] = stem
    return found


def _in_order(name: str, variable: _Variable, where: object) -> list[str]:
    ranks, parts = variable.counts or (1, max(variable.parts)[1] + 1)
    stems = [
        stem
        for (rank, part), stem in sorted(variable.parts.items())
        if rank < ranks and 0 <= part < parts
    ]
    if len(stems) != ranks * parts or len(stems) < len(variable.parts):
        raise BrokenSource(
            f"{where}: the hash table {name!r} has {len(stems)} of its {ranks * parts} parts. "
            "Did the save finish, and were all of its files copied?"
        )
    return stems


def _table(
    name: str,
    slots: Mapping[str, tuple[str, str]],
    variables: Mapping[str, _Variable],
    where: object,
) -> HashTable:
    """`slots` has the variable of each slot, with the name of the optimizer that made it."""
    optimizer = None
    ours: Mapping[str, str] = {}
    if variables[name].is_addons and slots:
        rule, ours = naming_for(slots, "/" + next(iter(slots.values()))[1])
        optimizer = Optimizer(rule) if rule else None
    elif (naming := names.naming_of(slots)) and slots.keys() >= {*naming.suffixes.values()}:
        optimizer = Optimizer(naming.optimizer, dict(naming.settings))
        ours = {suffix: slot for slot, suffix in naming.suffixes.items()}
    arrays = {PARAMETERS: name} | {ours.get(slot, slot): own for slot, (own, _) in slots.items()}
    stems = {array: _in_order(own, variables[own], where) for array, own in arrays.items()}
    return HashTable(name, stems, optimizer)
