"""What embtool needs of a place that keeps bytes.

A `Store` has only operations that a bucket has too, or that a bucket can ignore. Nothing above
this package renames, links or appends.
"""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from embtool.storage.blobs import Blob, Costs, Upload

Key = PurePosixPath
Pieces = Iterable[tuple[int, bytes]]  # Parts of a file, each with its offset.


@dataclass(frozen=True)
class Info:
    """What a store knows of an object without reading it.

    kind: a stream, such as a pipe, can be read only once.
    modified: in nanoseconds. Every machine that sees the object sees the same time.
    tag: it differs once the object has been changed or replaced.
    """

    kind: Literal["file", "folder", "stream"]
    size: int = 0
    modified: int = 0
    tag: str = ""


class Store(ABC):
    """A place that keeps objects by key. A folder is the keys that start with its own.

    Callers use it through `Location`. The methods with a body need one only in some stores.

    is_remote: it is a bucket. Every request takes a while, and nothing can be renamed.
    """

    costs = Costs()
    is_remote = False

    @abstractmethod
    def stat(self, key: Key) -> Info | None: ...

    @abstractmethod
    def names(self, key: Key) -> list[str]:
        """The sorted names directly in a folder. There are none if it is no folder."""

    @abstractmethod
    def walk(self, key: Key) -> Iterator[tuple[Key, Info]]:
        """Every file at or under the key, in a fixed order."""

    @abstractmethod
    def open(self, key: Key, size: int, tag: str | None) -> Blob:
        """With a `tag`, any read raises `SourceChanged` once the object has another."""

    @abstractmethod
    def get(self, key: Key, most: int | None) -> bytes:
        """A small object or its start, in one request, so never a mix of two `put`s."""

    @abstractmethod
    def create(self, key: Key, size: int, pieces: Pieces) -> Upload:
        """Begin an object that does not exist, with some known parts. A `size` of 0 is unknown."""

    @abstractmethod
    def put(self, key: Key, data: bytes, *, if_absent: bool) -> None:
        """Write a small object in one step. With `if_absent`, raise FileExistsError if it exists.

        After any other error, only reading it back can tell whether it was written.
        """

    @abstractmethod
    def delete(self, key: Key) -> None:
        """Remove all that is at or under the key, as far as possible. This never fails."""

    @abstractmethod
    def lock(self, key: Key, wait: float) -> AbstractContextManager[None]:
        """Take turns at a folder, which need not exist. Raises `Conflict` after `wait` seconds."""

    @abstractmethod
    def is_locked(self, key: Key) -> bool: ...

    @abstractmethod
    def staging(self, key: Key, token: str) -> Key:
        """Where the writer with this token writes an output until it is published."""

    @abstractmethod
    def publishing(
        self, keys: Sequence[Key], token: str, force: bool, marks: Sequence[Key]
    ) -> AbstractContextManager[None]:
        """Publish outputs if the body succeeds, the first one last. Otherwise leave no trace.

        With `force` they replace what was there at the start, but nothing that appeared since.
        A store that cannot rename removes the `marks` first, and completes them last, in order.
        """

    def is_unfinished(self, keys: Sequence[Key], marks: Sequence[Key]) -> bool:
        """Whether what lies at these outputs was left by a writer that did not publish it."""
        return False

    def keep(self, key: Key) -> None:  # noqa: B027
        """Count an object that an earlier attempt finished as part of what is being published."""

    def describe(self, key: Key) -> str:
        """The key as a user writes it."""
        return str(key)

    def sync(self, key: Key) -> str | None:
        """Complete an object, or the names in a folder, so that they survive a power loss.

        A bucket returns the object's tag, the first time.
        """
        return None

    def writing(self, key: Key) -> AbstractContextManager[None]:
        """Entered while much may be written at or under the key. Nothing is durable for that."""
        return nullcontext()

    def stat_files(self, keys: Sequence[Key]) -> list[Info | None]:
        """`stat` for many keys that are expected to be files."""
        return [self.stat(key) for key in keys]

    def entries(self, key: Key) -> Mapping[str, Info | None]:
        """What `names` lists, each with what `stat` would give."""
        return {name: self.stat(key / name) for name in self.names(key)}

    def walk_after(self, key: Key, after: str) -> Iterator[tuple[Key, Info]]:
        return (found for found in self.walk(key) if found[0].relative_to(key).parts[0] > after)

    def names_after(self, key: Key, after: str) -> list[str]:
        return [name for name in self.names(key) if name > after]

    def copy(self, source: Key, key: Key) -> None:
        """Copy an object without reading it. Raises OSError where that cannot be done."""
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP), self.describe(key))

    def delete_file(self, key: Key) -> None:
        """`delete` for what is known to be no folder, which saves a bucket the listing."""
        self.delete(key)

    def make_folder(self, key: Key) -> None:  # noqa: B027
        """Make a folder exist while it is still empty."""

    def check_space(self, key: Key, needed: int) -> None:  # noqa: B027
        """Raise `SystemFailure` unless there is room for so many bytes."""

    def resolve(self, key: Key) -> Key:
        """The one name of an object that may have several."""
        return key
