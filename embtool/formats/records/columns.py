"""Which columns of a CSV or Parquet table hold ids, keys and values."""

import enum
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from embtool.errors import BadInput, listed, log

ID_NAMES = ("id", "ids", "row", "index")
KEY_NAMES = ("key", "keys", "word", "token")
_UNNAMED = ("", "unnamed:_0", "__index_level_0__")  # The index of a pandas frame.
_NUMBERED = re.compile(r"(\D*)([0-9]{1,9})\]?(?::\w+)?")


class Kind(enum.Enum):
    WHOLE = "whole numbers"
    FLOAT = "numbers"
    TEXT = "text"
    VECTOR = "lists"


@dataclass(frozen=True)
class Columns:
    """Positions of columns. `values` are in the order of the dimensions."""

    id: int | None
    key: int | None
    values: list[int]


def find_labels(names: Sequence[str], kinds: Sequence[Kind], where: str) -> Columns:
    """The id and the key column. All others are left as `values`."""
    for name, count in Counter(names).items():
        if name and count > 1:
            raise BadInput(f"{where} has two columns named {name!r}.")
    everything = range(len(names))
    keys = [index for index in everything if names[index] in KEY_NAMES]
    keys = keys or [index for index in everything if kinds[index] == Kind.TEXT]
    ids = [index for index in everything if names[index] in ID_NAMES and index not in keys]
    unnamed = [0] if names[0] in _UNNAMED and kinds[0] == Kind.WHOLE and 0 not in keys else []
    unnamed += [index for index in everything[1:] if names[index] == _UNNAMED[-1]]
    unnamed = [index for index in unnamed if index not in keys]
    for found, kind in ((keys, "keys"), (ids, "ids")):
        if len(found) > 1:
            raise BadInput(
                f"{where}: the columns {listed(repr(names[index]) for index in found)} could each "
                f"be its {kind}. Keep one column of keys, one of ids, and the values."
            )
    if keys and names[keys[0]] not in (*KEY_NAMES, *ID_NAMES, *_UNNAMED):
        log.warning(f"{where}: took the text in column {names[keys[0]]!r} as the rows' keys")
    rest = [index for index in everything if index not in (*keys, *ids, *unnamed)]
    return Columns(next(iter(ids or unnamed), None), next(iter(keys), None), rest)


def in_dimension_order(
    names: Sequence[str], kinds: Sequence[Kind], values: Sequence[int], where: str
) -> list[int]:
    """One column for each dimension. Numbered ones go by their numbers: `e2` before `e10`."""
    if not values:
        raise BadInput(f"{where} has no column of values.")
    matches = {index: _NUMBERED.fullmatch(names[index]) for index in values}
    stems = Counter(match[1] for match in matches.values() if match).most_common(1)
    numbered = {
        index: int(match[2])
        for index, match in matches.items()
        if match and match[1] == stems[0][0]
    }
    if len(numbered) > 1:
        strangers = [index for index in values if index not in numbered]
    else:
        fractions = any(kinds[index] == Kind.FLOAT for index in values)
        odd = (Kind.TEXT, Kind.VECTOR, *([Kind.WHOLE] if fractions else []))
        strangers, numbered = [index for index in values if kinds[index] in odd], {}
    if strangers:
        raise BadInput(
            f"{where}: column {names[strangers[0]]!r} is not like the other columns of values. "
            "Call it 'id' or 'key' if it is one, or remove it, or number all values: v0, v1, ..."
        )
    numbers = sorted(numbered.values())
    for expected, number in enumerate(numbers, min([1, *numbers])):
        if number != expected:
            raise BadInput(f"{where} needs one column {stems[0][0]}{min(expected, number)}.")
    return sorted(values, key=lambda index: numbered.get(index, 0))
