"""Outputs outside a table set: written under a temporary name, synced, then renamed."""

import contextlib
import errno
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

from embtool.core.errors import BadInput
from embtool.storage import fs
from embtool.storage.files import Appender, File
from embtool.storage.staging import Stage, Staged

STANDARD_STREAM = "-"


def check_local(path: Path) -> None:
    if re.match(r"(gs|s3|https?|hdfs):/", str(path)):
        raise BadInput(
            f"{path} is a URL, but embtool takes local paths only. Mount it, or copy it."
        )


class Output:
    """A file or directory that appears at `path` whole or not at all. `-` is stdout.

    Write to `staging`, or to `stream()`, inside `with publishing([output])`.
    """

    def __init__(self, path: Path, force: bool, token: str | None = None) -> None:
        self.is_stdout = str(path) == STANDARD_STREAM
        self.path = Path(os.path.abspath(path)) if path.name in ("", "..") else path
        self.force = force
        folder = Path(tempfile.gettempdir()) if self.is_stdout else self.path.parent
        self._staged = Staged(folder / self.path.name, token or secrets.token_hex(8))
        self.staging = self._staged.partial

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse to write over or into an input, or over anything without `force`."""
        if self.is_stdout:
            return
        check_local(self.path)
        target = self.path.resolve()
        for source in inputs:
            resolved = source.resolve()
            if resolved.is_relative_to(target) or target.is_relative_to(resolved):
                raise BadInput(f"{self.path} overlaps its source, {source}. Write elsewhere.")
        if Path.cwd().is_relative_to(target):
            raise BadInput(f"{self.path} holds the working directory. Name a new directory.")
        if self.path.exists() and not (self.path.is_file() or self.path.is_dir()):
            raise BadInput(f"{self.path} is a device or a pipe. Write to - and redirect that.")
        self._check_free()

    def _taken(self) -> bool:
        is_folder = self.path.is_dir() and not self.path.is_symlink()
        return any(self.path.iterdir()) if is_folder else os.path.lexists(self.path)

    def _check_free(self) -> None:
        if not (self.is_stdout or self.force) and self._taken():
            raise BadInput(f"{self.path} already exists. Pass --force to replace it.")

    def stream(self) -> BinaryIO:
        """A stream for a single file that is written front to back."""
        if self.is_stdout:
            return cast(BinaryIO, Appender(lambda _, data: _write_to_stdout(data)))
        file = File(self.staging, writable=True)
        file.create(0)
        return cast(BinaryIO, Appender(file.write))

    def _send_to_stdout(self) -> None:
        if self.staging.exists():
            for chunk in File(self.staging).chunks(0, self.staging.stat().st_size):
                _write_to_stdout(memoryview(chunk))
        sys.stdout.buffer.flush()


@contextlib.contextmanager
def publishing(outputs: Sequence[Output]) -> Iterator[None]:
    """Publish the outputs if the body succeeds; leave no trace if it fails.

    What a killed writer of the same outputs left behind is cleared up first.
    """
    made: list[Path] = []
    stage, first = Stage([output._staged for output in outputs]), outputs[0]
    try:
        for folder in stage.folders:
            made += _make_parent(folder)
        with contextlib.nullcontext() if first.is_stdout else stage.occupied():
            for output in outputs:
                output._check_free()
            yield
            for output in outputs:
                output._check_free()
            if first.is_stdout:
                first._send_to_stdout()
            else:
                stage.publish()
        made = []
    finally:
        if first.is_stdout:
            fs.discard(first.staging)
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                fs.rmdir(folder)


def _write_to_stdout(data: memoryview) -> None:
    while len(data):  # An unbuffered stdout may take only a part.
        data = data[sys.stdout.buffer.write(data) :]


def _make_parent(folder: Path) -> list[Path]:
    try:
        return fs.make_directories(folder)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTDIR):
            raise BadInput(f"cannot write into {folder}: it is not a directory.") from None
        raise
