"""What it means when a format's metadata does not parse, on the way in and on the way out."""

import contextlib
import os
from collections.abc import Iterator

from embtool.errors import BadInput, BrokenSource

_LONGEST_FILE_NAME = 255


class Malformed(ValueError):
    """Metadata that breaks its format. `parsing` reports it under the name of its file."""


@contextlib.contextmanager
def parsing(what: object) -> Iterator[None]:
    """Report metadata of the wrong form as damage to `what`."""
    try:
        yield
    except Malformed as error:
        raise BrokenSource(f"{what} is damaged: {error}.") from None
    except KeyError as error:
        raise BrokenSource(f"{what} is damaged: it lacks {str(error)[:120]}.") from None
    except (
        ValueError,
        IndexError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise BrokenSource(f"{what} is damaged: {cause[:120]}.") from None


@contextlib.contextmanager
def reading_back(output: object) -> Iterator[None]:
    """Refuse an output whose metadata cannot be encoded, or would be refused by its own reader.

    A writer does both in here while it is planned, so that a dry run fails too and no row is moved.
    """
    try:
        with parsing("its metadata"):
            yield
    except BadInput as error:
        raise BadInput(
            f"{output} was not written, since embtool could not read it back: {error} "
            "Run inspect on the source, and look for a batch size, limit, step or config that is "
            "far too large."
        ) from None


def check_path(path: str, where: object) -> None:
    """Refuse a path that is not a plain name below its directory."""
    for part in path.split("/"):
        if part in ("", ".", "..") or "\0" in part or len(os.fsencode(part)) > _LONGEST_FILE_NAME:
            raise BadInput(f"{where}: {path!r} cannot name a file inside a checkpoint.")
