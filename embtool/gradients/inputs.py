"""Opening gradients, whatever holds them. A file's form is told by its content."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from embtool.containers.arrays import StoredArray, array_in_memory
from embtool.engine.group import ALONE
from embtool.errors import BadInput
from embtool.formats.catalog import open_arrays
from embtool.gradients.arrays import array_steps
from embtool.gradients.records import record_steps
from embtool.gradients.steps import Addressees, InputStep, Step
from embtool.gradients.text import csv_pieces, json_pieces
from embtool.storage.inputs import Input, check_exists, locate, open_input
from embtool.storage.interface import Location
from embtool.storage.text import text_head
from embtool.tables.dtypes import is_number, raw_bytes

Gradients = str | os.PathLike[str] | Mapping[str, ArrayLike]
_PARQUET, _ARROW_FILE, _ARROW_STREAM = _COLUMNAR = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def read_steps(inputs: Iterable[Gradients | Location], to: Addressees) -> Iterator[InputStep]:
    """The steps of each file, or of each mapping with a file's keys, in the order given."""
    for item in inputs if isinstance(inputs, Sequence) else ():
        if not isinstance(item, Mapping):
            check_exists(locate(item))  # Now, not after hours of work on the files before it.
    for number, item in enumerate(inputs, 1):
        if isinstance(item, Mapping):
            where = f"gradients {number}"
            arrays = arrays_in_memory(item, where)
            shared_as = _digest(item) if to.group.size > 1 else where
            steps = array_steps(arrays, where, to, fleeting=True)
        elif not (path := locate(item).pinned()).is_stream() and _holds_arrays(path):
            (_, info), *_ = path.walk()
            steps, shared_as = _steps_of(path, to), f"{info.size} {info.modified}"
        elif to.group.is_chief:
            steps, shared_as = _steps_of(path, replace(to, group=ALONE)), ""
        else:
            continue
        yield from (InputStep(step, shared_as) for step in steps)


def _digest(arrays: Mapping[str, ArrayLike]) -> str:
    digest = xxhash.xxh3_64()
    for key, item in arrays.items():
        values = np.ascontiguousarray(item)
        digest.update(repr((key, values.shape, values.dtype)).encode())
        if is_number(values.dtype):  # Any other is refused when it is read.
            digest.update(raw_bytes(values))
    return digest.hexdigest()


def _holds_arrays(path: Location) -> bool:
    with open_input(path) as stream:
        return is_binary(stream) and not stream.head.startswith(_COLUMNAR)


def _steps_of(path: Location, to: Addressees) -> Iterator[Step]:
    with open_input(path) as stream:
        yield from _file_steps(path, stream, to)


def arrays_in_memory(arrays: Mapping[str, ArrayLike], where: str) -> dict[str, StoredArray]:
    try:
        return {key: array_in_memory(np.asarray(values)) for key, values in arrays.items()}
    except ValueError:
        raise BadInput(f"{where}: the rows of an array differ in length.") from None


def _file_steps(path: Location, stream: Input, to: Addressees) -> Iterator[Step]:
    name, text = stream.name, text_head(stream).lstrip()
    if not stream.head:
        raise BadInput(f"{name} is empty.")
    if stream.head.startswith(_COLUMNAR):
        yield from _column_steps(path, stream, to)
    elif is_binary(stream):
        arrays = dict(open_arrays(file := stream.as_file()))
        if stream.head.startswith(np.lib.format.MAGIC_PREFIX):
            arrays = {"grads": arrays[file.key.stem]}  # A lone array is a dense gradient.
        yield from array_steps(arrays, name, to, fleeting=file != path)
    elif text.startswith("["):
        raise BadInput(f"{name} is one JSON list, not an object a line. Convert it: jq -c '.[]'")
    else:
        pieces = json_pieces if text.startswith("{") or '\n{"' in text else csv_pieces
        yield from record_steps(pieces(stream, to), name, to)


def _column_steps(path: Location, stream: Input, to: Addressees) -> Iterator[Step]:
    from embtool.gradients import columns

    if stream.head.startswith(_ARROW_STREAM):
        for pieces in columns.arrow_streams(stream, to):
            yield from record_steps(pieces, stream.name, to)
        return
    read = columns.parquet_pieces if stream.head.startswith(_PARQUET) else columns.arrow_file_pieces
    yield from record_steps(read(stream.as_file(), stream.name, to), stream.name, to)


def is_binary(stream: Input) -> bool:
    return "\0" in text_head(stream)
