"""The one set of column rules: which columns hold ids, keys and values.

Tables, gradients, id lists and terms all ask here, so a file means the same to every command.
"""

import enum
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from embtool.containers.spelling import column_name, is_fraction, is_list, is_number, is_whole
from embtool.errors import BadInput, listed, log

if TYPE_CHECKING:
    from embtool.containers.records import Records

ID_NAMES = ("id", "ids", "row", "index")  # Beside `id`, `index` is rather pandas' row number.
KEY_NAMES = ("key", "keys", "word", "token")
GRADIENT_NAMES = ("grad", "grads", "gradient")
_PANDAS_INDEX = re.compile(r"|unnamed:_0|__index_level_[0-9]+__")
_NUMBERED = re.compile(r"(.*\D|)([0-9]{1,9})(\D*)")


class ColumnType(enum.Enum):
    WHOLE = "whole numbers"
    FLOAT = "numbers"
    TEXT = "text"
    LIST = "lists of numbers"
    OTHER = "something else"


_NUMBERS = (ColumnType.WHOLE, ColumnType.FLOAT)


def type_of_cells(cells: Sequence[str], is_last: bool) -> ColumnType:
    """What a column of text holds, by its first cells."""
    cells = [cell for cell in cells if cell.strip()] or ["nan"]
    if all(map(is_whole, cells)):
        return ColumnType.WHOLE
    # A few cells that are no numbers among fractions are mistakes, and do not make keys.
    if all(map(is_number, cells)) or 2 * sum(map(is_fraction, cells)) >= len(cells):
        return ColumnType.FLOAT
    # Before other columns, `1 2` is more likely a key.
    could_be_values = is_last or any(mark in cells[0] for mark in "[.,")
    return ColumnType.LIST if could_be_values and is_list(cells[0]) else ColumnType.TEXT


@dataclass(frozen=True)
class Values:
    """Where a record's values are: in one column of lists, or in a column for each dimension."""

    positions: list[int]
    is_list: bool


