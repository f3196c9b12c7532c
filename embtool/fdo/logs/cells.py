"""Turning a log's cells into ids. Text becomes a number directly, never through a float."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from embtool.errors import BadInput, log
from embtool.fdo.logs.batches import Bags
from embtool.storage.delimited import parse_integer
from embtool.tables.ids import check_id, checked_ids
from embtool.tables.table import Table
from embtool.units import counted

ID_FORMATS = ("int", "hex", "hash", "key")
Where = Callable[[int], str]  # Names a sample's file and line.
Tokens = list[str] | np.ndarray  # Ids as text, or as a file's own numbers.

_LIST_MARKS = "[](){},;|\"'"
_TO_SPACES = str.maketrans(_LIST_MARKS, " " * len(_LIST_MARKS))
_BYTES_TO_SPACES = bytes.maketrans(_LIST_MARKS.encode(), b" " * len(_LIST_MARKS))
_MOST_DIGITS = 18  # That always fit in int64.
_PLAIN_INTEGERS = re.compile(r"[0-9 ]*")
_HEX = re.compile(r"(?:0[xX])?[0-9a-fA-F]+")
_MAYBE_A_LIST = re.compile(r"\S[ ,;]+\S")
_EXACT_FLOATS = 2**53
_STRING_OR_NULL = re.compile(r'("(?:\\.|[^"\\])*")|None|nan')


@dataclass
class Column:
    """A log's column, and how its cells name rows of a table.

    separator: between the ids of a cell, in place of the usual ones. Empty: there are no lists.
    padding: an id that stands for none.
    find_keys: for the `key` format, the id of each key; it is told where they are from.
    missing, first_missing: how many items of its lists were null, NaN or empty, and where one was.
    """

    name: str
    table: Table
    id_format: str = "int"
    separator: str | None = None
    padding: str | None = None
    find_keys: Callable[[list[str], str], Sequence[int]] | None = None
    missing: int = 0
    first_missing: str = ""

    @property
    def is_numeric(self) -> bool:
        return self.id_format in ("int", "hex")

    def from_text(self, cells: Sequence[str], where: Where) -> Bags:
        return self._plain_integers(cells) or self._from_lists(self._split(cells), where)

    def _plain_integers(self, cells: Sequence[str]) -> Bags | None:
        """The usual column, read without a string for each id. None if anything is unusual."""
        if (self.id_format, self.separator, self.padding) != ("int", None, None):
            return None
        text = "\n".join([*cells, ""]).encode(errors="replace").translate(_BYTES_TO_SPACES)
        if text.translate(None, b"0123456789 \n") or text.count(b"\n") != len(cells):
            return None
        codes = np.frombuffer(text, np.uint8)
        edges = np.flatnonzero(np.diff(codes >= ord("0"), prepend=False))
        starts, stops = edges[::2], edges[1::2]
        if not len(starts) or (stops - starts).max() > _MOST_DIGITS:
            return None
        ids = np.fromstring(text, np.int64, sep=" ")
        offsets = np.append(0, np.searchsorted(starts, np.flatnonzero(codes == ord("\n"))))
        return Bags(ids, offsets) if ids.max() < self.table.rows else None

    def from_json(self, cells: Sequence[object], where: Where) -> Bags:
        """Each cell is null, a number, text as in a CSV file, or a list of numbers or texts."""
        lists = [self._json_cell(cell, index, where) for index, cell in enumerate(cells)]
        return self._from_lists(lists, where)

    def _from_lists(self, lists: Sequence[list[str]], where: Where) -> Bags:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return self.from_tokens(list(itertools.chain.from_iterable(lists)), lengths, where)

    def count_missing(self, samples: np.ndarray, where: Where) -> None:
        """Note items of lists that hold no id. `samples` says which sample each is in."""
        if len(samples) and self.padding != "":
            self.missing += len(samples)
            self.first_missing = self.first_missing or where(int(samples[0]))

    def warn_of_missing(self) -> None:
        if self.missing:
            log.warning(
                f"column {self.name!r}: left out {counted(self.missing, 'null, NaN or empty id')} "
                f"in its lists, the first at {self.first_missing}. If they only fill short lists, "
                "pass --padding=''"
            )

    def from_tokens(
        self, tokens: Tokens, lengths: np.ndarray, where: Where, *, in_lists: bool = True
    ) -> Bags:
        """Sample i has `lengths[i]` of the tokens. NaN and empty text are no id."""
        if (absent := self._absent(tokens)) is not None and absent.any():
            samples = np.repeat(np.arange(len(lengths)), lengths)
            if in_lists:
                blank = [not t for t in tokens] if isinstance(tokens, list) else tokens != tokens
                self.count_missing(samples[blank], where)
            lengths = lengths - np.bincount(samples[absent], minlength=len(lengths))
            if isinstance(tokens, list):
                tokens = list(itertools.compress(tokens, ~absent))
            else:
                tokens = tokens[~absent]
        try:
            return Bags.of(self._ids(tokens, ""), lengths)
        except BadInput:
            bad = self._first_bad(tokens)
            sample = int(np.searchsorted(lengths.cumsum(), bad, side="right"))
            self._ids(tokens[bad : bad + 1], self._place(where, sample))
            raise

    def _place(self, where: Where, sample: int) -> str:
        return f"{where(sample)}, column {self.name!r}"

    def _first_bad(self, tokens: Tokens) -> int:
        low, high = 0, len(tokens)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self._ids(tokens[low:middle], "")
                low = middle
            except BadInput:
                high = middle
        return low

    def _absent(self, tokens: Tokens) -> np.ndarray | None:
        if isinstance(tokens, list):
            none = {"", self.padding}
            if none.isdisjoint(tokens):
                return None
            return np.fromiter(map(none.__contains__, tokens), bool, len(tokens))
        absent = tokens != tokens
        if self.padding is not None and re.fullmatch(r"-?[0-9]{1,20}", self.padding):
            absent |= tokens == int(self.padding)
        return absent

    def _split(self, cells: Sequence[str]) -> list[list[str]]:
        if self.separator is None and self.is_numeric:
            return [
                [cell] if cell.isalnum() else cell.translate(_TO_SPACES).split() for cell in cells
            ]
        if self.separator == "":
            return [[cell] if cell else [] for cell in cells]
        if self.separator is None and any(map(_MAYBE_A_LIST.search, _unlisted(cells))):
            log.warning(
                f"column {self.name!r}: text with spaces, commas or semicolons is taken as one "
                "id. If they separate ids, or if they do not, say so with --list-separator"
            )
        return [self._items(cell) for cell in cells]

    def _items(self, cell: str) -> list[str]:
        if (items := _json_list(cell)) is None:
            is_empty = not (cell.strip() if self.is_numeric else cell)
            items = [] if is_empty else cell.split(self.separator or "|")
        return [item.strip() for item in items] if self.is_numeric else items

    def _json_cell(self, cell: object, index: int, where: Where) -> list[str]:
        if isinstance(cell, str):
            return self._split([cell])[0]
        if cell is None or cell != cell:
            return []
        texts = []
        for item in cell if isinstance(cell, list) else [cell]:
            if item is None or item != item:
                texts.append("")
                continue
            if type(item) is float and item.is_integer() and self.id_format == "int":
                item = int(item) if abs(item) < _EXACT_FLOATS else item
            if type(item) not in (int, str):
                raise BadInput(
                    f"{self._place(where, index)}: {json.dumps(item)[:40]} is not an id. "
                    "Write ids as integers or as strings."
                )
            if type(item) is int and self.id_format == "hex" and str(item) != self.padding:
                item = hex(item % self.table.rows)
            texts.append(str(item))
        return texts

    def _ids(self, tokens: Tokens, where: str) -> np.ndarray:
        rows = self.table.rows
        if not len(tokens):
            return np.zeros(0, np.int64)
        if isinstance(tokens, np.ndarray):
            if self.id_format == "int":
                return checked_ids(tokens, self.table, where)
            if tokens.dtype.kind not in "iu":
                raise BadInput(
                    f"{where}: {self.id_format} ids cannot be read from {tokens.dtype.name}. "
                    "Save them as integers or as text."
                )
            if self.id_format == "hex":
                return (tokens.astype(f"{tokens.dtype.kind}8") % rows).astype(np.int64)
            tokens = list(map(str, tokens.tolist()))
        if self.id_format == "int":
            return self._integers(tokens, where)
        if self.id_format == "hex":
            if not all(map(_HEX.fullmatch, tokens)):
                raise BadInput(f"{where}: {tokens[0][:40]!r} is not a hexadecimal id.")
            return np.array([int(token, 16) % rows for token in tokens], np.int64)
        if self.id_format == "hash":
            return (_fingerprints(tokens, where) % rows).astype(np.int64)
        assert self.find_keys is not None
        return np.array(self.find_keys(tokens, where), np.int64)

    def _integers(self, tokens: list[str], where: str) -> np.ndarray:
        joined = " ".join(tokens)
        if _PLAIN_INTEGERS.fullmatch(joined) and max(map(len, tokens)) <= _MOST_DIGITS:
            ids = np.fromstring(joined, np.int64, sep=" ")
            if len(ids) == len(tokens) == joined.count(" ") + 1:
                return checked_ids(ids, self.table, where)
        try:
            values = [parse_integer(token, where) for token in tokens]
        except BadInput as error:
            raise BadInput(f"{error} For other ids, pass --id-format hex, hash or key.") from None
        for extreme in (min(values), max(values)):
            check_id(extreme, self.table, where)
        return np.array(values, np.int64)


def _unlisted(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if not cell.isalnum() and _json_list(cell) is None]


def _json_list(cell: str) -> list[str] | None:
    """The items of a list as JSON or Python writes it, if the cell is one. A null is `""`."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    for text in (cell, cell.replace("'", '"')):
        if "None" in text or "nan" in text:
            text = _STRING_OR_NULL.sub(lambda match: match[1] or "null", text)
        try:
            items = json.loads(text, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            continue
        items = ["" if item is None or item != item else item for item in items]
        if all(isinstance(item, str) for item in items):
            return items
    return None


def _fingerprints(tokens: list[str], where: str) -> np.ndarray:
    import farmhash

    try:
        # Bytes that are not UTF-8, which binary columns may hold, were decoded as escapes.
        encoded = [token.encode(errors="surrogateescape") for token in tokens]
    except UnicodeError:
        raise BadInput(f"{where}: {tokens[0][:40]!r} is not valid text.") from None
    hashes = map(farmhash.fingerprint64, encoded)
    return np.fromiter(hashes, np.uint64, len(tokens))
