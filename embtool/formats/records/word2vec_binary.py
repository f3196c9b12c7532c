"""word2vec's binary form: a line `ROWS DIM`, then each key, a space and its float32 values."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np

from embtool.engine.source import Source
from embtool.errors import BrokenSource
from embtool.formats.interface import Destination, Format, Hints
from embtool.formats.records import spaced
from embtool.formats.records.decoding import Decoded, check_dim
from embtool.formats.records.encoding import with_gzip
from embtool.storage.inputs import open_input, unzipped
from embtool.storage.interface import CHUNK_BYTES, Location
from embtool.tables.bounds import MAX_LINE_LENGTH
from embtool.tables.table import PARAMETERS

_HEADER = re.compile(rb"([0-9]{1,18}) ([0-9]{1,18}) ?\r?\n")
_CONTROL = re.compile("[\0-\x1f]")
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
_VALUE = np.dtype("<f4")


def _recognises(path: Location, head: bytes) -> bool:
    """The text form has the same header, so the first row tells them apart."""
    head = unzipped(head)
    if not (header := _HEADER.match(head)):
        return False
    body = head[header.end() :].lstrip().decode(errors="replace")
    line = body.partition("\n")[0].rstrip()
    if spaced.value_count(line) >= min(2, int(header[2])):
        return False
    return _NOT_TEXT.search(body.partition(" ")[2][:-3]) is not None or path.key.suffix == ".bin"


def check_count(path: Location, claimed: int, found: int) -> None:
    if claimed != found:
        hint = " Is it cut short?" if found < claimed else ""
        raise BrokenSource(f"{path}: its header says {claimed} rows, but it holds {found}.{hint}")


def _read(path: Location, hints: Hints) -> Source:
    decoded = Decoded(str(path), "row")
    with open_input(path) as stream:
        file = stream.buffered()
        header = _HEADER.match(file.readline())
        assert header is not None
        rows, dim = map(int, header.groups())
        check_dim(dim, str(path))
        for keys, data in _batches(file, dim, rows, path):
            places = np.arange(len(decoded), len(decoded) + len(keys)) + 1
            values = np.frombuffer(data, _VALUE).reshape(-1, dim)
            decoded.add(places, {PARAMETERS: values}, keys)
    check_count(path, rows, len(decoded))
    return decoded.source(path, FORMAT.name)


def _batches(
    file: BinaryIO, dim: int, rows: int, path: Location
) -> Iterator[tuple[list[str], bytes]]:
    size, rest, count = dim * _VALUE.itemsize, b"", 0
    while chunk := file.read(CHUNK_BYTES):
        data, start, values = rest + chunk, 0, []
        keys: list[str] = []
        while 0 <= (space := data.find(b" ", start)) < len(data) - size:
            key = data[start:space].removeprefix(b"\n").decode(errors="surrogateescape")
            if not key.isprintable() and not _is_key(key):
                raise BrokenSource(
                    f"{path}, row {count + len(keys) + 1}: {key[:20]!r} is not a key in UTF-8. Do "
                    f"the rows have {dim} values, as its header says, and keys without spaces?"
                )
            start = space + 1 + size
            keys.append(key)
            values.append(data[space + 1 : start])
        rest, count = data[start:], count + len(keys)
        if len(rest) > MAX_LINE_LENGTH + size:
            break
        if keys:
            yield keys, b"".join(values)
    if rest.strip(b"\r\n"):
        raise BrokenSource(
            f"{path}: its header says {rows} rows of {dim} values, but it holds {count} such rows "
            "and part of another. Is it cut short?"
        )


def _is_key(text: str) -> bool:
    return not _CONTROL.search(text) and text.encode(errors="replace").decode() == text


class Writer(spaced.SpacedWriter):
    format = "word2vec-binary"

    def __init__(self, source: Source, destination: Destination) -> None:
        super().__init__(source, destination)
        self.nbytes = self.spec.rows * (self.spec.dim + 2) * _VALUE.itemsize

    def write_header(self) -> None:
        self.stream.write(b"%d %d\n" % (self.spec.rows, self.spec.dim))

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        for key in keys or ():
            if " " in key or _CONTROL.search(key):
                raise self.refuse_key(key, "which has a space or a control character")
        labels = (f"{label} ".encode() for label in keys or ids)
        rows = map(np.ndarray.tobytes, arrays[PARAMETERS].astype(_VALUE))
        parts = zip(labels, rows, itertools.repeat(b"\n"))
        self.stream.write(b"".join(itertools.chain.from_iterable(parts)))


FORMAT = Format(
    "word2vec-binary", _recognises, _read, Writer, with_gzip(".bin"), specificity=-1, has_keys=True
)
