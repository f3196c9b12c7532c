"""The system calls behind the local store. Every change to the file system goes through them.

Call them as `fs.name(...)`: tests replace them to inject faults.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from embtool.errors import BadInput, SystemFailure
from embtool.storage.blobs import Bytes
from embtool.units import format_size

NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)
_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def create(path: Path) -> int:
    """Make an empty file, which must not exist yet, and return its descriptor."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)


def pwrite(descriptor: int, data: Bytes, offset: int) -> int:
    """Write once, perhaps only a part. Use `write_all`."""
    return os.pwrite(descriptor, data, offset)


def truncate(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)


def sync(path: Path) -> None:
    """Make a file's bytes, or a directory's names, survive a power loss."""
    with closing(os.open(path, os.O_RDONLY), path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network and FUSE file systems cannot sync a directory, and need not.
            if error.errno not in _UNSUPPORTED or not path.is_dir():
                raise


def mkdir(path: Path) -> None:
    os.mkdir(path)


def link(existing: Path, new: Path) -> None:
    """Give a file a second name. Fails if that name is taken."""
    os.link(existing, new)


def rename(old: Path, new: Path) -> None:
    os.rename(old, new)


def rename_new(old: Path, new: Path) -> None:
    """Rename, but raise FileExistsError if the new name is taken by more than an empty folder."""
    try:
        if old.is_dir():
            os.rename(old, new)
        elif not rename_unless_taken(old, new):
            _rename_by_link(old, new)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.ENOTDIR):
            raise _error(errno.EEXIST, new) from None
        raise


def rename_unless_taken(old: Path, new: Path) -> bool:
    """Raises FileExistsError if it is taken. False, with nothing changed, where that cannot be."""
    return _renameat2(old, new, _RENAME_NOREPLACE)


def _rename_by_link(old: Path, new: Path) -> None:
    """NFS cannot rename without replacing, but it can link. Some mounts can only look first."""
    try:
        os.link(old, new)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        if os.path.lexists(new):
            raise _error(errno.EEXIST, new) from None
        os.rename(old, new)
    else:
        os.unlink(old)


def exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step. False, with nothing changed, where the system cannot."""
    return _renameat2(one, other, _RENAME_EXCHANGE)


def _renameat2(old: Path, new: Path, flags: int) -> bool:
    import ctypes  # `os` has no renameat2.

    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return False
    if not call(_AT_FDCWD, bytes(old), _AT_FDCWD, bytes(new), flags):
        return True
    if (code := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise _error(code, new)


def _error(code: int, path: Path) -> OSError:
    return OSError(code, os.strerror(code), str(path))


def unlink(path: Path) -> None:
    os.unlink(path)


def rmdir(path: Path) -> None:
    os.rmdir(path)


def naming(error: OSError, path: Path) -> OSError:
    """An error from a descriptor does not say which file it is about."""
    error.filename = error.filename or str(path)
    return error


@contextlib.contextmanager
def closing(descriptor: int, path: Path) -> Iterator[int]:
    try:
        yield descriptor
    except OSError as error:
        raise naming(error, path) from None
    finally:
        os.close(descriptor)


def write_all(descriptor: int, data: Bytes, offset: int) -> None:
    rest = memoryview(data)
    while len(rest):
        written = pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def write_file(path: Path, data: Bytes) -> None:
    """Make a small file. It is not synced."""
    with closing(create(path), path) as descriptor:
        write_all(descriptor, data, 0)


def make_directories(path: Path) -> list[Path]:
    """Make `path` and its missing parents, durably. Returns those made, outermost first."""
    if path.is_dir():
        return []
    made = make_directories(path.parent)
    try:
        mkdir(path)
        made.append(path)
    except FileExistsError:
        if not path.is_dir():
            raise BadInput(f"cannot write into {path}: it is not a directory.") from None
    sync(path.parent)
    return made


def remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            rmdir(folder)


def sync_tree(path: Path) -> None:
    if path.is_dir():
        for child in path.iterdir():
            sync_tree(child)
    sync(path)


def remove_tree(path: Path) -> None:
    """Remove a file or a directory, if it is there. Symbolic links are not followed."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            for child in path.iterdir():
                remove_tree(child)
            rmdir(path)
        else:
            unlink(path)


def discard(path: Path) -> None:
    """Remove something that is only in the way. A failure here must not hide another."""
    with contextlib.suppress(OSError):
        remove_tree(path)


def check_space(path: Path, needed: int) -> None:
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise SystemFailure(
            f"not enough disk space in {existing}: this needs {format_size(needed)}, "
            f"and {format_size(free)} is free. Nothing was written."
        )
