"""The rest of a checkpoint: every file but those of its tables, byte for byte.

There may be very many small files, so they travel as one blob and an index.
"""

import bisect
import itertools
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from embtool.engine.source import Extras
from embtool.formats.checkpoints.orbax.checkpoint import LeafJson
from embtool.formats.checkpoints.orbax.folders import Files, check_path
from embtool.formats.checkpoints.orbax.textproto import Message
from embtool.rows.readers import FileRows, MemoryRows, OffsetRows, RowReader
from embtool.tables.table import RowType

FORMAT_NAME = "orbax"
NOTE_FILE = "_embtool.json"  # What Orbax and the spec have no place for. Trainers ignore it.
_BYTE = RowType(np.dtype(np.uint8), ())


@dataclass(frozen=True)
class About:
    """Where the tables were in their checkpoint, and what its step was called.

    number: that of the step's directory, saved when the furthest table had taken `steps`.
    home: the node of the tree that holds the first stack.
    taken: the paths of the leaves that were tables or slots.
    spec_path, spec: the spec's file, and its fields other than the stacks.
    """

    number: int = 0
    steps: int = 0
    prefix: str = ""
    digits: int = 1
    home: LeafJson | None = None
    taken: list[str] = field(default_factory=list)
    spec_path: str | None = None
    spec: Message = field(default_factory=dict)

    def step_at(self, steps: int) -> int:
        return max(0, self.number + steps - self.steps)


def pack(about: About, files: Files) -> Extras:
    index = json.dumps({path: extent.size for path, extent in files.items()}).encode()
    blobs = {"index": bytes_reader(index), "files": _Joined(files)}
    return Extras(FORMAT_NAME, asdict(about), blobs)


def unpack(extras: Extras) -> tuple[About, dict[str, RowReader]]:
    sizes = json_of(extras.blobs["index"])
    starts = itertools.accumulate(sizes.values(), initial=0)
    files: dict[str, RowReader] = {}
    for (path, size), start in zip(sizes.items(), starts, strict=False):
        check_path(path, "the rest of the checkpoint")
        files[path] = OffsetRows(extras.blobs["files"], start, size)
    return About(**extras.about), files


def bytes_reader(data: bytes) -> RowReader:
    return MemoryRows(np.frombuffer(data, np.uint8))


def json_reader(value: object) -> RowReader:
    return bytes_reader(json.dumps(value).encode())


def json_of(reader: RowReader) -> Any:
    return json.loads(reader.slice(0, reader.rows).tobytes())


class _Joined(RowReader):
    def __init__(self, files: Files) -> None:
        self._parts = [FileRows(item, 0, item.size, _BYTE) for item in files.values()]
        self._starts = list(itertools.accumulate((part.rows for part in self._parts), initial=0))
        super().__init__(self._starts[-1], _BYTE)

    def read(self, start: int, out: np.ndarray) -> None:
        while len(out):
            index = bisect.bisect_right(self._starts, start) - 1
            count = self._starts[index + 1] - start
            self._parts[index].read(start - self._starts[index], out[:count])
            start, out = start + count, out[count:]
