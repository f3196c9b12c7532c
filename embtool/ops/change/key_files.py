"""Key files: one key a line, taken as it stands."""

import itertools
from collections.abc import Iterable, Iterator

from embtool.containers.columns import KEY_NAMES
from embtool.containers.detect import open_container
from embtool.containers.kinds import COLUMNAR, Kind
from embtool.containers.options import RecordOptions
from embtool.containers.spelling import column_name
from embtool.containers.text import TextBlock
from embtool.errors import BadInput, log
from embtool.rows.sorting.key_lists import (
    BYTE_ORDER_MARK,
    KeyList,
    has_padding,
    in_batches,
    unpadded,
)
from embtool.storage.inputs import PathLike

_NOT_TEXT = {
    *COLUMNAR,
    Kind.NPY,
    Kind.ZIP,
    Kind.HDF5,
    Kind.SPREADSHEET,
    Kind.PICKLE,
    Kind.ZSTD,
    Kind.BZIP2,
    Kind.XZ,
}


class VocabularyFile:
    """A key file's lines. Blank ones at its end are ignored; another may be the empty key."""

    def __init__(
        self, path: PathLike, options: RecordOptions, *, may_be_empty: bool = False
    ) -> None:
        self._options = options
        self._blanks = 0
        self._first_blank = 0
        if options.chosen_columns or options.separator is not None or options.header:
            raise BadInput(f"{path}: a key file has one key a line, and no columns or header.")
        with open_container(path, options) as container:
            # A key may look like the start of JSON, so there the name must agree.
            is_json = container.kind is Kind.JSON and container.name.endswith(".json")
            if is_json or container.kind in _NOT_TEXT:
                raise container.refusal("text with one key a line")
            self.name, self.inputs = container.name, container.inputs
            keys = itertools.chain.from_iterable(self._keys(container.text()))
            self._lines = KeyList(in_batches(keys))
        if not (len(self._lines) or may_be_empty):
            raise BadInput(f"{self.name} holds no keys.")

    def _keys(self, blocks: Iterable[TextBlock]) -> Iterator[Iterable[str]]:
        waiting, warned = 0, False  # Blank lines wait until a key follows them.
        for block in blocks:
            line, text = block.line, block.text
            keys = text.rstrip("\n").split("\n")
            if keys == [""]:
                waiting += len(text)
                continue
            if blanks := waiting + keys.count(""):
                first = line - waiting if waiting else line + keys.index("")
                self._first_blank = self._first_blank or first
                self._blanks += blanks
            warned = warned or self._warn_if_padded(keys, line)
            yield itertools.chain(itertools.repeat("", waiting), keys)
            waiting = text.count("\n") - len(keys)

    def _warn_if_padded(self, keys: list[str], line: int) -> bool:
        """Warn of the first key that may hold more than was meant, and say whether there is one."""
        if not has_padding(keys):
            return False
        number, key = next(item for item in enumerate(keys, line) if item[1] != unpadded(item[1]))
        what = "byte-order mark in" if BYTE_ORDER_MARK in key else "space around"
        log.warning(f"{self.name}, line {number}: the {what} {quoted_key(key)} is kept")
        return True

    def as_old_keys(self, rows: int, table: str) -> KeyList:
        """The keys of a table's present rows. The row count decides whether blank lines count."""
        if len(self._lines) == rows:
            return self._without_repeats(self._lines, "lines")
        if (filled := len(self._lines) - self._blanks) != rows:
            advice = (
                f" If the last rows are padding, first drop them: resize --rows {filled} --force."
                if filled < rows
                else ""
            )
            raise BadInput(
                f"{self.name} has {filled:,} keys, but table {table!r} has {rows:,} rows. "
                f"Give one key for each row, with no header.{advice}"
            )
        keys = filter(None, self._lines)
        return self._without_repeats(KeyList(in_batches(keys)), "keys")

    def as_new_keys(self, old: KeyList) -> KeyList:
        """The keys of the next vocabulary. A blank line is a key only if it was one in `old`."""
        if self._blanks > 1 or (self._blanks and "" not in old):
            raise BadInput(
                f"{self.name}, line {self._first_blank} is blank. As a key it would move every "
                "row after it: remove the blank lines."
            )
        first, *others = itertools.islice(self._lines, 2)
        is_above_old_list = others == [old.key_at(0)]
        if (is_above_old_list or column_name(first) in (*KEY_NAMES, "id")) and first not in old:
            log.warning(
                f"{self.name}, line 1: {quoted_key(first)} is taken as a new key, not as a header"
            )
        return self._without_repeats(self._lines, "lines")

    def as_choice(self, known: KeyList) -> KeyList:
        """Keys that choose rows, each once. A blank line is a key only if it is one in `known`."""
        lines = self._lines
        if self._blanks and "" not in known:
            lines = KeyList(in_batches(filter(None, lines)))
        return lines.without_repeats()

    def _without_repeats(self, keys: KeyList, unit: str) -> KeyList:
        if not (repeat := keys.first_repeat()):
            return keys
        key, first, second = repeat
        problem = f"{self.name}: {unit} {first + 1} and {second + 1} are both {quoted_key(key)}"
        if self._options.repeated_keys != "first":
            raise BadInput(
                f"{problem}. A key names one row: remove one of them, "
                "or pass --repeated-keys first."
            )
        log.warning(f"{problem}. Each repeat keeps its row, with # and its id added to the key")
        return keys.with_repeats_renamed()


def quoted_key(key: str) -> str:
    """Quote a key for a message. A long one loses its middle, so that spaces at its ends show."""
    return repr(key if len(key) <= 60 else f"{key[:30]}...{key[-30:]}")
