"""Every public function honours `Run`'s dry run, and obeys its guards or says that it cannot."""

import inspect
from pathlib import Path

import jax
import numpy as np
import pytest

import embtool
from embtool import Pick, Run, Target
from tests.support.released_interface import RECORD

ADS, TWO = Pick(tables=["ads"]), Target(shards=2)


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))


def from_mesh(path, run):
    placed = embtool.to_mesh("s", mesh())
    return embtool.from_mesh(path, placed.arrays, like=placed, run=run)


def scan(run, **options):
    return embtool.fdo_scan("s", "clicks.csv", batch_size=32, run=run, **options)


# Each case's first word is its function. Outputs go into a directory that does not exist yet.
COMMITS = {
    "create": lambda run: embtool.create("s", "more:8:4", run=run),
    "create a set": lambda run: embtool.create("new/s", "more:8:4", run=run),
    "load": lambda run: embtool.load("new/s", "s", run=run),
    "load a shard": lambda run: embtool.load("s", "s@1", replace=True, shard_id=0, run=run),
    "reshard": lambda run: embtool.reshard("s", target=TWO, run=run),
    "update": lambda run: embtool.update("s", "grads.npz", pick=ADS, run=run),
    "axpy": lambda run: embtool.axpy("s", scale=2, run=run),
    "axpy of a few rows": lambda run: embtool.axpy("s", [(1, "grads.npz")], pick=ADS, run=run),
    "configure": lambda run: embtool.configure("s", optimizer="adam", keep=1, run=run),
    "resize": lambda run: embtool.resize("s", 70, pick=ADS, run=run),
    "remap": lambda run: embtool.remap("s", old_keys="keys.txt", pick=ADS, run=run),
    "reset": lambda run: embtool.reset("s", [1], pick=ADS, run=run),
    "rename": lambda run: embtool.rename("s", {"ads": "words"}, run=run),
    "drop": lambda run: embtool.drop("s", pick=ADS, run=run),
    "rollback": lambda run: embtool.rollback("s", 1, run=run),
    "compact": lambda run: embtool.compact("s", run=run),
    "prune": lambda run: embtool.prune("s", keep=1, run=run),
    "from_mesh": lambda run: from_mesh("new/s", run),
    "fdo_record": lambda run: embtool.fdo_record("s", embtool.FdoRecord(**RECORD), run=run),
    "fdo_import": lambda run: embtool.fdo_import("s", "dump", run=run),
    "fdo_scan that is saved": lambda run: scan(run, save=True),
}
WRITES = {
    "store": lambda run: embtool.store("s", "new/s.h5", run=run),
    "store a checkpoint": lambda run: embtool.store("s", "new/ckpt", format="orbax", run=run),
    "store changed rows": lambda run: embtool.store("s", "new/s.npz", since=1, run=run),
    "shard": lambda run: embtool.shard("s", "new/shards", run=run),
    "report": lambda run: embtool.report("s", "new/s.html", run=run),
    "save_rows": lambda run: embtool.save_rows(
        embtool.lookup_batches("s", [1], pick=ADS), "new/rows.npy", run=run
    ),
    "fdo_export": lambda run: embtool.fdo_export("s", "new/dump", run=run),
}
COPIES = {"reshard to a copy": lambda run: embtool.reshard("s", "new/s", target=TWO, run=run)}
READS = {
    "inspect": lambda run: embtool.inspect("s", stats=True, run=run),
    "find": lambda run: embtool.find("s", largest=True, run=run),
    "diff": lambda run: embtool.diff("s", "s@1", run=run),
    "verify": lambda run: embtool.verify("s", run=run),
    "follow": lambda run: list(embtool.follow("s@1", interval=0, patience=0, run=run)),
    "lookup": lambda run: embtool.lookup("s", [1], pick=ADS, run=run),
    "lookup_batches": lambda run: list(embtool.lookup_batches("s", [1], pick=ADS, run=run)),
    "to_mesh": lambda run: embtool.to_mesh("s", mesh(), run=run),
    "fdo_scan": scan,
}
CALLS = COMMITS | WRITES | COPIES | READS


@pytest.fixture
def inputs():
    """A set with history, a delta and FDO statistics, and a file for each kind of input."""
    target = Target(topology="v5p-8", batch_size=32)
    embtool.create("s", ["ads:64:8", "user:32:8"], optimizer="adagrad", target=target)
    np.savez("grads.npz", ids=[1, 2], grads=np.ones((2, 8), np.float32))
    Path("keys.txt").write_text("".join(f"k{number}\n" for number in range(64)))
    Path("clicks.csv").write_text("ads,user\n" + "3,4\n" * 32)
    embtool.axpy("s", [(1, "grads.npz")], pick=ADS)
    scan(Run(), save=True)
    embtool.fdo_export("s", "dump")


def disk():
    """A directory's time also shows a file that was made in it and removed again."""
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes() if path.is_file() else None)
        for path in [Path(), *Path().rglob("*")]
    }


def test_every_function_that_takes_run_has_a_case():
    public = {name: getattr(embtool, name) for name in embtool.__all__}
    functions = {name: item for name, item in public.items() if inspect.isfunction(item)}
    taking = {name for name in functions if "run" in inspect.signature(functions[name]).parameters}
    assert {case.split()[0] for case in CALLS} == taking


@pytest.mark.parametrize("case", CALLS)
def test_a_dry_run_leaves_the_disk_as_it_was(inputs, case):
    before = disk()
    CALLS[case](Run(dry_run=True))
    assert disk() == before
    CALLS[case](Run())
    assert (disk() == before) == (case in READS)


def test_every_commit_obeys_its_guard(inputs):
    before = {path: data for path, (_, data) in disk().items() if data is not None}
    for call in COMMITS.values():
        with pytest.raises(embtool.Conflict, match="not 99"):
            call(Run(if_version=99))
    assert {path: data for path, (_, data) in disk().items() if data is not None} == before


@pytest.mark.parametrize("case", WRITES | READS)
def test_a_guard_that_cannot_apply_is_warned_of_once(inputs, caplog, case):
    CALLS[case](Run(once="day-1", if_version=99))
    warnings = [message for message in caplog.messages if "guards a commit" in message]
    assert [message.split()[0] for message in warnings] == ["--once", "--if-version"]


@pytest.mark.parametrize("guard", [{"once": "day-1"}, {"if_version": 3}])
def test_a_copy_refuses_a_guard(inputs, guard):
    with pytest.raises(embtool.BadInput, match="take no DEST"):
        COPIES["reshard to a copy"](Run(**guard))
