"""Arrow columns as ids, keys and numbers. An error names the line or row of the cell at fault."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embtool.containers.spelling import ELISION, INTEGER, NUMBER, THOUSANDS
from embtool.containers.text import Json
from embtool.errors import BadInput
from embtool.tables.bounds import EXACT_FLOATS
from embtool.tables.ids import check_id
from embtool.tables.table import Table

MIXED = pa.json_()  # The type of a JSON column whose cells differ in type: each is JSON text.
_MOST_DIGITS = 18  # That always fit in int64.
_SURROGATE = re.compile("[\ud800-\udfff]")
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def plain(column: pa.Array) -> pa.Array:
    """A column without its dictionary or its extension type, such as Arrow's tensors."""
    if isinstance(column, pa.ExtensionArray) and column.type != MIXED:
        return plain(column.storage)
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    return column.cast(pa.string()) if column.type in _STRINGS else column


def is_list_type(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def item_dtype(kind: pa.DataType) -> np.dtype:
    """The dtype that `Cells.floats` gives a typed column's cells, or the items of its lists."""
    empty = plain(pa.nulls(0, kind))
    items = plain(empty.flatten()) if is_list_type(empty.type) else empty
    dtype = items.to_numpy(zero_copy_only=False).dtype
    return dtype if dtype.kind in "iuf" else np.dtype(np.float64)  # `floats` refuses the others.


def is_text_type(kind: pa.DataType) -> bool:
    return kind in _STRINGS or kind in _BYTES


def json_values(column: pa.Array) -> list[Json]:
    """The cells of a `MIXED` column."""
    return json.loads(f"[{','.join(column.storage.fill_null('null').to_pylist())}]")


def mixed_column(values: list[Json]) -> pa.Array:
    texts = [None if value is None else _json_text(value) for value in values]
    return pa.ExtensionArray.from_storage(MIXED, pa.array(texts, pa.string()))


def _json_text(value: Json) -> str:
    # Python writes integers and lists of them as JSON does, and several times faster.
    if type(value) is int or (type(value) is list and set(map(type, value)) == {int}):
        return repr(value)
    return json.dumps(value)


def as_mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def offsets_of(texts: pa.Array) -> np.ndarray:
    """Where each string starts in its buffer, and where the last one ends."""
    if not len(texts):
        return np.zeros(1, np.int32)
    return np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)


def text_bytes(texts: pa.Array) -> memoryview:
    """The bytes of these strings, without those of an array that they are a slice of."""
    data = texts.buffers()[2]
    if not len(texts) or data is None:
        return memoryview(b"")
    start, stop = offsets_of(texts)[[0, -1]]
    return memoryview(data).cast("B")[start:stop]


@dataclass
class DecimalMark:
    """One file's decimal mark. It must keep to one, or `1.234` would be a guess.

    commas_are_decimal: even in `1,234`, as the start of the file has shown.
    """

    commas_are_decimal: bool = False
    mark: str | None = None

    def check(self, cells: "Cells", mark: str) -> None:
        """Take note that some of these numbers have this mark, which is not yet the file's."""
        has_mark = as_mask(pc.match_substring(cells.values, mark))
        first = int(has_mark.argmax())
        if self.mark is not None:
            cause = f"numbers use both points and commas, as in {cells.shown(first)}"
        elif mark == "." or self.commas_are_decimal or not cells.match(THOUSANDS)[has_mark].all():
            self.mark = mark
            return
        else:
            cause = f"the comma in {cells.shown(first)} may mark decimals or thousands"
        raise cells.error(
            first, f"{cause}. Save numbers with a decimal point and no thousands separator"
        )


