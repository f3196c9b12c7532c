"""How embtool names an object or a folder in a store, and reads it as one version."""

import errno
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from embtool.storage.blobs import Blob, Upload
from embtool.storage.interface import Info, Key, Pieces, Store

STANDARD_STREAM = "-"
_WILDCARD = re.compile(r"[*?[]")


class Pins(dict[Key, Info]):
    """Each file as it was first opened.

    In a bucket it also keeps all that was looked up or listed, so that nothing is asked twice.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Key, Info | None] = {}
        self._listed: dict[Key, Mapping[str, Info | None]] = {}
        self._walked: dict[Key, list[tuple[Key, Info]]] = {}

    def stat(self, store: Store, key: Key) -> Info | None:
        if key not in self._seen:
            listed = self._listed.get(key.parent)
            self._seen[key] = listed.get(key.name) if listed else store.stat(key)
        return self._seen[key]

    def names(self, store: Store, key: Key) -> list[str]:
        if key not in self._listed:
            known = self._listed.get(key.parent, {}).get(key.name) or self._seen.get(key)
            self._listed[key] = {} if known and known.kind == "file" else store.entries(key)
        return list(self._listed[key])

    def walk(self, store: Store, key: Key) -> list[tuple[Key, Info]]:
        if (info := self._seen.get(key)) and info.kind == "file":
            return [(key, info)]
        if key not in self._walked:
            self._walked[key] = list(store.walk(key))
            self._seen = dict(self._walked[key]) | self._seen
        return self._walked[key]


@dataclass(frozen=True)
class Location:
    """An object or a folder in a store, which need not exist. `inputs.locate` parses one.

    pins: for a pinned location, and all that are reached from it, each file as first opened.
    """

    store: Store
    key: Key
    pins: Pins | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.store.describe(self.key)

    def __truediv__(self, name: str) -> "Location":
        return self.at(self.key / name)

    def at(self, key: Key) -> "Location":
        return Location(self.store, key, self.pins)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "Location":
        return self.at(self.key.parent)

    @property
    def scheme(self) -> str:
        """`gs` or `s3` in a bucket, and otherwise empty."""
        return self.key.parts[0].removesuffix(":") if self.store.is_remote else ""

    def for_result(self) -> Path | str:
        """A path, or a URL as text, since `Path` would drop one of its slashes."""
        return str(self) if self.store.is_remote else Path(self.key)

    @property
    def is_standard_stream(self) -> bool:
        return str(self.key) == STANDARD_STREAM

    def with_name(self, name: str) -> "Location":
        return self.at(self.key.with_name(name))

    def resolved(self) -> "Location":
        return self.at(self.store.resolve(self.key))

    def lineage(self) -> list["Location"]:
        """This location and the folders that hold it, innermost first, each by its one name."""
        real = self.resolved()
        return [real, *map(self.at, real.key.parents)]

    @property
    def _memory(self) -> Pins | None:
        return self.pins if self.store.is_remote else None

    def stat(self) -> Info | None:
        if self._memory is not None:
            return self._memory.stat(self.store, self.key)
        return self.store.stat(self.key)

    def exists(self) -> bool:
        return self.stat() is not None

    def is_file(self) -> bool:
        return (info := self.stat()) is not None and info.kind == "file"

    def is_folder(self) -> bool:
        return (info := self.stat()) is not None and info.kind == "folder"

    def is_stream(self) -> bool:
        """Whether it can be read only once, front to back."""
        info = None if self.store.is_remote else self.stat()
        return self.is_standard_stream or (info is not None and info.kind == "stream")

    def names(self, after: str = "") -> list[str]:
        """The sorted names in a folder. With `after`, a bucket lists only the later ones."""
        if after:
            return self.store.names_after(self.key, after)
        if self._memory is not None:
            return self._memory.names(self.store, self.key)
        return self.store.names(self.key)

    def walk(self, after: str = "") -> Iterator[tuple["Location", Info]]:
        """Every file at or under this location, or only under the names that follow `after`."""
        found: Iterable[tuple[Key, Info]]
        if after:
            found = self.store.walk_after(self.key, after)
        elif self._memory is not None:
            found = self._memory.walk(self.store, self.key)
        else:
            found = self.store.walk(self.key)
        for key, info in found:
            yield self.at(key), info

    def glob(self) -> list["Location"]:
        """What exists and matches this location, read as a shell's pattern. In sorted order."""
        found = [self.at(Key())]
        for part in self.key.parts:
            if not _WILDCARD.search(part):
                found = [folder / part for folder in found]
                continue
            found = [
                folder / name
                for folder in found
                for name in fnmatch.filter(folder.names(), part)
                if part.startswith(".") or not name.startswith(".")
            ]
        return [location for location in found if location.exists()]

    def pinned(self) -> "Location":
        """The same place, to be read as one version: a file that changes can no longer be read."""
        return self if self.pins is not None else replace(self, pins=Pins())

    def open(self) -> Blob:
        info = (self.pins and self.pins.get(self.key)) or self.stat()
        if info is None or info.kind == "folder":
            code = errno.EISDIR if info else errno.ENOENT
            raise OSError(code, os.strerror(code), str(self))
        if self.pins is None:
            return self.store.open(self.key, info.size, None)
        return self.store.open(self.key, info.size, self.pins.setdefault(self.key, info).tag)

    def get(self, most: int | None = None) -> bytes:
        return self.store.get(self.key, most)

    def create(self, size: int = 0, pieces: Pieces = ()) -> Upload:
        return self.store.create(self.key, size, pieces)

    def write(self, data: bytes) -> None:
        """Create a small file that is part of something larger, and is published with it."""
        self.create(len(data), [(0, data)])
        if self.store.is_remote:
            self.sync()

    def put(self, data: bytes, *, if_absent: bool = False) -> None:
        self.store.put(self.key, data, if_absent=if_absent)

    def copy_to(self, other: "Location") -> None:
        self.store.copy(self.key, other.key)

    def delete(self) -> None:
        self.store.delete(self.key)

    def delete_file(self) -> None:
        self.store.delete_file(self.key)

    def sync(self) -> str | None:
        return self.store.sync(self.key)

    def keep(self) -> None:
        self.store.keep(self.key)

    def check_space(self, needed: int) -> None:
        self.store.check_space(self.key, needed)
