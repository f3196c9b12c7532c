"""A record of finished writes, so that an interrupted job can skip them when it runs again.

Nothing in it is trusted: work counts as done only if the bytes that it wrote are still there.
"""

import contextlib
import functools
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from embtool.errors import BrokenSource
from embtool.storage import fs
from embtool.storage.blobs import Blob, Bytes
from embtool.storage.interface import Key
from embtool.storage.local import LocalFile, noting_writes
from embtool.storage.location import Location
from embtool.storage.threads import concurrently

Extent = tuple[str, int, int, int]  # The file's name in the journal, an offset, a size, a hash.


def hidden_beside(output: Location, ending: str) -> Location:
    """A place for an output's working files. All of them start alike, whatever their `ending`."""
    digest = xxhash.xxh3_64_hexdigest(os.fsencode(output.name))
    return output.parent.resolved() / f".{digest}.{ending}"


class Journal:
    """One process's record of a job. Its `folder` is the same in every attempt at that job.

    The folder also has a second name for each file being written, so that those outlive the
    clean-up after a dead attempt.

    job: a hash of all that decides which bytes are written.
    token: what tells this attempt's paths from another's.
    """

    def __init__(self, folder: Location, job: str, token: str, rank: int) -> None:
        self.folder = folder
        self._folder = Path(folder.key)  # For a job on a disk.
        self.job = job
        self.token = token
        self._log = LocalFile(self._folder / f"{rank}.log", writable=True)
        self._log_size = 0
        self._lock = threading.Lock()
        self._files: dict[str, Blob] = {}
        self._earlier: dict[str, tuple[int, int]] = {}  # Where the log has each piece of work.
        self._is_kept = False

    def _name(self, path: Path) -> str:
        return xxhash.xxh3_128_hexdigest(
            os.fsencode(path.absolute()).replace(self.token.encode(), b"")
        )

    def bytes_held(self) -> int:
        """The disk space that an earlier attempt has filled already."""
        if self.folder.store.costs.part_bytes:
            return 0
        return sum(path.stat().st_blocks * 512 for path in self._folder.glob("*"))

    @contextlib.contextmanager
    def _noting(self) -> Iterator[list[Extent]]:
        extents: list[Extent] = []
        name_of = functools.cache(self._name)

        def note(path: Path, offset: int, data: Bytes) -> None:
            extents.append((name_of(path), offset, len(data), xxhash.xxh3_64_intdigest(data)))

        with noting_writes(note):
            yield extents

    @contextlib.contextmanager
    def creating(self, files: Callable[[], Iterable[Location]]) -> Iterator[None]:
        """Make the `files()` inside. Each then gives way to an earlier attempt's, if fit."""
        with self._noting() as extents:
            yield
        frames: dict[str, list[Extent]] = {}
        for extent in extents:
            frames.setdefault(extent[0], []).append(extent)
        fs.make_directories(self._folder)
        paths = (Path(file.key) for file in files())
        if all(self._adopt(path, frames.get(self._name(path), [])) for path in paths):
            self._open_log()

    def _adopt(self, path: Path, frame: list[Extent]) -> bool:
        name = self._name(path)
        kept, self._files[name] = self._folder / name, LocalFile(self._folder / name)
        if kept.exists() and kept.stat().st_size == path.stat().st_size and self._intact(frame):
            fs.unlink(path)
            fs.link(kept, path)
            return True
        fs.discard(kept)
        self._files[name] = LocalFile(kept)
        try:
            fs.link(path, kept)
        except OSError:  # Without hard links the job still runs, but cannot be resumed.
            return False
        return True

    def _open_log(self) -> None:
        if not self._log.path.exists():
            fs.write_file(self._log.path, b"")
        with self._log.path.open("rb") as log:
            for line in log:
                work = line.partition(b"\t")[0].decode(errors="replace")
                self._earlier[work] = self._log_size, len(line)
                self._log_size += len(line)
        self._is_kept = True

    def _intact(self, extents: Iterable[Extent]) -> bool:
        for name, offset, size, expected in extents:
            digest = xxhash.xxh3_64()
            for chunk in self._files[name].chunks(offset, size):
                digest.update(chunk)
            if digest.intdigest() != expected:
                return False
        return True

    def has_finished(self, work: str) -> bool:
        if work not in self._earlier:
            return False
        _, _, record = self._log.read(*self._earlier[work]).partition(b"\t")
        digest, _, extents = bytes(record).rstrip().partition(b"\t")
        if digest.decode(errors="replace") != _line_hash(work, extents):  # Torn by the crash.
            return False
        try:
            return self._intact(json.loads(extents))
        except (KeyError, BrokenSource):
            return False

    @contextlib.contextmanager
    def doing(self, work: str) -> Iterator[None]:
        """Record what this thread writes inside as `work`."""
        if not self._is_kept:
            yield
            return
        with self._noting() as extents:
            yield
        record = json.dumps(extents).encode()
        line = b"\n%s\t%s\t%s" % (work.encode(), _line_hash(work, record).encode(), record)
        with self._lock, self._log as descriptor:
            fs.write_all(descriptor, line, self._log_size)
            self._log_size += len(line)


class FinishedFiles:
    """A journal of whole files, where they are written front to back. It needs no hard links.

    An earlier attempt's file is kept only if it still has the tag with which it was completed.
    """

    def __init__(self, journal: Journal) -> None:
        self._folder, self._token = journal.folder, journal.token
        self._costs = self._folder.store.costs
        self.kept: list[Location] = []
        self._earlier: dict[str, list[tuple[Location, str]]] = {}
        names = self._folder.names()
        self.has_records = bool(names)  # As far as this process knows.
        for record in concurrently(self._costs, self._read, names):
            for name, key, tag in record:
                self._earlier.setdefault(name, []).append((self._folder.at(Key(key)), tag))

    def _read(self, name: str) -> list[tuple[str, str, str]]:
        with contextlib.suppress(ValueError, FileNotFoundError):
            digest, _, record = (self._folder / name).get().partition(b"\t")
            if digest == _line_hash("", record).encode():
                return json.loads(record)
        return []

    def _name(self, path: Location) -> str:
        return str(path.key).replace(self._token, "")

    def record(self, tags: Mapping[Location, str | None]) -> None:
        files = [(self._name(path), str(path.key), tag) for path, tag in tags.items() if tag]
        record = json.dumps(files).encode()
        line = b"%s\t%s" % (_line_hash("", record).encode(), record)
        self.has_records = True
        (self._folder / f"{secrets.token_hex(8)}.log").put(line)

    def _adopt(self, path: Location) -> bool:
        for file, tag in self._earlier[self._name(path)]:
            if (info := file.stat()) and info.tag == tag:
                with contextlib.suppress(OSError):  # S3 copies at most 5 GB.
                    if file != path:  # A set's attempts never share a name.
                        file.copy_to(path)
                    return True
        return False

    def keep(self, paths: Sequence[Location]) -> bool:
        """Put finished files in place of all these uploads. If false, they must be written."""
        if not paths or any(self._name(path) not in self._earlier for path in paths):
            return False
        if not all(concurrently(self._costs, self._adopt, paths)):
            return False
        for path in paths:
            path.keep()
        self.kept += paths
        return True


def _line_hash(work: str, extents: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(work.encode() + extents)
