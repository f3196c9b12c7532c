"""Key files: one key a line, taken as it stands."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from embtool.core.errors import BadInput, log
from embtool.engine.key_lists import KeyList, in_batches
from embtool.ops.sources import PathLike
from embtool.storage.inputs import open_input
from embtool.storage.text import column_name, lines

_HEADINGS = ("key", "keys", "word", "token", "id")


class KeyFile:
    """A file's lines, without the blank ones at its end. Any other may be the empty key."""

    def __init__(self, path: PathLike) -> None:
        self._blanks = 0
        self._first_blank = 0
        with open_input(Path(path)) as stream:
            self.name = stream.name
            self._lines = KeyList(in_batches(self._keys(lines(stream))))
        if not len(self._lines):
            raise BadInput(f"{self.name} holds no keys.")

    def _keys(self, text: Iterable[str]) -> Iterator[str]:
        waiting, warned = 0, False
        for number, line in enumerate(text, 1):
            if not (key := line.removesuffix("\n")):
                waiting += 1
                continue
            if waiting:
                self._first_blank = self._first_blank or number - waiting
                self._blanks += waiting
                yield from itertools.repeat("", waiting)
                waiting = 0
            if not warned and key != key.strip():
                warned = True
                log.warning(f"{self.name}, line {number}: the space around {key[:40]!r} is kept")
            yield key

    def naming(self, rows: int, table: str) -> KeyList:
        """The keys of a table's present rows, whose count tells what a blank line means."""
        if len(self._lines) == rows:
            return self._checked(self._lines, "lines")
        if (filled := len(self._lines) - self._blanks) != rows:
            raise BadInput(
                f"{self.name} has {filled:,} keys, but table {table!r} has {rows:,} rows. "
                "Give one key for each row, with no header."
            )
        keys = filter(None, itertools.chain.from_iterable(self._lines.batches()))
        return self._checked(KeyList(in_batches(keys)), "keys")

    def following(self, old: KeyList) -> KeyList:
        """The keys of the next vocabulary. A blank line is a key only if it was one in `old`."""
        if self._blanks > 1 or (self._blanks and not _holds(old, "")):
            raise BadInput(
                f"{self.name}, line {self._first_blank} is blank. As a key it would move every "
                "row after it: remove the blank lines."
            )
        first = next(self._lines.batches())[0]
        if column_name(first) in _HEADINGS and not _holds(old, first):
            log.warning(f"{self.name}, line 1: {first!r} is taken as a new key, not as a header")
        return self._checked(self._lines, "lines")

    def _checked(self, keys: KeyList, unit: str) -> KeyList:
        if repeat := keys.first_repeat():
            key, first, second = repeat
            raise BadInput(
                f"{self.name}: {unit} {first + 1} and {second + 1} are both {key[:60]!r}. "
                "A key names one row: remove one of them."
            )
        return keys


def _holds(keys: KeyList, key: str) -> bool:
    return any(key in batch for batch in keys.batches())
