"""A disk that fails on demand, and that knows what a power loss could leave of it.

It stands between embtool and `embtool.storage.fs`, which every change goes through.
"""

import contextlib
import errno
import os
import threading
from pathlib import Path

import pytest

from embtool.storage import fs

OPERATIONS = (
    *("create", "pwrite", "truncate", "sync", "mkdir"),
    *("link", "rename", "rename_new", "exchange", "unlink", "rmdir"),
)
_NEED_ROOM = ("create", "pwrite", "mkdir", "link")
REAL = {name: getattr(fs, name) for name in OPERATIONS}


def read_tree(folder):
    """A directory as nested dicts, with each file's bytes."""
    return {
        entry.name: read_tree(entry) if entry.is_dir() else Path(entry).read_bytes()
        for entry in os.scandir(folder)
    }


def write_tree(folder, tree):
    os.mkdir(folder)
    for name, item in tree.items():
        write_tree(folder / name, item) if isinstance(item, dict) else (folder / name).write_bytes(
            item
        )


@contextlib.contextmanager
def intercepting(handler):
    """Send each operation to `handler(name, *arguments)`, one at a time."""
    lock = threading.RLock()

    def through(name):
        def call(*arguments):
            with lock:
                return handler(name, *arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in OPERATIONS:
            patch.setattr(fs, name, through(name))
        yield


def perform(name, *arguments, exchange=True):
    """What the real layer does, less the wait for the disk."""
    if name == "sync":
        return os.stat(arguments[0]) and None
    return False if name == "exchange" and not exchange else REAL[name](*arguments)


class Fault:
    """Fails operation number `at`.

    error: it fails, once.
    full: from it on, nothing that takes room works; a write first stores a part.
    short: from it on, each write stores only a part, and says so.
    interrupt: it is done, and then Ctrl-C arrives.
    """

    def __init__(self, kind, at, exchange=True):
        self.kind, self.at, self.exchange = kind, at, exchange
        self.count = 0

    def __call__(self, name, *arguments):
        number, self.count = self.count, self.count + 1
        now = number == self.at
        is_cut = self.kind == "short" or (self.kind == "full" and now)
        if name == "pwrite" and number >= self.at and is_cut:
            descriptor, data, offset = arguments
            return REAL[name](descriptor, data[: -(-len(data) // 2)], offset)
        if self.kind == "error" and now:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if self.kind == "full" and number >= self.at and name in _NEED_ROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self.kind == "interrupt" and now:
            with contextlib.suppress(OSError):
                result = perform(name, *arguments, exchange=self.exchange)
                if name == "create":
                    os.close(result)
            raise KeyboardInterrupt
        return perform(name, *arguments, exchange=self.exchange)


class _Node:
    """A file or directory: what is surely on the disk, and a directory's changes since."""

    def __init__(self, synced):
        self.synced = synced
        self.changes = []
        self.names = dict(synced) if isinstance(synced, dict) else None
        self.data = synced


def _node_of(tree):
    return _Node(
        {key: _node_of(item) for key, item in tree.items()} if type(tree) is dict else tree
    )


class Recorder:
    """Lets a command run, and keeps what a crash before each operation could have left.

    killed: the tree as it stood, which is what the death of the process leaves.
    unpowered: trees in which each unsynced change of a directory is kept or lost, and each
    unsynced file is empty, torn or whole.
    """

    def __init__(self, root, random, exchange=True):
        self.root, self.random, self.exchange = root, random, exchange
        self.top = _node_of(read_tree(root))
        self.killed, self.unpowered, self.names = [], [], []

    def __call__(self, name, *arguments):
        self.capture()
        self.names.append(name)
        result = perform(name, *arguments, exchange=self.exchange)
        paths = [Path(item).absolute() for item in arguments if isinstance(item, Path)]
        if paths and result is not False and all(path.is_relative_to(self.root) for path in paths):
            self._note(name, *paths)
        return result

    def capture(self):
        self.killed.append(tree := read_tree(self.root))
        self._refresh(self.top, tree)
        for chance in (0, 0.5):
            self.unpowered.append(self.after_power_loss(chance))

    def after_power_loss(self, chance=0, node=None):
        node = node or self.top
        if node.names is None:
            if node.data == node.synced or not chance:
                return node.synced
            half = len(node.data) // 2
            return self.random.choice(
                [b"", node.data[:half].ljust(len(node.data), b"\0"), node.data]
            )
        names = dict(node.synced)
        for change in node.changes:
            if self.random.random() < chance:
                names |= change
        return {key: self.after_power_loss(chance, item) for key, item in names.items() if item}

    def _refresh(self, node, tree):
        if node.names is None:
            node.data = tree
            return
        present = {name: item for name, item in node.names.items() if item}
        assert present.keys() == tree.keys(), "a file was changed without embtool.storage.fs"
        for name, item in present.items():
            self._refresh(item, tree[name])

    def _find(self, path):
        node = self.top
        for part in path.relative_to(self.root).parts:
            node = node.names[part]
        return node

    def _note(self, name, path, other=None):
        if name == "sync":
            node = self._find(path)
            node.synced, node.changes = node.data if node.names is None else dict(node.names), []
        elif name in ("create", "mkdir"):
            self._change({path: _Node(b"" if name == "create" else {})})
        elif name in ("unlink", "rmdir"):
            self._change({path: None})
        elif name == "link":
            self._change({other: self._find(path)})
        else:
            left = self._find(other) if name == "exchange" else None
            self._change({other: self._find(path), path: left})

    def _change(self, nodes):
        """Within one directory, the names of one operation change together."""
        for parent in {path.parent for path in nodes}:
            change = {path.name: node for path, node in nodes.items() if path.parent == parent}
            folder = self._find(parent)
            folder.names |= change
            folder.changes.append(change)