@dataclass(frozen=True)
class Cells:
    """The cells of a column, or the items of its lists.

    what: names one of them in a message, as `id`.
    where: the place of the cell with this index.
    mark: for cells of a text file. Only there can a string hold a number.
    """

    values: pa.Array
    what: str
    where: Callable[[int], str]
    mark: DecimalMark | None = None

    @classmethod
    def of(
        cls, column: pa.Array, what: str, where: Callable[[int], str], mark: DecimalMark | None
    ) -> "Cells":
        return cls(plain(column), what, where, mark)

    def error(self, cell: int, cause: str) -> BadInput:
        return BadInput(f"{self.where(cell)}: {cause}.")

    def value(self, cell: int) -> object:
        one = self.values.slice(cell, 1)
        return (json_values(one) if one.type == MIXED else one.to_pylist())[0]

    def shown(self, cell: int) -> str:
        value = self.values[cell].as_py()
        if self.values.type == MIXED:
            return value[:40]
        return repr(value[:40]) if isinstance(value, str) else str(value)

    def match(self, pattern: str) -> np.ndarray:
        """Which of the strings match as a whole."""
        return as_mask(pc.match_substring_regex(self.values, f"^(?:{pattern})$"))

    def lists(self) -> tuple["Cells", np.ndarray]:
        """All items of the cells, and how many each cell has. A lone value is a list of one."""
        self._check_filled()
        if self.values.type == MIXED:
            lists = [v if isinstance(v, list) else [v] for v in json_values(self.values)]
            items = mixed_column([item for some in lists for item in some])
            sizes = np.array([len(some) for some in lists], np.int64)
        else:
            column = _split_lists(self) if self._is_text else self.values
            if not is_list_type(column.type):
                return self, np.ones(len(column), np.int64)
            items, sizes = plain(column.flatten()), column.value_lengths().to_numpy()

        def where(item: int) -> str:
            return self.where(int(np.searchsorted(sizes.cumsum(), item, side="right")))

        return replace(self, values=items, where=where), sizes.astype(np.int64)

    def strings(self) -> list[str]:
        """The cells as text, as for keys. A number is written out."""
        if self.values.null_count:
            raise self.error(self._first(self.values.is_null()), f"{self.what} is empty")
        if self.values.type == MIXED:
            values = json_values(self.values)
            self._refuse([not _is_integer_or_text(value) for value in values], "is not valid text")
            return list(map(str, values))
        try:
            return self.values.cast(pa.string()).to_pylist()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise self.error(0, f"{self.what} holds {self.values.type}, not UTF-8 text") from None

    def integers(self) -> np.ndarray:
        """The cells as int64. Text never passes through a float."""
        self._check_filled()
        not_whole = "is not a whole number in plain digits"
        if self.values.type == MIXED:
            texts = pa.array(map(_integer_text, json_values(self.values)), pa.string())
            self._refuse(as_mask(texts.is_null()), not_whole)
            return replace(self, values=texts).integers()
        if self._is_text:
            return self._integers_of_text(not_whole)
        if pa.types.is_decimal(self.values.type):  # A warehouse's NUMBER(38, 0).
            return replace(self, values=self.values.cast(pa.string()))._integers_of_text(not_whole)
        numbers = self._numbers()
        if numbers.dtype.kind == "f":
            self._refuse(~np.isfinite(numbers) | (numbers != np.floor(numbers)), not_whole)
            # Beyond this, neighbours round to one float, and nobody can tell which was meant.
            self._refuse(
                np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1),
                f"is too large for {numbers.dtype.name} to hold exactly. Save it as an integer",
            )
        elif numbers.dtype == np.uint64:
            self._refuse(numbers > np.iinfo(np.int64).max, "is out of range")
        return numbers.astype(np.int64)

    def ids(self, table: Table) -> np.ndarray:
        """The cells as ids of the table's rows."""
        ids = replace(self, what=f"table {table.name!r}: id").integers()
        if (outside := (ids < 0) | (ids >= table.rows)).any():
            first = int(outside.argmax())
            check_id(int(ids[first]), table, self.where(first))
        return ids

    def floats(self) -> np.ndarray:
        """The cells as numbers: text as float64, and typed columns as they are."""
        self._check_filled()
        if self.values.type == MIXED:  # JSON writes a number as CSV does.
            values = json_values(self.values)
            if bad := [at for at, value in enumerate(values) if type(value) not in (int, float)]:
                cause = f"{self.what} holds {self.shown(bad[0])}, which is not a number"
                raise self.error(bad[0], cause)
            return replace(self, values=self.values.storage).floats()
        if self._is_text:
            return self._trimmed()._floats_of_text()
        return self._numbers()

    @property
    def _is_text(self) -> bool:
        return self.mark is not None and self.values.type == pa.string()

    @functools.cached_property
    def _lowest_byte(self) -> int:
        """Of the strings. It is negative if some are not ASCII. One fast pass spares slow ones."""
        return int(np.frombuffer(text_bytes(self.values), np.int8).min(initial=127))

    def _holds(self, char: str) -> bool:
        """Whether any of the strings has this ASCII character."""
        codes = np.frombuffer(text_bytes(self.values), np.int8)
        return self._lowest_byte <= ord(char) and bool((codes == ord(char)).any())

    def _trimmed(self) -> "Cells":
        if self._lowest_byte > ord(" "):
            return self
        return replace(self, values=pc.utf8_trim_whitespace(self.values))

    def _first(self, flags: pa.Array) -> int:
        return pc.index(flags, True).as_py()

    def _refuse(self, bad: np.ndarray | list[bool], cause: str) -> None:
        if np.any(bad):
            first = int(np.argmax(bad))
            raise self.error(first, f"{self.what} {self.shown(first)} {cause}")

    def _check_filled(self) -> None:
        if self.values.null_count:
            cause = f"{self.what} is null, so a number is missing"
            raise self.error(self._first(self.values.is_null()), cause)

    def _numbers(self) -> np.ndarray:
        kind = self.values.type
        if not len(self.values):  # Empty lists may have items of any type.
            return np.empty(0, np.int64)
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            raise self.error(0, f"{self.what} holds {kind}, not numbers")
        return self.values.to_numpy()

    def _integers_of_text(self, not_whole: str) -> np.ndarray:
        digits = self.values
        if pc.ascii_is_decimal(digits).false_count:
            trimmed = replace(self, values=pc.utf8_trim_whitespace(digits))
            self._refuse(~trimmed.match(INTEGER.replace("{1,4000}", "+")), not_whole)
            digits = pc.replace_substring_regex(trimmed.values, r"^\+|[.,].*", "")
        long = np.flatnonzero(pc.binary_length(digits).to_numpy() > _MOST_DIGITS)
        for cell, text in zip(long.tolist(), digits.take(long).to_pylist(), strict=True):
            if len(text) > 4000 or abs(int(text)) > np.iinfo(np.int64).max:
                raise self.error(cell, f"{self.what} {text[:40]} is out of range")
        return digits.cast(pa.int64()).to_numpy()

    def _floats_of_text(self) -> np.ndarray:
        assert self.mark is not None
        texts = self.values
        if self._holds(","):
            texts = pc.replace_substring(texts, ",", ".")
        if self._lowest_byte < 0:
            texts = pc.replace_substring(texts, "−", "-")
        try:
            numbers = texts.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            first = int((~self.match(NUMBER)).argmax())
            raise self.error(first, _why_no_number(self.values[first].as_py())) from None
        if (infinite := np.isinf(numbers)).any():
            overflows = infinite & ~self.match("(?i).*inf.*")
            if overflows.any():
                first = int(overflows.argmax())
                raise self.error(first, f"{self.shown(first)} is too large a number")
        for mark in ".,":
            if mark != self.mark.mark and self._holds(mark):
                self.mark.check(self, mark)
        return numbers


