"""`COLUMN=TABLE`, from a flag or from the lines of a file."""

from collections.abc import Iterable

from embtool.containers.text import whole_text
from embtool.errors import BadInput
from embtool.storage.inputs import PathLike, locate, open_input


def parse_feature(text: str, where: str = "--feature") -> tuple[str, str]:
    """A column may be named again, to look up several tables."""
    column, _, table = text.partition("=")
    if not (column and table):
        raise BadInput(f"{where} takes COLUMN=TABLE, not {text[:80]!r}.")
    return column, table


def as_feature(item: object) -> tuple[str, str]:
    """One of a Python caller's features."""
    if isinstance(item, str):
        return parse_feature(item)
    pair = list(item) if isinstance(item, Iterable) else []
    if len(pair) != 2 or not all(isinstance(name, str) for name in pair):
        raise BadInput(f"a feature is 'COLUMN=TABLE' or a pair of two strings, not {item!r:.80}.")
    return pair[0], pair[1]


def read_features(path: PathLike) -> list[tuple[str, str]]:
    """Read one `COLUMN=TABLE` a line. Blank lines and those whose first word is # are skipped."""
    with open_input(locate(path)) as stream:
        name, lines = stream.name, whole_text(stream).split("\n")
    pairs = [
        parse_feature(line.strip(), f"{name}, line {number}: --features")
        for number, line in enumerate(lines, 1)
        if line.split()[:1] not in ([], ["#"])
    ]
    if not pairs:
        raise BadInput(f"{name} names no features. Write one COLUMN=TABLE a line.")
    return [(column.strip(), table.strip()) for column, table in pairs]
