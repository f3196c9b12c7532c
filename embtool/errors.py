"""What can go wrong, by whose move it is next. Each class has the command's exit code."""

import difflib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("embtool")


@dataclass(frozen=True)
class Problem:
    """One finding of `verify`. `rows` is the first and the last id affected."""

    kind: str
    message: str
    file: str | None = None
    table: str | None = None
    array: str | None = None
    rows: tuple[int, int] | None = None

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Problem":
        return cls(**{**record, "rows": record["rows"] and tuple(record["rows"])})


class EmbtoolError(Exception):
    """The base of every error that embtool raises on purpose."""

    exit_code = 4


class BadInput(EmbtoolError):
    """The arguments or an input file are wrong. Nothing was changed."""

    exit_code = 2


class BrokenSource(BadInput):
    """A file from outside is in a known format, but is cut, incomplete or fails a checksum."""


class SourceChanged(BadInput):
    """A file was saved again while it was being read. That is no damage, for `verify` to report."""

    def __init__(self, file: object) -> None:
        super().__init__(
            f"{file} changed while it was being read. Nothing was written; "
            "run the command again once it is saved."
        )


class Conflict(EmbtoolError):
    """Another writer got in the way. Nothing was committed, so trying again is safe."""

    exit_code = 3


class SystemFailure(EmbtoolError):
    """The disk, a device or another process failed."""


class Damaged(SystemFailure):
    """A file of a table set is missing or does not hold what was written."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


def damaged(file: object, cause: str) -> Damaged:
    return Damaged(Problem("damaged", f"{file} is damaged: {cause}", file=str(file)))


def first_line(error: BaseException) -> str:
    """Enough of a library's error for a message of one line."""
    return (str(error).splitlines() or [type(error).__name__])[0]


def listed(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def unknown(kind: str, name: str, known: Iterable[str], where: object = "") -> BadInput:
    """The error for a name that is not among `known`, with the nearest match."""
    choices = list(known)
    by_folded = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(name.lower(), by_folded, n=1)
    if near:
        hint = f"Did you mean {by_folded[near[0]]!r}?"
    else:
        hint = f"Choose from: {listed(choices, 20)}." if choices else "There are none."
    return BadInput(f"{f'{where}: ' if where else ''}unknown {kind} {name!r}. {hint}")
