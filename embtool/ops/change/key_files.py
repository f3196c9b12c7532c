"""Key files: one key a line, taken as it stands."""

import itertools
from collections.abc import Iterable, Iterator

from embtool.errors import BadInput, log
from embtool.rows.sorting.key_lists import KeyList, in_batches
from embtool.storage.inputs import PathLike, locate, open_input
from embtool.storage.text import column_name, line_batches

_HEADINGS = ("key", "keys", "word", "token", "id")
# Joining files leaves one in front of a key, which then matches no old key.
_BYTE_ORDER_MARK = "\ufeff"


class VocabularyFile:
    """A key file's lines. Blank ones at its end are ignored; another may be the empty key."""

    def __init__(self, path: PathLike) -> None:
        self._blanks = 0
        self._first_blank = 0
        with open_input(locate(path)) as stream:
            self.name = stream.name
            keys = itertools.chain.from_iterable(self._keys(line_batches(stream)))
            self._lines = KeyList(in_batches(keys))
        if not len(self._lines):
            raise BadInput(f"{self.name} holds no keys.")

    def _keys(self, batches: Iterable[list[str]]) -> Iterator[Iterable[str]]:
        done, waiting, warned = 0, 0, False  # Blank lines wait until a key follows them.
        for batch in batches:
            keys = "".join(batch).rstrip("\n").split("\n")
            if keys == [""]:
                waiting += len(batch)
            else:
                if blanks := waiting + keys.count(""):
                    first = done - waiting if waiting else done + keys.index("")
                    self._first_blank = self._first_blank or first + 1
                    self._blanks += blanks
                warned = warned or self._warn_if_padded(keys, done)
                yield itertools.chain(itertools.repeat("", waiting), keys)
                waiting = len(batch) - len(keys)
            done += len(batch)

    def _warn_if_padded(self, keys: list[str], done: int) -> bool:
        """Warn of the first key that may hold more than was meant, and say whether there is one."""
        if list(map(str.strip, keys)) == keys and _BYTE_ORDER_MARK not in "".join(keys):
            return False
        number, key = next(
            (number, key)
            for number, key in enumerate(keys, done + 1)
            if _BYTE_ORDER_MARK in key or key != key.strip()
        )
        what = "byte-order mark in" if _BYTE_ORDER_MARK in key else "space around"
        log.warning(f"{self.name}, line {number}: the {what} {quoted_key(key)} is kept")
        return True

    def as_old_keys(self, rows: int, table: str) -> KeyList:
        """The keys of a table's present rows. The row count decides whether blank lines count."""
        if len(self._lines) == rows:
            return self._without_repeats(self._lines, "lines")
        if (filled := len(self._lines) - self._blanks) != rows:
            raise BadInput(
                f"{self.name} has {filled:,} keys, but table {table!r} has {rows:,} rows. "
                "Give one key for each row, with no header."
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
        if (is_above_old_list or column_name(first) in _HEADINGS) and first not in old:
            log.warning(
                f"{self.name}, line 1: {quoted_key(first)} is taken as a new key, not as a header"
            )
        return self._without_repeats(self._lines, "lines")

    def _without_repeats(self, keys: KeyList, unit: str) -> KeyList:
        if repeat := keys.first_repeat():
            key, first, second = repeat
            raise BadInput(
                f"{self.name}: {unit} {first + 1} and {second + 1} are both {quoted_key(key)}. "
                "A key names one row: remove one of them."
            )
        return keys


def quoted_key(key: str) -> str:
    """Quote a key for a message. A long one loses its middle, so that spaces at its ends show."""
    return repr(key if len(key) <= 60 else f"{key[:30]}...{key[-30:]}")
