"""What every `Store` must do. A new store joins the `root` fixture."""

import io
import os
from pathlib import Path

import pytest

import embtool
from embtool.errors import BadInput, BrokenSource, Conflict, SourceChanged
from embtool.storage import fs
from embtool.storage.inputs import check_unchanged, locate
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.storage.publishing import Output, new_token, publishing
from embtool.storage.scratch import ScratchStore

IN_BUCKETS = [pytest.param(scheme, marks=pytest.mark.oracle) for scheme in ("s3", "gs")]


@pytest.fixture(params=["local", "scratch", *IN_BUCKETS])
def root(request):
    if request.param in ("s3", "gs"):
        return request.getfixturevalue(request.param).root / "root"
    return locate("root") if request.param == "local" else Location(ScratchStore(), Key("root"))


def test_an_object_reads_back_whole_by_range_and_as_a_stream(root):
    upload = (root / "a/b").create(10, [(0, b"01")])
    upload.write(6, b"6789")
    upload.write(2, b"2345")
    (root / "a/b").sync()
    blob, out = (root / "a/b").open(), bytearray(4)
    blob.read_extents([8, 1], [2, 2], memoryview(out))
    assert (blob.size, blob.whole(), out) == (10, b"0123456789", b"8912")
    stream = blob.part(3, 5).stream()
    stream.seek(-2, io.SEEK_END)
    assert stream.read() == b"67"
    for read in (lambda: blob.read(8, 3), lambda: blob.part(3, 5).read(4, 2)):
        with pytest.raises(BrokenSource, match="cut short"):
            read()


def test_folders_are_listed_walked_and_deleted(root):
    for name in ("b/2", "a", "b/1", "b/c/3"):
        (root / name).write(name.encode())
    assert (root.names(), (root / "b").names()) == (["a", "b"], ["1", "2", "c"])
    assert (root / "a").names() == (root / "absent").names() == []
    walked = [(str(file), info.size) for file, info in root.walk()]
    assert walked == [(f"{root}/{name}", len(name)) for name in ("a", "b/1", "b/2", "b/c/3")]
    assert (root.names(after="a"), (root / "b").names(after="1")) == (["b"], ["2", "c"])
    assert [file.name for file, _ in (root / "b").walk(after="2")] == ["3"]
    (root / "b").delete()
    (root / "absent").delete()
    assert (root.names(), root.is_folder(), (root / "b/1").exists()) == (["a"], True, False)
    with pytest.raises(FileNotFoundError):
        (root / "b/1").open()


def test_put_if_absent_has_one_winner_and_a_plain_put_replaces(root):
    (root / "x").put(b"first", if_absent=True)
    with pytest.raises(FileExistsError):
        (root / "x").put(b"second", if_absent=True)
    assert ((root / "x").get(), (root / "x").get(2)) == (b"first", b"fi")
    (root / "x").put(b"third")
    assert ((root / "x").get(), root.names()) == (b"third", ["x"])


def test_a_pinned_location_notices_a_replaced_object(root):
    (root / "x").put(b"old")
    pinned = root.pinned()
    assert (pinned / "x").open().whole() == b"old"
    check_unchanged([pinned])
    (root / "x").put(b"newer")
    with pytest.raises(SourceChanged, match="root/x changed"):
        check_unchanged([pinned])


def test_a_lock_has_one_holder_and_leaves_nothing(root):
    store = root.store
    with store.lock(root.key, wait=0):
        assert store.is_locked(root.key)
        with pytest.raises(Conflict, match="busy"), store.lock(root.key, wait=0):
            pass
    assert not store.is_locked(root.key)
    assert not root.exists()


def test_an_output_appears_only_if_its_writer_succeeds(root):
    def write(fail):
        output = Output(root / "out", new_token(), is_folder=True)
        with publishing([output], force=False):
            (output.staging / "part").write(b"rows")
            if fail:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(fail=True)
    assert not root.exists()
    write(fail=False)
    assert [str(file) for file, _ in root.walk()] == [f"{root}/out/part"]
    with pytest.raises(BadInput, match="already exists"):
        write(fail=False)


def test_a_set_works_in_a_store_that_is_no_file_system():
    root = Location(ScratchStore(), Key("t.emb"))
    for place in (root, "disk.emb"):
        embtool.create(place, "ads:50:4", optimizer="adagrad")
        embtool.axpy(place, [(2.0, {"ids": [3, 7], "values": [[1.0] * 4] * 2})])
        embtool.reshard(place, target=embtool.Target(shards=4, hosts=2, strategy="mod"))
        embtool.prune(place, keep=1)
    assert embtool.verify(root).fingerprint == embtool.verify("disk.emb").fingerprint is not None
    assert [entry.version for entry in embtool.log(root)] == [4, 3]
    assert os.listdir() == ["disk.emb"]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_name_that_is_taken_is_kept_where_renames_cannot_refuse(monkeypatch, has_links):
    def no_link(*_):
        raise OSError(fs.NO_LINKS[0], "no links")

    monkeypatch.setattr(fs, "_renameat2", lambda *_: False)
    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    Path("mine").write_text("mine"), Path("theirs").write_text("theirs")
    with pytest.raises(FileExistsError):
        fs.rename_new(Path("mine"), Path("theirs"))
    fs.rename_new(Path("mine"), Path("free"))
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "theirs": "theirs",
        "free": "mine",
    }


@pytest.mark.parametrize("can_refuse_to_replace", [True, False])
def test_put_if_absent_has_one_winner_without_hard_links(monkeypatch, can_refuse_to_replace):
    def no_link(*_):
        raise OSError(fs.NO_LINKS[0], "no links")

    monkeypatch.setattr(os, "link", no_link)
    if not can_refuse_to_replace:
        monkeypatch.setattr(fs, "_renameat2", lambda *_: False)
    locate("x").put(b"first", if_absent=True)
    with pytest.raises(FileExistsError):
        locate("x").put(b"second", if_absent=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"x": "first"}
