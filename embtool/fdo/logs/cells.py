"""A log's cells as ids: Arrow columns of numbers, of text or of lists, and Python's own values."""

import binascii
import contextlib
import functools
import json
import math
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embtool.containers.cells import (
    MIXED,
    Cells,
    DecimalMark,
    as_mask,
    is_list_type,
    is_text_type,
    json_values,
    offsets_of,
    plain,
    text_bytes,
)
from embtool.errors import BadInput, log
from embtool.fdo.logs.batches import Bags, flattened
from embtool.fdo.logs.columns import Column, Where, lengths_without
from embtool.tables.bounds import EXACT_FLOATS
from embtool.tables.ids import checked_ids, remainders, starts_of_runs

_LIST_MARKS = b"[](){},;|\"'"
_MARKS_TO_SPACES = bytes.maketrans(_LIST_MARKS, b" " * len(_LIST_MARKS))
_HEX = re.compile(r"(?:0[xX])?[0-9a-fA-F]+")
_PRINTED_ITEM = re.compile(r"'[^'\\]*'|-?[0-9]+")
_PRINTED_ARRAY = re.compile(rf"\[\s*(?:(?:{_PRINTED_ITEM.pattern})(?:\s+|(?=\])))+\]")
_NUMPY_SCALAR = rf"np\.(?:u?int[0-9]+|str_)\(({_PRINTED_ITEM.pattern})\)"
_STRING_OR_NULL = re.compile(r'("(?:\\.|[^"\\])*")|None|nan')


def bags_of_cells(column: Column, cells: pa.Array, where: Where, *, is_json: bool) -> Bags:
    """A cell is null, a number, a list, or text that may spell a list."""
    items, lengths = plain(cells), np.ones(len(cells), np.int64)
    if items.type == MIXED:
        return _bags_of_json(column, [*json_values(items)], where)
    if in_lists := is_list_type(items.type):
        items, lengths = plain(items.flatten()), _lengths(items)
    if pa.types.is_integer(items.type) or pa.types.is_floating(items.type):
        if items.null_count or pa.types.is_floating(items.type):
            absent = as_mask(items.is_null(nan_is_null=True))
            if in_lists:
                column.count_missing(absent, lengths, where)
            items, lengths = items.filter(~absent), lengths_without(absent, lengths)
        numbers = items.to_numpy()
        # JSON has one kind of number, so a NaN anywhere has made floats of its integers.
        if is_json and numbers.dtype.kind == "f" and _are_whole(numbers).all():
            numbers = numbers.astype(np.int64)
        return column.bags_of_numbers(numbers, lengths, where, in_lists=False)
    if items.null_count == len(items):
        items = pa.nulls(len(items), pa.string())
    elif pa.types.is_decimal(items.type) and items.type.scale == 0:
        items = items.cast(pa.string())
    if not is_text_type(items.type):
        raise BadInput(f"{column.place(where, 0)} holds {cells.type}, not ids.")
    if not in_lists:
        items, lengths = _words_of_texts(column, _as_text(items))
    return _bags_of_words(column, items, lengths, where, in_lists=True)


def _bags_of_json(column: Column, cells: list[object], where: Where) -> Bags:
    """Cells that differ in type, or hold integers beyond 64 bits."""
    if places := [place for place, cell in enumerate(cells) if isinstance(cell, str)]:
        texts, ones = [cells[place] for place in places], np.ones(len(places), np.int64)
        convert = functools.partial(_words, column)
        words = column.converted(texts, ones, lambda text: where(places[text]), convert)
        lists = _split(column, _as_text(words)).view(pa.list_(pa.binary()))
        for place, items in zip(places, lists.to_pylist(), strict=True):
            cells[place] = items
    return bags_of_objects(column, *flattened(cells), where, in_lists=True)


def bags_of_objects(
    column: Column, items: list[object], lengths: np.ndarray, where: Where, *, in_lists: bool
) -> Bags:
    """Sample i has `lengths[i]` of the items, each a string, bytes or a number."""
    if set(map(type, items)) == {int}:
        with contextlib.suppress(OverflowError):
            numbers = np.array(items, np.int64)
            return column.bags_of_numbers(numbers, lengths, where, in_lists=in_lists)
    words = column.converted(items, lengths, where, functools.partial(_words, column))
    return _bags_of_words(column, words, lengths, where, in_lists=in_lists)


