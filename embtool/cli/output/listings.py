"""Replies with more rows or keys than fit in memory."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from embtool.cli.output.replies import Reply, escape_controls, to_json
from embtool.errors import BadInput, log
from embtool.rows.sorting.key_lists import BYTE_ORDER_MARK, KeyText, in_batches

_NOT_IN_A_LINE = re.compile("[\n\r\0]")
_PIECE_ITEMS = 4096


@dataclass(frozen=True)
class Listing(Reply):
    """An iterator among its `data` is streamed as a JSON list. Its lines are meant for programs.

    So they are UTF-8 in any locale, and only a terminal has their control characters escaped.
    """

    def write(self, as_json: bool, warnings: Sequence[str]) -> None:
        if as_json:
            data = {**self.data, "warnings": warnings} if warnings else self.data
            sys.stdout.writelines(itertools.chain(_json_pieces(data), "\n"))
            return
        for lines in in_batches(self.lines):
            text = "\n".join([*lines, ""])
            if sys.stdout.isatty():
                sys.stdout.write(escape_controls(text))
            else:
                sys.stdout.buffer.write(text.encode())


def _json_pieces(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{', ' if number else ''}{to_json(key)}: "
            yield from _json_pieces(item)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for number, item in enumerate(value):
            yield ", " if number else ""
            yield from _json_pieces(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        separator = ""
        while items := list(itertools.islice(value, _PIECE_ITEMS)):
            yield separator + to_json(items)[1:-1]
            separator = ", "
        yield "]"
    else:
        yield to_json(value)


def key_file_lines(keys: Iterable[str]) -> Iterator[str]:
    """Check all keys before any is printed, since `remap` would take half a list for the whole."""
    lines = KeyText()
    for batch in in_batches(keys):
        if _NOT_IN_A_LINE.search("".join(batch)):
            key = next(filter(_NOT_IN_A_LINE.search, batch))
            raise BadInput(f"the key {key[:60]!r} cannot be a line of a key file. Use --json.")
        lines.append(batch)
    if not len(lines):
        return iter(())
    if not lines.key_at(len(lines) - 1):
        log.warning("the last key is empty, and a blank line at the end of a key file is ignored")
    # A reader takes a mark at the very start for the encoding's, so the key's own needs a second.
    first = lines.key_at(0)
    first = BYTE_ORDER_MARK + first if first.startswith(BYTE_ORDER_MARK) else first
    return itertools.chain([first], itertools.islice(lines, 1, None))


def key_cell(key: str) -> str:
    """A key as one field between tabs."""
    return key.replace("\t", "\\t").replace("\n", "\\n").replace("\r", "\\r")