class Columns:
    """Gives the columns of some records their roles. Each is taken for at most one.

    names: as they are compared.
    left: the positions that have no role yet.
    """

    def __init__(self, records: "Records") -> None:
        self._records = records
        self._options = records.options
        self._where = records.name
        self._chosen = {name: records.position(name) for name in self._options.chosen_columns}
        if len(set(self._chosen.values())) < len(self._options.chosen_columns):
            raise BadInput(f"{self._where}: one column is chosen twice.")
        self.names = [column_name(name) for name in records.names]
        self.types = records.types
        self.left = [at for at in range(len(self.names)) if at not in self._chosen.values()]

    def named(self, names: Collection[str], role: str) -> int | None:
        """Take the column that has one of these names."""
        return self._take([at for at in self.left if self.names[at] in names], role)

    def of_types(self, *types: ColumnType) -> list[int]:
        """Take all the columns of these types."""
        found = [at for at in self.left if self.types[at] in types]
        self.left = [at for at in self.left if self.types[at] not in types]
        return found

    def required_id(self) -> int:
        """Take the column of ids, for records that must have one. Without a header it is first."""
        if self._options.id_column is not None:
            return self._chosen[self._options.id_column]
        if (found := self.named(ID_NAMES[:2], "ids")) is not None:
            return found
        if row_numbers := [at for at in self.left if self.names[at] in ID_NAMES]:
            rivals = [at for at in self.left if self._is_called_id(at)]
            self._take(row_numbers + rivals, "ids")
            return row_numbers[0]
        if self.left and (not self._records.has_header or self._starts_with_an_id()):
            return self.left.pop(0)
        raise BadInput(
            f"{self._where} has no column 'id'. It has {listed(self._records.names)}: "
            "name the one that holds the ids with --id-column."
        )

    def required_key(self) -> int:
        """Take the column of keys, for records that must have one."""
        if self._options.key_column is not None:
            return self._chosen[self._options.key_column]
        if (found := self.named(KEY_NAMES, "keys")) is None:
            raise BadInput(f"{self._where} has no column 'key'. Name it with --key-column.")
        return found

    def labels(self) -> tuple[int | None, int | None]:
        """Take the columns of a table's ids and keys. It may have either, both or neither."""
        options = self._options
        if options.id_column is not None or options.key_column is not None:
            self.pandas_indexes()
            id_name, key_name = options.id_column, options.key_column
            return (
                None if id_name is None else self._chosen[id_name],
                None if key_name is None else self._chosen[key_name],
            )
        if not self._records.has_header:
            return None, self._key_without_header()
        key = self.named(KEY_NAMES, "keys")
        if key is None:
            key = self._take([at for at in self.left if self._holds_keys(at)], "keys")
            if key is not None and not self._is_plainly_keys(key):
                log.warning(
                    f"{self._where}: took the text in column {self.names[key]!r} as the rows' "
                    "keys. To choose otherwise, pass --key-column or --id-column"
                )
        found = self.named(ID_NAMES, "ids")
        indexes = self.pandas_indexes()
        if found is None and key is None and self._starts_with_an_id():
            found = self.left.pop(0)
        if found is None and key is None and len(indexes) > 1:
            raise self._several(indexes, "ids")
        return indexes[0] if found is None and len(indexes) == 1 else found, key

    def has_only_ids(self) -> bool:
        """Whether a column is named as the ids, and none holds keys."""
        names = [self.names[at] for at in self.left]
        has_keys = any(self.names[at] in KEY_NAMES or self._holds_keys(at) for at in self.left)
        self.pandas_indexes()
        return not has_keys and (not set(ID_NAMES).isdisjoint(names) or self._starts_with_an_id())

    def pandas_indexes(self) -> list[int]:
        """Take the row numbers that pandas adds to a file each time that it saves it."""
        found = [at for at in self.left if self._is_index(at)]
        if found[:1] == [0] and self.types[0] is ColumnType.FLOAT:  # A value without a name.
            found.pop(0)
        self.left = [at for at in self.left if at not in found]
        return found

    def values(self, width_is_known: bool = False) -> Values:
        """Take the columns of values, in the order of the dimensions.

        Unless `width_is_known`, whole numbers beside decimals may be no values, and are refused.
        """
        if chosen := [self._chosen[name] for name in self._options.value_columns]:
            return Values(chosen, len(chosen) == 1 and self.types[chosen[0]] not in _NUMBERS)
        lists = [at for at in self.left if self.types[at] is ColumnType.LIST]
        if len(lists) > 1:
            raise BadInput(
                f"{self._where} has several columns of lists: {self.shown(lists)}. "
                "Choose one with --value-column."
            )
        found = Values(lists or self._dimensions(width_is_known), bool(lists))
        self.left = sorted(set(self.left).difference(found.positions))
        return found

    def shown(self, positions: Sequence[int]) -> str:
        return listed(self._records.names[at].strip()[:40] or "''" for at in positions)

    def _take(self, found: Sequence[int], role: str) -> int | None:
        if len(found) > 1:
            raise self._several(found, role)
        if not found:
            return None
        self.left.remove(found[0])
        return found[0]

    def _several(self, found: Sequence[int], role: str) -> BadInput:
        flag = {"ids": "--id-column", "keys": "--key-column"}.get(role)
        return BadInput(
            f"{self._where}: the columns {self.shown(found)} could each be its {role}. "
            + (f"Choose one with {flag}." if flag else "One of them is given twice.")
        )

    def _is_plainly_keys(self, position: int) -> bool:
        """Whether a column of text is meant as labels. A typed one may hold row numbers as text."""
        is_text_id = self.names[position] in ID_NAMES and self._records.schema is None
        return is_text_id or self._is_index(position)

    def _starts_with_an_id(self) -> bool:
        return bool(self.left) and self._is_called_id(self.left[0])

    def _is_called_id(self, position: int) -> bool:
        """Whether a column is named like `item_id`."""
        return "id" in self.names[position].split("_")

    def _is_index(self, position: int) -> bool:
        name = self.names[position]
        return _PANDAS_INDEX.fullmatch(name) is not None and (position == 0 or name != "")

    def _holds_keys(self, position: int) -> bool:
        """Ids with one slip among them must fail as ids, and not pass as keys."""
        sample = self._records.sample
        if self.names[position] in ID_NAMES and sample:
            return 2 * sum(is_number(row[position]) for row in sample) < len(sample)
        return self.types[position] is ColumnType.TEXT

    def _key_without_header(self) -> int | None:
        if 0 not in self.left or len(self.names) == 1:
            return None
        is_sure = self._options.value_columns or set(self.types) == {ColumnType.WHOLE}
        if self.types[0] is ColumnType.WHOLE and not is_sure:
            raise BadInput(
                f"{self._where} has no header, so the whole numbers in its first column may be "
                "ids, keys or values. Pass --id-column 0 or --key-column 0, or add a header."
            )
        return self._take([0], "keys") if self.types[0] is ColumnType.TEXT else None

    def _dimensions(self, width_is_known: bool) -> list[int]:
        """One column for each dimension. Numbered ones go by their numbers: `e2` before `e10`."""
        if not self.left:
            raise BadInput(f"{self._where} has no column of values.")
        if not self._records.has_header:
            return self.left
        numbers = self._numbers_in_names()
        if numbers:
            alike = sorted(numbers, key=numbers.__getitem__)
        else:
            has_decimals = any(self.types[at] is ColumnType.FLOAT for at in self.left)
            fitting = (ColumnType.FLOAT,) if has_decimals and not width_is_known else _NUMBERS
            unlabelled = (at for at in self.left if self.names[at] not in ID_NAMES + KEY_NAMES)
            alike = [at for at in unlabelled if self.types[at] in fitting]
        others = sorted(set(self.left).difference(alike))
        if not alike and all(self.types[at] is ColumnType.OTHER for at in others):
            raise BadInput(
                f"{self._where} has no column of floats or of lists of floats, only "
                f"{self.shown(others)}. Name lists of whole numbers with --value-column. "
                "Convert Spark's vectors with vector_to_array."
            )
        if others and not (alike and self._chosen):
            raise BadInput(
                f"{self._where}: column {self._records.names[others[0]]!r} is not like the other "
                "columns of values. Say what it is with --id-column or --key-column, which leave "
                "out the rest, or list the values with --value-column."
            )
        return alike

    def _numbers_in_names(self) -> dict[int, int]:
        """The number of each column in the largest family like `e0`, `e1`, which has no gaps."""
        matches = {at: _NUMBERED.fullmatch(self.names[at].partition(":")[0]) for at in self.left}
        families = Counter(match.group(1, 3) for match in matches.values() if match)
        if max(families.values(), default=0) < 2:
            return {}
        ((family, _),) = families.most_common(1)
        numbers = {at: int(m[2]) for at, m in matches.items() if m and m.group(1, 3) == family}
        ordered = sorted(numbers.values())
        if ordered[0] > 1:
            raise BadInput(
                f"{self._where}: the columns {self.shown(list(numbers))} are not numbered from 0 "
                "or 1, so they may not be one row's values. List the values with --value-column."
            )
        for expected, number in enumerate(ordered, ordered[0]):
            if number != expected:
                name = f"{family[0]}{min(expected, number)}{family[1]}"
                raise BadInput(
                    f"{self._where} needs one column {name}. "
                    "If the values are numbered otherwise, list them with --value-column."
                )
        return numbers