def _words(column: Column, items: Sequence[object], where: str) -> pa.Array:
    if set(map(type, items)) <= {str, bytes}:
        with contextlib.suppress(UnicodeError):
            return pa.array(items, pa.binary())
    return pa.array([_word(column, item, where) for item in items], pa.binary())


def _word(column: Column, item: object, where: str) -> bytes:
    """An id as a text file would have it. One that is missing is empty."""
    if type(item) is int:
        is_hex = column.id_format == "hex" and str(item) != column.padding
        return b"%x" % (item % column.table.rows) if is_hex else b"%d" % item
    if isinstance(item, bytes):
        return item
    if isinstance(item, str):
        try:
            return item.encode(errors="surrogateescape")
        except UnicodeError:
            raise BadInput(f"{where}: {item[:40]!r} is not valid text.") from None
    if item is None or (isinstance(item, float) and math.isnan(item)):
        return b""
    if isinstance(item, np.integer) or (isinstance(item, float) and _are_whole(np.array(item))):
        return _word(column, int(item), where)
    raise BadInput(f"{where}: {item!r:.40} is not an id. Write ids as integers or as strings.")


def _bags_of_words(
    column: Column, words: pa.Array, lengths: np.ndarray, where: Where, *, in_lists: bool
) -> Bags:
    """An empty or null word is no id."""
    words = _as_text(words)
    offsets = offsets_of(words)
    absent = offsets[1:] == offsets[:-1]
    if in_lists:
        column.count_missing(absent, lengths, where)
    if column.padding:
        padding = column.padding.encode(errors="surrogateescape")
        absent |= as_mask(pc.equal(words.view(pa.binary()), padding))
        if column.id_format == "int":  # As pandas writes it in a column that has an empty cell.
            absent |= as_mask(pc.equal(words.view(pa.binary()), padding + b".0"))
    if absent.any():
        words, lengths = words.filter(~absent), lengths_without(absent, lengths)
    ids = column.converted(words, lengths, where, functools.partial(_ids, column))
    return Bags.of(ids, lengths)


def _are_whole(numbers: np.ndarray) -> np.ndarray:
    return (numbers == np.floor(numbers)) & (np.abs(numbers) < EXACT_FLOATS)


