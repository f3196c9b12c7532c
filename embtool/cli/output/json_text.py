"""Replies as JSON, with lists that may be too long for memory."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence

from embtool.storage.scratch import Scratch

_PIECE_ITEMS = 4096


def to_json(value: object) -> str:
    """JSON has no NaN or infinity, so they become the strings that `float()` reads back."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:  # Seldom, so only now is every number looked at.
        return json.dumps(_with_finite_numbers(value), allow_nan=False)


def _with_finite_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_finite_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


class SpooledList:
    """A JSON list that waits in scratch, so that an error while it grows prints none of it."""

    def __init__(self) -> None:
        self._text = Scratch()

    def extend(self, items: Sequence[object]) -> None:
        if items:
            separator = ", " if self._text.size else ""
            self._text.append((separator + to_json(items)[1:-1]).encode("ascii"))

    def pieces(self) -> Iterator[str]:
        yield "["
        yield from (chunk.decode("ascii") for chunk in self._text.chunks(0, self._text.size))
        yield "]"


def json_pieces(value: object) -> Iterator[str]:
    """The text of `to_json`, in which an iterator or a `SpooledList` is streamed as a list."""
    if isinstance(value, SpooledList):
        yield from value.pieces()
    elif isinstance(value, Iterator):
        yield "["
        separator = ""
        while items := list(itertools.islice(value, _PIECE_ITEMS)):
            yield separator + to_json(items)[1:-1]
            separator = ", "
        yield "]"
    elif isinstance(value, dict) and _holds_a_stream(value):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{', ' if number else ''}{to_json(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list) and _holds_a_stream(value):
        yield "["
        for number, item in enumerate(value):
            yield ", " if number else ""
            yield from json_pieces(item)
        yield "]"
    else:
        yield to_json(value)


def _holds_a_stream(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_a_stream, value.values()))
    if isinstance(value, list):
        return any(map(_holds_a_stream, value))
    return isinstance(value, Iterator | SpooledList)
