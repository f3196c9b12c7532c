"""Writing a checkpoint front to back, as one zip archive or as the many of a distributed one."""

import contextlib
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, BinaryIO

from embtool.containers import pickles
from embtool.containers.pickles import Value
from embtool.engine.group import Group
from embtool.engine.sink import Sink
from embtool.errors import BadInput
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.checkpoints.torch import distributed, files
from embtool.formats.checkpoints.torch.distributed import METADATA, Piece
from embtool.formats.checkpoints.torch.tensors import Tensor
from embtool.formats.checkpoints.torch.trees import (
    Checkpoint,
    Item,
    entries_of,
    flattened,
    nested,
)
from embtool.formats.interface import Destination
from embtool.formats.metadata import parsing, reading_back
from embtool.rows.readers import RowReader
from embtool.storage.blobs import MemoryBlob, appender
from embtool.storage.location import Location
from embtool.storage.publishing import Output
from embtool.units import MIB

CHUNK_BYTES = 64 * MIB  # `dcp.load` holds each chunk whole, even to take one row of it.
_DATA_FILE = "__0_0.distcp"
_ALIGNMENT = 64  # For `torch.load(mmap=True)`.
_HEADER_BYTES = 30 + 20 + 4  # A local header with its zip64 field, and the head of the padding.
_ARCHIVE_BYTES = 1024  # Roughly, for all but the pickle and the storages.
_Members = Generator[tuple[IO[bytes], int], None, None]  # Streams, each with the size it awaits.