def _lengths(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def _as_text(words: pa.Array) -> pa.Array:
    """Strings without nulls. Bytes stay as they are, UTF-8 or not, since they may be hashed."""
    if words.type == pa.string() and not words.null_count:
        return words
    return words.cast(pa.binary()).fill_null(b"").view(pa.string())


def _words_of_texts(column: Column, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """All the words of the cells, and how many each has."""
    if not _bytes(texts).isalnum() or (column.separator or "").isalnum():
        lists = _split(column, texts)
        return lists.flatten(), _lengths(lists)
    # No cell is a list, and the empty ones have no bytes, so only their offsets need to go.
    offsets = offsets_of(texts)
    is_new = starts_of_runs(offsets)
    kept = offsets[is_new]
    buffers = [None, pa.py_buffer(kept), texts.buffers()[2]]
    return pa.Array.from_buffers(pa.string(), len(kept) - 1, buffers), is_new[1:].astype(np.int32)


def _split(column: Column, texts: pa.Array) -> pa.Array:
    """Each cell as a list of words. An empty cell gives null."""
    if column.separator != "" and b"[np." in _bytes(texts):  # A list of NumPy 2's scalars.
        unwrapped = pc.replace_substring_regex(texts, _NUMPY_SCALAR, r"\1")
        texts = pc.if_else(pc.starts_with(texts, "[np."), unwrapped, texts)
    if column.is_numeric and column.separator is None:
        texts = _trimmed(_with_spaces_for_marks(texts))
        return pc.ascii_split_whitespace(_null_where_empty(texts, texts))
    texts = _null_where_empty(texts, _trimmed(texts) if column.is_numeric else texts)
    if column.separator == "":
        return pc.split_pattern(texts, "|", max_splits=0)
    lists, unlisted = pc.split_pattern(texts, column.separator or "|"), texts
    if pc.starts_with(texts, "[").true_count:
        written = [_written_list(cell or b"") for cell in texts.view(pa.binary()).to_pylist()]
        parsed = pa.array(written, pa.list_(pa.binary())).view(lists.type)
        lists, unlisted = pc.coalesce(parsed, lists), texts.filter(parsed.is_null())
    if column.separator is None and pc.match_substring_regex(unlisted, r"\S[ ,;]+\S").true_count:
        log.warning(
            f"column {column.name!r}: text with spaces, commas or semicolons is taken as one "
            "id. If they separate ids, or if they do not, say so with --list-separator"
        )
    if column.is_numeric:
        return pa.ListArray.from_arrays(lists.offsets, _trimmed(lists.values))
    return lists


def _bytes(texts: pa.Array) -> bytes:
    return bytes(text_bytes(texts))


def _null_where_empty(texts: pa.Array, trimmed: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(trimmed, ""), pa.scalar(None, pa.string()), texts)


def _trimmed(texts: pa.Array) -> pa.Array:
    """Without the space around each. Unicode's other spaces become plain ones."""
    if not _bytes(texts).isascii():
        texts = pc.replace_substring_regex(texts, r"\pZ", " ")
    return pc.ascii_trim_whitespace(texts)


def _with_spaces_for_marks(texts: pa.Array) -> pa.Array:
    # One pass over the bytes is many times faster than a regular expression.
    offsets, data = offsets_of(texts), _bytes(texts).translate(_MARKS_TO_SPACES)
    buffers = [None, pa.py_buffer(offsets - offsets[0]), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _written_list(cell: bytes) -> list[bytes] | None:
    """The items of a list as JSON, Python or NumPy writes it, if it is one. A null is empty."""
    if not (cell.startswith(b"[") and cell.endswith(b"]")):
        return None
    written = cell.decode(errors="surrogateescape")
    if _PRINTED_ARRAY.fullmatch(written):
        items = _PRINTED_ITEM.findall(written)
        return [item.strip("'").encode(errors="surrogateescape") for item in items]
    for text in (written, written.replace("'", '"')):
        if "None" in text or "nan" in text:
            text = _STRING_OR_NULL.sub(lambda match: match[1] or "null", text)
        try:
            items = json.loads(text, parse_int=str, parse_float=str)
            items = ["" if item is None or item != item else item for item in items]
            if all(isinstance(item, str) for item in items):
                return [item.encode(errors="surrogateescape") for item in items]
        except (ValueError, RecursionError):
            continue
    return None


def _ids(column: Column, words: pa.Array, where: str) -> np.ndarray:
    if not column.is_numeric:
        return column.ids_of_words(words.view(pa.binary()).to_pylist(), where)
    if column.id_format == "hex":
        return _hex_ids(words, column.table.rows, where)
    try:
        words.validate(full=True)
        ids = Cells(words, "id", lambda _: where, DecimalMark()).integers()
    except (BadInput, pa.ArrowInvalid) as error:
        cause = error if isinstance(error, BadInput) else f"{where}: its bytes are no number."
        raise BadInput(f"{cause} For other ids, pass --id-format hex, hash or key.") from None
    return checked_ids(ids, column.table, where)


def _hex_ids(words: pa.Array, rows: int, where: str) -> np.ndarray:
    offsets, digits = offsets_of(words), text_bytes(words)
    longest = (offsets[1:] - offsets[:-1]).max(initial=0)
    size = 4 if longest <= 8 and rows < 1 << 32 else 8  # Of a number, in bytes.
    if longest <= 2 * size:
        if len(digits) < 2 * size * len(words):
            digits = text_bytes(pc.ascii_lpad(words, 2 * size, "0"))
        with contextlib.suppress(binascii.Error):
            numbers = np.frombuffer(binascii.unhexlify(digits), f">u{size}").astype(f"u{size}")
            return remainders(numbers, rows).view(np.uint32 if size == 4 else np.int64)
    # Some have their own `0x`, or more than 64 bits.
    texts = [word.decode(errors="replace") for word in words.view(pa.binary()).to_pylist()]
    if not all(map(_HEX.fullmatch, texts)):
        raise BadInput(f"{where}: {texts[0][:40]!r} is not a hexadecimal id.")
    return np.array([int(text, 16) % rows for text in texts], np.int64)
