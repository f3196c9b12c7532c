"""How the local store publishes: through hidden files beside each output, and renames."""

import contextlib
import fcntl
import itertools
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from embtool.errors import BadInput, Conflict, log
from embtool.storage import fs

_LONGEST_STEM = 200  # In bytes. A name may have 255.
_HIDDEN = re.compile(r"(\..+\.)([0-9a-f]{16})\.(?:partial|replaced|writing|ready)", re.DOTALL)


@dataclass(frozen=True)
class Staged:
    """One output of the writer with this token."""

    path: Path
    token: str

    @property
    def prefix(self) -> str:
        name = os.fsencode(self.path.name)
        return (
            f".{self.path.name if len(name) < _LONGEST_STEM else xxhash.xxh3_128_hexdigest(name)}."
        )

    def hidden(self, kind: str) -> Path:
        return self.path.with_name(f"{self.prefix}{self.token}.{kind}")

    @property
    def partial(self) -> Path:
        return self.hidden("partial")

    @property
    def replaced(self) -> Path:
        return self.hidden("replaced")


class Stage:
    """Outputs that are published together.

    Where one rename cannot do that, the first output is the first to go and the last to come,
    so that old and new files never pass for a whole. In between, a `ready` file tells the next
    writer that the new files are complete, and it finishes the job.
    """

    def __init__(self, outputs: Sequence[Staged], force: bool = False) -> None:
        self._outputs = outputs
        self._force = force
        self._occupants: dict[Path, tuple[int, int] | None] = {}
        self._first = outputs[0]
        self._lock = self._first.hidden("writing")
        self._ready = self._first.hidden("ready")
        self._unsynced = False
        self._folders = sorted({output.path.parent for output in outputs})

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        made: list[Path] = []
        try:
            for folder in self._folders:
                made += fs.make_directories(folder)
            with self._claimed():
                self._occupants = {item.path: _occupant(item.path) for item in self._outputs}
                for path, occupant in self._occupants.items():
                    if occupant and not self._force:
                        raise already_exists(path)
                yield
                self._publish()
            made = []
        finally:
            fs.remove_empty(reversed(made))

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Clear up after dead writers, and hold a lock that shows this one to be alive."""
        for token in self._other_tokens():
            with contextlib.suppress(OSError):
                Stage([replace(item, token=token) for item in self._outputs])._clear_if_dead()
        try:
            with fs.closing(fs.create(self._lock), self._lock) as descriptor:
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield
        finally:
            fs.discard(self._lock)
            if not (self._is_half_published() or self._unsynced):
                self._discard()

    def _publish(self) -> None:
        for output in self._outputs:
            fs.sync_tree(output.partial)
        # Where machines do not see each other's locks, a live writer can be taken for dead.
        if not self._lock.exists():
            raise Conflict(f"another command is writing {self._first.path}. Nothing was written.")
        for path, occupant in self._occupants.items():
            if _occupant(path) not in (None, occupant):
                raise appeared(path, self._force)
        if len(self._outputs) > 1 or not self._move_at_once():
            self._move_in_turn()

    def _move_at_once(self) -> bool:
        partial, path = self._first.partial, self._first.path
        if not self._is_to_replace(path):
            self._take_name(self._first)
        elif not (path.is_dir() or partial.is_dir()):  # A rename cannot replace a directory.
            fs.rename(partial, path)
        elif not fs.exchange(partial, path):
            return False
        self._unsynced = True  # The old output may go only once the new one is sure to stay.
        self._sync()
        self._unsynced = False
        return True

    def _move_in_turn(self) -> None:
        fs.write_file(self._ready, self._mark())
        fs.sync(self._ready)
        self._sync()
        try:
            self._move_in()
        except BaseException:
            self._unsynced = True
            with contextlib.suppress(OSError):
                self._move_back()
                self._unsynced = False
            raise

    def _move_in(self) -> None:
        first, rest = self._first, self._outputs[1:]
        if self._is_to_replace(first.path):
            fs.rename(first.path, first.replaced)
            self._sync()
        for output in rest:
            if os.path.lexists(output.partial):
                if self._is_to_replace(output.path):
                    fs.rename(output.path, output.replaced)
                self._take_name(output)
        self._sync()
        self._take_name(first)
        self._sync()

    def _is_to_replace(self, path: Path) -> bool:
        """A writer that finishes a dead one's work has noted no occupants, and replaces any."""
        return self._occupants.get(path, True) is not None and os.path.lexists(path)

    def _take_name(self, output: Staged) -> None:
        try:
            fs.rename_new(output.partial, output.path)
        except FileExistsError:
            raise appeared(output.path, self._force) from None

    def _move_back(self) -> None:
        for output in self._outputs:
            if not os.path.lexists(output.partial):
                fs.rename(output.path, output.partial)
                self._sync()
        for output in reversed(self._outputs):
            if os.path.lexists(output.replaced):
                fs.rename(output.replaced, output.path)
                self._sync()

    def _mark(self) -> bytes:
        names = "/".join(output.path.name for output in self._outputs)
        return xxhash.xxh3_64_hexdigest(os.fsencode(names)).encode()

    def _is_half_published(self) -> bool:
        if os.path.lexists(self._first.path) or not os.path.lexists(self._first.partial):
            return False
        moved = any(not os.path.lexists(output.partial) for output in self._outputs)
        return self._ready.exists() and (moved or os.path.lexists(self._first.replaced))

    def _other_tokens(self) -> list[str]:
        prefixes, tokens = {output.prefix for output in self._outputs}, set()
        for folder in self._folders:
            with contextlib.suppress(PermissionError):
                hidden = filter(None, map(_HIDDEN.fullmatch, os.listdir(folder)))
                tokens |= {found[2] for found in hidden if found[1] in prefixes}
        return sorted(tokens)

    def _clear_if_dead(self) -> None:
        """Raises OSError if the writer is alive, or if nobody can tell."""
        # Its outputs may only overlap these, and then its lock has another one's name.
        locks = (folder.glob(f".*.{self._first.token}.writing") for folder in self._folders)
        for path in itertools.chain(*locks):
            with path.open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fs.unlink(path)
        if self._is_half_published():
            if self._ready.read_bytes() != self._mark():
                log.warning(f"left {self._first.hidden('*')}, from a killed write of other files")
                return
            self._move_in()
            log.warning(f"completed {self._first.path}, which a killed command had written")
        self._sync()
        self._discard()

    def _sync(self) -> None:
        for folder in self._folders:
            fs.sync(folder)

    def _discard(self) -> None:
        if self._ready.exists():  # It must not outlast any of the files that it vouches for.
            try:
                fs.unlink(self._ready)
                self._sync()
            except OSError:
                return
        for output in reversed(self._outputs):
            fs.discard(output.partial)
            fs.discard(output.replaced)


def _occupant(path: Path) -> tuple[int, int] | None:
    """What tells the thing at this path from a later one. An empty folder counts as nothing."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        return (status.st_ino, 0) if os.listdir(path) else None
    return status.st_ino, status.st_mtime_ns


def appeared(path: object, force: bool) -> Exception:
    """The error for an output that something else wrote first."""
    if not force:
        return already_exists(path)
    return Conflict(
        f"something else wrote {path} while this command ran. Nothing was replaced; "
        "run the command again to replace it."
    )


def already_exists(path: object) -> BadInput:
    return BadInput(f"{path} already exists. Pass --force to replace it.")
