"""Outputs: files and directories that appear whole or not at all."""

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

from embtool.errors import BadInput
from embtool.storage.blobs import Bytes, appender
from embtool.storage.inputs import locate
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.storage.scratch import ScratchStore
from embtool.storage.staging import already_exists


def new_token() -> str:
    """What tells one writer's files from any other's."""
    return secrets.token_hex(8)


class Output:
    """A file, or with `is_folder` a directory, that the writer with `token` is to publish.

    Write to `staging`, or to `stream()`, inside `with publishing(...)`. `-` is stdout. A symbolic
    link stays, and what it points at is written. Only an output that `is_set` may replace a set.

    marks: on the first output, the staged files by which a reader takes the whole for finished.
        In a bucket they come last: the deepest first, and otherwise in this order. A file is
        its own mark unless told otherwise.
    """

    def __init__(
        self, location: Location, token: str, *, is_folder: bool = False, is_set: bool = False
    ) -> None:
        self.token = token
        self.is_set = is_set
        self.is_folder = is_folder
        self.is_stdout = location.is_standard_stream
        real = location.resolved()
        is_own_name = bool(location.name) and real == location.parent.resolved() / location.name
        self.location = location if is_own_name or location.is_stream() else real
        if self.is_stdout:
            self.staging = Location(ScratchStore(), Key("stdout"))
        elif not self.location.name:
            raise BadInput(f"{location} holds the working directory. Name a new directory.")
        else:
            self.staging = location.at(location.store.staging(self.location.key, token))
        self.marks: Sequence[Location] = () if is_folder else (self.staging,)

    def check_free(self, may_replace: Callable[[], bool]) -> None:
        """Refuse to write over anything unless `may_replace()`, and to put a file over a folder."""
        location = self.location
        if self.is_stdout or (info := location.stat()) is None:
            return
        if info.kind == "folder" and not self.is_folder:
            raise BadInput(
                f"{location} is a directory, but this output is one file. Name a file in it."
            )
        if info.kind == "file" and self.is_set and location.store.is_remote:
            raise BadInput(
                f"{location} exists and is not a table set. Name a new or empty directory."
            )
        if location.store.is_remote and len(location.key.parts) == 2 and location.names():
            raise BadInput(f"{location} is a whole bucket, and not empty. Name a folder in it.")
        if (info.kind == "file" or location.names()) and not may_replace():
            raise already_exists(location)

    def stream(self) -> BinaryIO:
        """A stream for a single file that is written front to back."""
        if self.is_stdout:
            return appender(lambda _, data: _write_to_stdout(data))
        return self.staging.create().writer()


def is_unfinished(outputs: Sequence[Output]) -> bool:
    """Whether an interrupted command left files at these outputs, which need no `--force`."""
    keys = [output.location.key for output in outputs]
    return outputs[0].location.store.is_unfinished(keys, [mark.key for mark in outputs[0].marks])


def check_places(outputs: Iterable[Output], inputs: Iterable[Location]) -> None:
    """Refuse to write over or into an input, the working directory or a device."""
    sources = {source.resolved(): source for source in inputs}
    holders = {folder: source for source in sources.values() for folder in source.lineage()}
    working = locate(".").lineage()
    for location in (output.location for output in outputs if not output.is_stdout):
        real, *folders = location.lineage()
        for source in (holders.get(real), *map(sources.get, folders)):
            if source is not None:
                raise BadInput(f"{location} overlaps its source, {source}. Write elsewhere.")
        if real in working:
            raise BadInput(f"{location} holds the working directory. Name a new directory.")
        if location.is_stream():
            raise BadInput(f"{location} is a device or a pipe. Write to - and redirect that.")


@contextlib.contextmanager
def publishing(outputs: Sequence[Output], force: bool) -> Iterator[None]:
    """Publish the outputs if the body succeeds, the first one last; leave no trace if it fails."""
    first = outputs[0]
    if first.is_set and first.location.store.is_remote:
        yield  # It is written in place, and its commit publishes it.
        return
    if not first.is_stdout:
        keys, marks = [item.location.key for item in outputs], [mark.key for mark in first.marks]
        with first.location.store.publishing(keys, first.token, force, marks):
            yield
        return
    yield
    if first.staging.exists():  # It was not written in order, so it has waited in scratch.
        blob = first.staging.open()
        for chunk in blob.chunks(0, blob.size):
            _write_to_stdout(chunk)
    sys.stdout.buffer.flush()


def _write_to_stdout(data: Bytes) -> None:
    rest = memoryview(data)
    while len(rest):  # An unbuffered stdout may take only a part.
        rest = rest[sys.stdout.buffer.write(rest) :]