def _why_no_number(text: str) -> str:
    if text == ELISION:
        return (
            f"{ELISION!r} stands for values that were left out when the array was printed. "
            "Save the table again as Parquet, or with lists in place of arrays"
        )
    return f"{text[:40]!r} is not a number" if text else "a number is missing"


def _integer_text(value: Json) -> str | None:
    """A JSON value that may be a whole number, as text. Exporters write 64-bit ones so anyway."""
    if type(value) is float and value.is_integer() and abs(value) < EXACT_FLOATS:
        return str(int(value))
    return str(value) if _is_integer_or_text(value) else None


def _is_integer_or_text(value: Json) -> bool:
    """Whether it is an integer or a string. JSON can spell half a character, which is neither."""
    return type(value) is int or (type(value) is str and not _SURROGATE.search(value))


def _split_lists(cells: Cells) -> pa.Array:
    """Cells such as `[0.5, 1.5]`, `0.5;1.5` or `0,5 1,5` as lists of strings."""
    items = pc.utf8_trim(cells.values, "[] \t\n")
    # A comma is a decimal mark in a lone number, and where no point is and other gaps are.
    decimal = cells.match(rf"\s*{NUMBER}\s*") | replace(cells, values=items).match(
        r"[^.]*[;\s][^.]*"
    )
    spaced = pc.replace_substring(items, ",", " ")
    if decimal.any():
        spaced = pc.if_else(decimal, pc.replace_substring_regex(items, r",[;\s]", " "), spaced)
    spaced = pc.ascii_trim_whitespace(pc.replace_substring(spaced, ";", " "))
    lists = pc.ascii_split_whitespace(spaced)
    return pc.if_else(cells.match(r"\s*\[\s*\]\s*"), pa.scalar([], lists.type), lists)
