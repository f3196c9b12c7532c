"""The syncs that run beside a long write."""

import errno
import os
import threading
from pathlib import Path

import pytest

from embtool.storage import flushing, fs
from embtool.storage.local import LocalFile


@pytest.fixture
def beside(monkeypatch):
    """Has a large write wait for the first sync on another thread, which raises `beside.error`."""
    sync, write, happened = fs.sync, LocalFile.write, threading.Event()
    happened.error, happened.were_folders = None, []

    def watched(path):
        if threading.current_thread() is not threading.main_thread():
            happened.were_folders.append(path.is_dir())
            happened.set()
            if happened.error:
                raise happened.error
        sync(path)

    def waiting(file, offset, data):
        write(file, offset, data)
        assert len(data) < 4096 or happened.wait(60)

    monkeypatch.setattr(flushing, "FLUSH_BYTES", 4096)
    monkeypatch.setattr(fs, "sync", watched)
    monkeypatch.setattr(LocalFile, "write", waiting)
    return happened


@pytest.mark.parametrize("line", ["reshard t.emb out --shards 2", "store t.emb out.safetensors"])
def test_only_a_folder_is_synced_meanwhile(cli, request, line):
    cli("create t.emb t:1000:16")
    beside = request.getfixturevalue("beside")
    cli(line)
    assert set(beside.were_folders) == {True}
    cli(f"diff t.emb {line.split()[2]}")


def test_a_failure_there_publishes_nothing(cli, request):
    cli("create t.emb t:1000:16")
    request.getfixturevalue("beside").error = OSError(errno.EIO, os.strerror(errno.EIO))
    cli("reshard t.emb out --shards 2", code=4)
    assert [path.name for path in Path().iterdir()] == ["t.emb"]