@dataclass(frozen=True)
class _Archive:
    """What `torch.save` makes of a value."""

    pickle: bytes
    tensors: Sequence[Tensor]

    def members(self, stream: BinaryIO) -> _Members:
        own = appender(lambda _, data: stream.write(data))  # Its offsets start at zero.
        with zipfile.ZipFile(own, "w") as archive:
            fixed = {files.PICKLE: self.pickle, "byteorder": b"little", "version": b"3\n"}
            for name, data in fixed.items():
                archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
            for number, tensor in enumerate(self.tensors):
                info = zipfile.ZipInfo(f"archive/{files.STORAGES}/{number}")
                padding = -(own.tell() + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT
                info.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
                with archive.open(info, "w", force_zip64=True) as member:
                    yield member, tensor.nbytes


class _ArchiveSink(StreamSink):
    """Writes the bytes of `tensors` into the members of archives, which hold them in order."""

    def __init__(
        self,
        output: Output,
        tensors: Sequence[Tensor],
        archives: Sequence[_Archive],
        members: Callable[[Callable[[BinaryIO], BinaryIO]], _Members],
    ) -> None:
        filled = (tensor for tensor in tensors if tensor.nbytes)
        super().__init__(output, {str(number): _rows(it) for number, it in enumerate(filled)})
        self.nbytes += sum(len(archive.pickle) + _ARCHIVE_BYTES for archive in archives)
        self._streams = contextlib.ExitStack()
        self._members = members(self._streams.enter_context)
        self._room = 0

    def begin(self, group: Group) -> None:
        self.stream = appender(lambda _, data: self._fill_members(data))

    def _fill_members(self, data: memoryview) -> None:
        while len(data):
            if not self._room:
                self._member, self._room = next(self._members)
            part, data = data[: self._room], data[self._room :]
            self._member.write(part)
            self._room -= len(part)

    def finish(self, group: Group) -> None:
        missing = self._room + sum(size for _, size in self._members)  # This ends the archives.
        assert not missing

    def abandon(self) -> None:
        # With the streams closed first, no archive gets the end that makes it look whole.
        self._streams.close()
        with contextlib.suppress(OSError, ValueError):
            self._members.close()


def _rows(tensor: Tensor) -> RowReader:
    """Whole rows, unless one alone would make a large block."""
    is_wide = not tensor.shape or tensor.nbytes // tensor.shape[0] > 8 * MIB
    return tensor.rows(len(tensor.shape) if is_wide else 1)


def _archive(value: Value) -> _Archive:
    archive = _Archive(*files.dump(value))
    pickles.load(MemoryBlob(archive.pickle, "it"))
    return archive


def save_file(checkpoint: Checkpoint, destination: Destination) -> Sink:
    output, tree = destination.file(), checkpoint.tree
    with reading_back(destination.path):
        if checkpoint.items:
            tree = nested(
                ((item.folder, *item.path) if item.folder else item.path, tree[key])
                for key, item in checkpoint.items.items()
            )
        archive = _archive(tree)

    def members(opened: Callable[[BinaryIO], BinaryIO]) -> _Members:
        yield from archive.members(opened(output.stream()))

    return _ArchiveSink(output, archive.tensors, [archive], members)


def save_distributed(checkpoint: Checkpoint, destination: Destination) -> Sink:
    """One data file in each folder, since `dcp.load` takes any chunks on any number of ranks."""
    output, tensors = destination.folder(), list[Tensor]()
    with parsing("the checkpoint"):
        folders = _by_folder(checkpoint)
    pieces: dict[str, list[tuple[Piece, _Archive]]] = {folder: [] for folder in folders}
    with reading_back(destination.path):
        for folder, values in folders.items():
            for item, value in values.items():
                own = [(piece, _archive(piece.value)) for piece in _pieces(item, value)]
                pieces[folder] += own
                tensors += [value] if isinstance(value, Tensor) else own[0][1].tensors

    def members(opened: Callable[[BinaryIO], BinaryIO]) -> _Members:
        for name, data in checkpoint.files.items():
            (output.staging / name).write(data)
        for folder, own in pieces.items():
            stream = opened((output.staging / folder / _DATA_FILE).create().writer())
            for piece, archive in own:
                start = stream.tell()
                yield from archive.members(stream)
                piece.extent = start, stream.tell() - start
            written = [piece for piece, _ in own]
            _mark(output, folder).write(
                distributed.metadata_for(folders[folder], written, _DATA_FILE)
            )

    # A reader knows a folder of checkpoints by that of the model, so it comes last.
    output.marks = [_mark(output, name) for name in sorted(folders, key=lambda it: it == "model")]
    archives = [archive for own in pieces.values() for _, archive in own]
    sink = _ArchiveSink(output, tensors, archives, members)
    sink.files = 2 * len(folders) + len(checkpoint.files)
    return sink


def _mark(output: Output, folder: str) -> Location:
    return output.staging / folder / METADATA


def _by_folder(checkpoint: Checkpoint) -> dict[str, dict[Item, Value]]:
    folders: dict[str, dict[Item, Value]] = {}
    for key, item in checkpoint.items.items():
        folders.setdefault(item.folder, {})[item] = checkpoint.tree[key]
    if folders:
        return folders
    if entries_of(checkpoint.tree) is None:
        raise BadInput("only a dictionary can be a Distributed Checkpoint. Write a .pt file.")
    values: dict[str, tuple[Item, Value]] = {}
    for path, value in flattened(checkpoint.tree):
        if (key := ".".join(map(str, path))) in values:
            raise BadInput(f"two values would have the key {key!r}. Write a .pt file.")
        values[key] = Item("", key, path), value
    return {"": dict(values.values())}


def _pieces(item: Item, value: Value) -> Iterator[Piece]:
    if not isinstance(value, Tensor):
        yield Piece(item, value)
    elif value.nbytes <= CHUNK_BYTES:
        yield Piece(item, value, first_row=0)
    else:
        rows, *rest = value.shape
        step = max(1, CHUNK_BYTES * rows // value.nbytes)
        for first in range(0, rows, step):
            # Only its shape is used. Its bytes come from the reader of the whole.
            chunk = Tensor(value.dtype, (min(step, rows - first), *rest), value.cut)
            yield Piece(item, chunk, first)
