"""Lines of ids and keys that another command can read."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from embtool.cli.output.replies import Reply, escape_controls
from embtool.errors import BadInput, log
from embtool.rows.sorting.key_lists import BYTE_ORDER_MARK, KeyText, in_batches

_NOT_IN_A_LINE = re.compile("[\n\r\0]")


@dataclass(frozen=True)
class Listing(Reply):
    """A reply whose lines are meant for programs.

    They are UTF-8 in any locale, and only a terminal has their control characters escaped.
    """

    def write_lines(self) -> None:
        for lines in in_batches(self.lines):
            text = "\n".join([*lines, ""])
            if sys.stdout.isatty():
                sys.stdout.write(escape_controls(text))
            else:
                sys.stdout.buffer.write(text.encode())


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
