"""Nothing is published over a writer, over what appeared meanwhile, or from a changing source."""

import contextlib
import errno
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.storage import fs, publishing
from embtool.storage.inputs import locate
from embtool.storage.local import LocalStore
from embtool.tableset import TableSet
from tests.support import (
    EMBTOOL,
    arrays_of,
    assert_same_bits,
    child_environment,
    files_under,
    random_rows,
    run_process,
)
from tests.support.faults import intercepting, perform

TWO_SHARDS = embtool.Target(shards=2)


def midway(action, when="start", **options):
    """Options for a run that does `action` once, as its rows start to move or when all have."""
    done = []

    def progress(work, moved, total):
        if not done and (when == "start" or moved == total):
            done.append(action())

    return embtool.Run(progress=progress, **options)


@contextlib.contextmanager
def writer_of(root):
    descriptor = os.open(root, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(descriptor)


def test_force_does_not_replace_a_set_that_has_a_writer(cli):
    cli("create a.emb ads:10:2 --seed 1")
    cli("create b.emb ads:10:2")
    before = files_under(".")
    with writer_of("b.emb"):
        cli.fails("reshard a.emb b.emb --shards 2 --force --wait 0.05", "busy", code=3)
    assert files_under(".") == before
    cli("reshard a.emb b.emb --shards 2 --force")
    assert_same_bits(arrays_of("b.emb"), arrays_of("a.emb"))


def test_force_spares_a_set_whose_first_version_is_being_written(cli):
    cli("create a.emb ads:10:2")
    os.makedirs("new.emb/versions")
    with writer_of("new.emb"):
        cli.fails("shard a.emb new.emb --force", "would destroy")


def test_a_writer_that_waited_for_a_replacement_commits_to_the_new_set(cli):
    cli("create a.emb ads:10:2 --seed 1")
    cli("create b.emb ads:10:2")
    waiting = threading.Thread(target=embtool.axpy, args=["b.emb"], kwargs={"scale": 2.0})
    embtool.reshard("a.emb", "b.emb", target=TWO_SHARDS, run=midway(waiting.start, force=True))
    waiting.join()
    assert_same_bits(arrays_of("b.emb")["parameters"], 2 * arrays_of("a.emb")["parameters"])


@pytest.mark.parametrize("when", ["start", "end"])
@pytest.mark.parametrize("replacement", ["other.emb", "copy.emb"])
def test_a_commit_checks_that_the_set_is_still_the_one_that_it_read(cli, replacement, when):
    cli("create t.emb ads:10:2")
    cli("create other.emb ads:10:2 --seed 1")
    shutil.copytree("t.emb", "copy.emb")
    expected = arrays_of(replacement)

    def swap():
        os.rename("t.emb", "old.emb")
        os.rename(replacement, "t.emb")

    with pytest.raises(embtool.Conflict, match="t.emb was replaced"):
        embtool.axpy("t.emb", scale=2.0, run=midway(swap, when))
    assert cli.json("verify t.emb")["version"] == 1
    assert_same_bits(arrays_of("t.emb"), expected)


def test_a_set_that_is_replaced_under_a_change_of_settings_gets_no_commit(cli):
    cli("create t.emb ads:10:2")
    cli("create other.emb ads:10:2 --seed 1")

    def edit(draft):
        os.rename("t.emb", "old.emb")
        os.rename("other.emb", "t.emb")
        draft.set_keep(3)
        return {}

    with pytest.raises(embtool.Conflict, match="was replaced"):
        TableSet(locate("t.emb")).commit(embtool.Run(), "test", edit)
    assert cli.json("verify t.emb")["version"] == 1


@pytest.mark.parametrize("dry_run", ["", "--dry-run"])
def test_numbers_that_would_not_read_back_are_refused(cli, dry_run):
    cli("create t.emb ads:10:2")
    before = files_under(".")
    cli.fails(f"configure t.emb --keep {sys.maxsize} {dry_run}", "--keep can be at most")
    cli.fails(f"create n.emb t:10:4 --batch-size {10**30} {dry_run}", "--batch-size")
    assert files_under(".") == before
    cli(f"configure t.emb --keep {2**62 - 1}")
    assert embtool.inspect("t.emb").disk.keep == 2**62 - 1


def test_no_manifest_is_published_that_does_not_read_back(cli):
    cli("create t.emb ads:10:2")
    before = files_under(".")

    def edit(draft):
        draft.set_keep(0)
        return {}

    with pytest.raises(embtool.BadInput, match="could not be read after this change"):
        TableSet(locate("t.emb")).commit(embtool.Run(), "test", edit)
    assert files_under(".") == before


SOURCES = {
    "w.npy": {},
    "w.npz": {},
    "w.h5": {},
    "w.safetensors": {},
    "w.csv": {},
    "w.csv.gz": {},
    "w.parquet": {},
    "w.vec": {},
    "w.bin": {},
    "p{shard}.npz": {"target": TWO_SHARDS},
    "tf": {"format": "tf"},
    "orbax": {"format": "orbax", "target": embtool.Target(topology="v6e-1")},
}


@pytest.mark.parametrize("when", ["start", "end"])
@pytest.mark.parametrize("how", ["in place", "by rename"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_source_that_is_saved_again_while_it_is_read_is_refused(name, how, when):
    for seed, folder in enumerate(("old", "new")):
        embtool.create(f"{folder}.emb", "embedding:16:8", seed=seed)
        embtool.store(f"{folder}.emb", f"{folder}/{name}", **SOURCES[name])
    pick = embtool.Pick(source_layout="div" if name in ("p{shard}.npz", "tf") else None)

    def save_again():
        for path, data in files_under("new").items():
            old = Path("old", *path.parts[1:])
            times = old.stat().st_atime_ns, old.stat().st_mtime_ns
            if how == "by rename":
                old.unlink()
            old.write_bytes(data)
            os.utime(old, ns=times)

    for write in (
        lambda run: embtool.load("t.emb", f"old/{name}", pick=pick, run=run),
        lambda run: embtool.store(f"old/{name}", "out.h5", pick=pick, run=run),
        lambda run: embtool.axpy("old.emb", [(1.0, f"old/{name}")], scale=2.0, pick=pick, run=run),
    ):
        with pytest.raises(embtool.BadInput, match="changed while it was being read"):
            write(midway(save_again, when))
    assert sorted(os.listdir()) == ["new", "new.emb", "old", "old.emb"]
    assert embtool.inspect("old.emb").version == 1


@pytest.mark.parametrize("names", [["a.csv"], ["a.csv", "b.csv"]])
def test_logs_that_are_saved_again_during_a_scan_give_no_limits(cli, names):
    cli("create t.emb ads:10:8 --topology v6e-1 --batch-size 4")

    def save(row, names):
        for name in names:
            Path(name).write_text("ads\n" + f"{row}\n" * 400_000)

    save(1, ["a.csv", "b.csv"])
    run = midway(lambda: save(2, names))
    with pytest.raises(embtool.BadInput, match=f"({'|'.join(names)}) changed"):
        embtool.fdo_scan("t.emb", ["a.csv", "b.csv"], batch_size=100_000, save=True, run=run)
    assert embtool.inspect("t.emb").version == 1


def test_verify_does_not_call_a_changing_source_damaged():
    np.save("w.npy", random_rows(16, 8))
    with pytest.raises(embtool.BadInput, match="changed while it was being read"):
        embtool.verify("w.npy", run=midway(lambda: np.save("w.npy", random_rows(4, 8))))


@pytest.mark.parametrize("how", ["replaced", "removed"])
def test_a_reader_does_not_call_a_set_damaged_that_is_gone(cli, how):
    cli("create a.emb ads:10:2 --seed 1")
    cli("create b.emb ads:10:2")
    source = TableSet(locate("b.emb")).snapshot().source("b.emb")
    if how == "replaced":
        cli("reshard a.emb b.emb --shards 2 --force")
    else:
        shutil.rmtree("b.emb")
    with pytest.raises(embtool.Conflict, match="b.emb was replaced or removed"):
        source.tables["ads"].readers["parameters"].slice(0, 10)


@pytest.mark.parametrize("name", ["run", "run/checkpoint", "run@1"])
def test_a_trainer_may_save_another_step_at_any_moment(cli, name, monkeypatch):
    cli("create t.emb t:4:2")
    cli("configure t.emb --set step=1")
    cli("store t.emb run/ --format tf")
    state, stat = Path("run/checkpoint").read_bytes(), LocalStore.stat

    def stat_after_a_save(store, key):
        Path("state").write_bytes(state)
        os.rename("state", "run/checkpoint")
        return stat(store, key)

    monkeypatch.setattr(LocalStore, "stat", stat_after_a_save)
    cli(f"load copy.emb {name}")
    assert_same_bits(arrays_of("copy.emb"), arrays_of("t.emb"))


def test_the_check_for_overlap_does_not_pair_every_input_with_every_output(cli, monkeypatch):
    cli("create t.emb t:100:2")
    cli("store t.emb a{shard}.npy --shards 100")
    resolved, resolve = [], LocalStore.resolve
    monkeypatch.setattr(LocalStore, "resolve", lambda *call: resolved.append(1) or resolve(*call))
    cli("reshard a{shard}.npy b{shard}.npy --source-layout div --shards 50 --dry-run")
    assert len(resolved) < 100 * 50
    cli.fails("reshard a{shard}.npy a{shard}.npy --source-layout div --shards 100", "overlaps")


def test_a_backup_by_hard_links_does_not_disturb_a_reader_of_a_set(cli):
    cli("create t.emb ads:10:2")
    run = midway(lambda: shutil.copytree("t.emb", "backup.emb", copy_function=os.link))
    embtool.store("t.emb", "out.npy", run=run)
    assert_same_bits(np.load("out.npy"), arrays_of("backup.emb")["parameters"])


OUTPUTS = {
    "out.npz": lambda source, run: embtool.store(source, "out.npz", run=run),
    "shards": lambda source, run: embtool.shard(source, "shards", target=TWO_SHARDS, run=run),
    "p{shard}.npy": lambda source, run: embtool.store(
        source, "p{shard}.npy", target=TWO_SHARDS, run=run
    ),
    "c.emb": lambda source, run: embtool.reshard(source, "c.emb", target=TWO_SHARDS, run=run),
}


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("moment", ["while it writes", "just before its rename"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_of_two_writers_of_one_output_the_later_replaces_nothing(name, moment, force, monkeypatch):
    embtool.create("first.emb", "t:10:2", seed=1)
    embtool.create("second.emb", "t:10:2", seed=2)

    def rival():
        OUTPUTS[name]("first.emb", embtool.Run())

    def overtaken(old, new):
        monkeypatch.undo()
        os.chdir(here)
        rival()
        fs.rename_new(old, new)

    run, here = midway(rival, force=force), os.getcwd()
    if moment == "just before its rename":
        run = embtool.Run(force=force)
        monkeypatch.setattr(fs, "rename_new", overtaken)
    with pytest.raises(embtool.Conflict if force else embtool.BadInput):
        OUTPUTS[name]("second.emb", run)
    layout = "div" if "{" in name else None
    assert_same_bits(arrays_of(name, source_layout=layout), arrays_of("first.emb"))
    assert [entry for entry in os.listdir() if entry.startswith(".")] == []


@pytest.mark.parametrize("dest", ["exports", "exports/", "link", "absent/"])
@pytest.mark.parametrize("force", ["", "--force"])
def test_one_file_never_takes_the_place_of_a_directory(cli, dest, force):
    cli("create t.emb t:10:4")
    os.mkdir("exports"), Path("exports/last-year.txt").write_text("precious")
    os.symlink("exports", "link")
    before = files_under(".")
    cli.fails(f"store t.emb {dest} --format h5 {force}", "is a directory")
    assert files_under(".") == before
    assert not os.path.exists("absent")


def test_an_output_goes_through_a_symbolic_link_which_stays(cli):
    cli("create t.emb t:10:4")
    os.mkdir("disk"), os.symlink("disk", "out"), os.symlink("v1.npy", "latest.npy")
    cli("shard t.emb out --shards 2")
    cli("shard t.emb out --shards 3 --force")
    cli("store t.emb latest.npy")
    cli.fails("store t.emb latest.npy", "already exists")
    cli("store t.emb latest.npy --force")
    assert (os.readlink("out"), os.readlink("latest.npy")) == ("disk", "v1.npy")
    assert len(os.listdir("disk")) == 3
    assert_same_bits(np.load("v1.npy"), arrays_of("t.emb")["parameters"])


def test_a_link_does_not_lead_force_to_a_set(cli):
    cli("create t.emb t:10:4")
    cli("create precious.emb t:10:4")
    os.symlink("precious.emb", "out")
    cli.fails("shard t.emb out --force", "would destroy", "precious.emb")


class FullDisk:
    """A disk with no room but for the bytes that are freed under `root`, less a `debt`."""

    def __init__(self, root, debt):
        self.root = root
        self.capacity = self.used() - debt

    def used(self):
        return sum(map(len, files_under(self.root).values()))

    def __call__(self, name, *arguments):
        if name == "pwrite" and self.used() + len(arguments[1]) > self.capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return perform(name, *arguments)


@pytest.mark.parametrize("debt", [0, 500], ids=["spare is enough", "spare is too small"])
def test_prune_frees_space_on_a_full_disk(cli, debt):
    cli("create t.emb t:1000:8")
    cli("axpy t.emb --scale 2")
    expected, disk = arrays_of("t.emb"), FullDisk("t.emb", debt)
    with intercepting(disk):
        cli.fails("axpy t.emb --scale 2", "No space left", code=4)
        assert cli.json("prune t.emb --keep 1")["bytes_freed"] > 1000 * 8 * 4
    assert disk.used() < disk.capacity - 1000 * 8 * 4 + 2000
    assert cli.json("verify t.emb")["version"] == 3
    assert_same_bits(arrays_of("t.emb"), expected)
    assert Path("t.emb/versions/newest").read_text().startswith("3 ")


def test_a_killed_command_leaves_no_copy_of_stdin(cli):
    np.save("w.npy", random_rows(50_000, 8))
    os.mkdir("scratch")
    environment = child_environment(TMPDIR=os.path.abspath("scratch"))
    command = [*EMBTOOL, "load", "t.emb", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        process.stdin.write(Path("w.npy").read_bytes() * 4)  # Far more than a pipe holds.
        process.stdin.flush()
        held = [os.readlink(entry) for entry in Path(f"/proc/{process.pid}/fd").iterdir()]
        process.kill()
    assert any(name.startswith(environment["TMPDIR"]) for name in held)
    assert os.listdir("scratch") == []


@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_nothing_is_written_to_stdout_after_an_interrupt(format, monkeypatch):
    embtool.create("t.emb", "t:1000:16")
    sizes = []

    def stalled_pipe(data):
        sizes.append(len(data))
        if len(sizes) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(publishing, "_write_to_stdout", stalled_pipe)
    with pytest.raises(KeyboardInterrupt):
        embtool.store("t.emb", "-", format=format)
    assert len(sizes) == 5


def test_errors_about_a_pipe_name_stdin_and_a_full_tmpdir(cli, monkeypatch):
    assert b"stdin is empty" in run_process("verify", "-", input=b"", code=2).stderr
    np.save("w.npy", random_rows(10, 2))

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with open("w.npy") as file:
        monkeypatch.setattr(sys, "stdin", file)
        monkeypatch.setattr(fs, "pwrite", full)
        cli.fails("verify -", tempfile.gettempdir(), "TMPDIR", code=4)
