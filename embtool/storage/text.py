"""The one reader of text: every table, gradient, id, key and log file in text passes here."""

import codecs
import functools
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from embtool.errors import BadInput
from embtool.storage.inputs import Input, unzipped
from embtool.tables.bounds import MAX_LINE_LENGTH

_BATCH_LENGTH = 1 << 15
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that could not be decoded become surrogates.
_HEAD_LINES = 20
_SURELY_TEXT = 4096  # Characters. A NUL after these is reported with its line.


def _encoding(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def text_head(stream: Input) -> str:
    """The start of the text, for telling formats apart."""
    return stream.head.decode(_encoding(stream.head), errors="replace")


def head_lines(head: bytes) -> list[str]:
    """The first lines that are not blank, from a file's first bytes. Empty if it is not text."""
    plain = unzipped(head)
    text = plain.decode(_encoding(plain), errors="replace")
    if "\0" in text[:_SURELY_TEXT]:
        return []
    stripped = (line.rstrip(" \t") for line in re.split(r"[\r\n]+", text, maxsplit=_HEAD_LINES))
    found = [line for line in itertools.islice(stripped, _HEAD_LINES) if line]
    if len(text) > _SURELY_TEXT and found and text.rstrip().endswith(found[-1]):  # It may be cut.
        found[-1] = found[-1].rstrip("+-.eE ")
    return found


def lines(stream: Input) -> Iterator[str]:
    """Every line, blank ones too. Each ends in a newline, but perhaps the last."""
    return itertools.chain.from_iterable(line_batches(stream))


def line_batches(stream: Input) -> Iterator[list[str]]:
    """The same as `lines`, some at a time."""
    text = io.TextIOWrapper(stream.buffered(), _encoding(stream.head), errors="surrogateescape")
    done = 0
    try:
        while chunk := text.read(_BATCH_LENGTH):
            chunk += text.readline(MAX_LINE_LENGTH + 1)
            batch = io.StringIO(chunk).readlines()
            if len(batch[-1]) > MAX_LINE_LENGTH:
                raise BadInput(
                    f"{stream.name}, line {done + len(batch)}: "
                    f"longer than {MAX_LINE_LENGTH:,} characters."
                )
            if ("\0" in chunk or not chunk.isascii()) and (bad := _NOT_TEXT.search(chunk)):
                done += chunk.count("\n", 0, bad.start())
                raise UnicodeError
            yield batch
            done += len(batch)
    except UnicodeError:
        raise BadInput(
            f"{stream.name}, line {done + 1}: this is not UTF-8 text, nor UTF-16 with a "
            "byte-order mark. Save the file as UTF-8."
        ) from None


class _Repeated(Exception):
    """A key occurs twice in one JSON object."""


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise _Repeated(repr(Counter(key for key, _ in pairs).most_common(1)[0][0]))
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_json_object)


def json_lines(stream: Input) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object, with its keys trimmed and in lower case."""
    for number, line in enumerate(lines(stream), 1):
        if line.isspace():
            continue
        try:
            record = _JSON.decode(line.removeprefix("\ufeff"))  # Files may have been joined.
        except _Repeated as error:
            raise BadInput(f"{stream.name}, line {number}: {error} is given twice.") from None
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deeply nested")
            raise BadInput(f"{stream.name}, line {number}: not valid JSON: {cause}.") from None
        if not isinstance(record, dict):
            raise BadInput(f"{stream.name}, line {number}: expected one JSON object a line.")
        named = {column_name(key): value for key, value in record.items()}
        if len(named) < len(record):
            raise BadInput(f"{stream.name}, line {number}: two keys differ only in case or spaces.")
        yield number, named


@functools.lru_cache(maxsize=256)
def column_name(text: str) -> str:
    """A header cell or a JSON key as it is compared: `Max IDs ` is `max_ids`."""
    return "_".join(text.removeprefix("# ").casefold().split())  # NumPy heads a file with "# ".
