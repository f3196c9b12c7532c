"""Bytes as text, as lines and as a JSON document. All text that embtool reads is decoded here."""

import codecs
import functools
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import webencodings

from embtool.containers.options import NO_OPTIONS, RecordOptions
from embtool.errors import BadInput
from embtool.storage.inputs import Input, open_input
from embtool.storage.location import Location
from embtool.tables.bounds import MAX_HEADER_BYTES, MAX_LINE_LENGTH
from embtool.units import MIB

Json = None | bool | int | float | str | list["Json"] | dict[str, "Json"]
ENCODING_ADVICE = (
    "Name its encoding, as in --encoding latin-1, or pass --encoding-errors replace to read past "
    "a bad byte."
)
_NUL_ADVICE = "It holds a NUL. Is it damaged, or does it need an --encoding such as utf-16-le?"
_BLOCK_BYTES = MIB


@dataclass(frozen=True)
class TextBlock:
    """Whole lines, each ending in a newline. `line` is the number of the first."""

    line: int
    text: str

    def lines(self) -> list[str]:
        """The lines without their newlines. Unlike `str.splitlines`, only a newline ends one."""
        return self.text.split("\n")[:-1]

    @functools.cached_property
    def utf8(self) -> bytes:
        return self.text.encode()

    @functools.cached_property
    def line_ends(self) -> np.ndarray:
        """The offset in `utf8` behind each newline. This takes less time than `str.count`."""
        return np.flatnonzero(np.frombuffer(self.utf8, np.uint8) == ord("\n")) + 1


def _decoder(encoding: str, errors: str) -> io.IncrementalNewlineDecoder:
    codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
    decoder = cast(codecs.IncrementalDecoder, webencodings.IncrementalDecoder(codec, errors))
    return io.IncrementalNewlineDecoder(decoder, translate=True)


def preview(head: bytes, options: RecordOptions = NO_OPTIONS) -> str:
    """A file's first bytes as text, only for telling what kind of file it is."""
    try:
        return _decoder(options.encoding, "replace").decode(head, final=True)
    except UnicodeError as error:  # Python's `utf-16` insists on a byte-order mark.
        raise BadInput(f"--encoding {options.encoding} does not fit: {error}.") from None


def text_blocks(stream: Input, options: RecordOptions = NO_OPTIONS) -> Iterator[TextBlock]:
    """All the text of a stream, about a mebibyte at a time."""
    decoder = _decoder(options.encoding, options.encoding_errors)
    file, line, rest, at_end = stream.buffered(), 1, "", False
    while not at_end:
        data = file.read(_BLOCK_BYTES)
        at_end = len(data) < _BLOCK_BYTES
        if line == 1:
            # Once glibc has freed this much in one piece, it keeps the pages of the blocks that
            # follow for the next, and does not ask the kernel for each of them again.
            np.empty(8 * _BLOCK_BYTES, np.uint8)
        try:
            text = rest + decoder.decode(data, final=at_end)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            line += len(io.StringIO(before + ".", newline=None).readlines()) - 1
            raise _not_text(stream.name, line, options, ENCODING_ADVICE) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise _not_text(stream.name, line, options, _NUL_ADVICE)
        if len(text) > MAX_LINE_LENGTH and "\n" not in text[: MAX_LINE_LENGTH + 1]:
            raise BadInput(
                f"{stream.name}, line {line}: longer than {MAX_LINE_LENGTH:,} characters."
            )
        if at_end and text and not text.endswith("\n"):
            text += "\n"
        end = text.rfind("\n") + 1
        whole, rest = text[:end], text[end:]
        if whole:
            block = TextBlock(line, whole)
            try:
                line += len(block.line_ends)
            except UnicodeEncodeError as error:  # UTF-7 can spell half a character.
                line += whole.count("\n", 0, error.start)
                raise _not_text(stream.name, line, options, ENCODING_ADVICE) from None
            yield block


def _not_text(name: str, line: int, options: RecordOptions, advice: str) -> BadInput:
    return BadInput(f"{name}, line {line}: this is not {options.encoding.upper()} text. {advice}")


def whole_text(stream: Input) -> str:
    """All the text of a file of metadata, which is parsed in memory."""
    texts, size = [], 0
    for block in text_blocks(stream):
        texts.append(block.text)
        size += len(block.text)
        if size > MAX_HEADER_BYTES:
            raise BadInput(f"{stream.name} is longer than {MAX_HEADER_BYTES:,} characters.")
    return "".join(texts)


def read_json(location: Location) -> Json:
    """The one JSON value that a file or a pipe holds."""
    with open_input(location) as stream:
        return parse_json(whole_text(stream), stream.name)


class _RepeatedKey(Exception):
    """A key occurs twice in one JSON object."""


def _json_object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise _RepeatedKey(next(a for a, b in itertools.pairwise(keys) if a == b))
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_json_object)


def parse_json(text: str, name: str, line: int = 1) -> Json:
    """Parse text that starts at this line of a file. A key given twice is refused."""
    try:
        return _JSON.decode(text.removesuffix("\n"))
    except _RepeatedKey as error:
        where = name if "\n" in text else f"{name}, line {line}"
        raise BadInput(f"{where}: {error.args[0]!r} is given twice.") from None
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :]
        # Before Python 3.13, the parser's own message does not mention the comma.
        is_trailing_comma = before.endswith(",") and after.startswith(("]", "}"))
        cause = f"a trailing comma before {after[0]}" if is_trailing_comma else error.msg
        where = f"{name}, line {line + error.lineno - 1}, column {error.colno}"
    except (ValueError, RecursionError):
        where, cause = f"{name}, line {line}", "too large or too deeply nested"
    raise BadInput(f"{where}: not valid JSON: {cause}.")
