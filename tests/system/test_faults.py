"""Every writing command, with each of its file-system operations or requests failing in turn.

To add a command, add a `Case` to `CASES`.
"""

import contextlib
import io
import itertools
import json
import os
import random
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.cli import main
from embtool.storage import client, lease, uploads
from embtool.units import MIB
from tests.support import random_rows
from tests.support.faults import Fault, Recorder, intercepting, perform, read_tree, write_tree

CREATE = "create t.emb ads:12:2 --optimizer adagrad --shards 2 --hosts 2 --strategy mod"
UPDATE = "update t.emb g.npz --lr 0.1"
RECORD = (
    "fdo record t.emb --program-key p --table ads --max-ids 9 --max-uniques 5 --sample-count 8 "
    "--num-replica 2 --feature-width 2 --num-sc-per-chip 4"
)
SCAN = "fdo scan t.emb log.csv --topology v5p-8 --batch-size 16 --save"
SHARDS = "store t.emb 'p{shard}.npz' --no-slots --force"


@dataclass(frozen=True)
class Case:
    """`line` writes `target`, which is read with `layout`, after the commands `before`."""

    line: str
    target: str = "t.emb"
    before: tuple[str, ...] = (CREATE, UPDATE)
    layout: str | None = None
    exchange: bool = True  # Whether the file system can swap two names.
    is_source: bool = True  # If not, its bytes are compared.

    @property
    def commits(self):
        return self.target == "t.emb"


def replacing(line, target, **options):
    """The same command has written an older version to the same place."""
    return Case(f"{line} --force", target, (CREATE, line, UPDATE), **options)


CASES = {
    "create": Case(CREATE, before=()),
    "load": Case("load t.emb w.npy --table more"),
    "load with keys and statistics": Case(
        "load t.emb k.h5 --replace", before=(CREATE, RECORD, "store t.emb k.h5", "rollback t.emb 1")
    ),
    "load a shard": Case(
        "load t.emb s --replace --shard-id 1", before=(CREATE, "shard t.emb s", UPDATE)
    ),
    "load an increment": Case(
        "load t.emb d.npz",
        before=(CREATE, UPDATE, "store t.emb d.npz --since 1", "rollback t.emb 1"),
    ),
    "update": Case(UPDATE),
    "update that merges deltas": Case(UPDATE, before=(CREATE, UPDATE, UPDATE)),
    "dense update": Case("update t.emb dense.npz --lr 0.1"),
    "reshard": Case("reshard t.emb --shards 3"),
    "fdo record": Case(RECORD),
    "fdo scan": Case(SCAN),
    "fdo import": Case(
        "fdo import t.emb fdo --topology v5p-8 --batch-size 16",
        before=(CREATE, SCAN, "fdo export t.emb fdo --topology v5p-8", "rollback t.emb 1"),
    ),
    "axpy": Case("axpy t.emb --scale 0.5 --add 0.5:t.emb@1"),
    "sparse axpy": Case("axpy t.emb --add 2:g.npz"),
    "configure": Case("configure t.emb --set lr=0.3 --keep 1"),
    "resize": Case("resize t.emb --rows 15", before=(CREATE,)),
    "remap": Case("remap t.emb --old-keys old.txt --new-keys new.txt", before=(CREATE,)),
    "rename": Case("rename t.emb ads=spots", before=(CREATE, RECORD)),
    "drop": Case("drop t.emb --table ads", before=(CREATE, "load t.emb w.npy")),
    "rollback": Case("rollback t.emb 1"),
    "compact": Case("compact t.emb"),
    "prune": Case("prune t.emb --keep 1", before=(CREATE, UPDATE, "compact t.emb")),
    "store h5": Case("store t.emb new/o.h5", "new/o.h5"),
    "store npz": replacing("store t.emb o.npz", "o.npz"),
    "store npy": replacing("store t.emb o.npy --no-slots", "o.npy"),
    "store safetensors": replacing("store t.emb o.safetensors", "o.safetensors"),
    "store csv": replacing("store t.emb o.csv --no-slots", "o.csv"),
    "store parquet": replacing("store t.emb o.parquet", "o.parquet"),
    "store word2vec": Case(
        "store t.emb o.vec.gz --no-slots", "o.vec.gz", (CREATE, "remap t.emb --old-keys old.txt")
    ),
    "store orbax": Case("store t.emb ck --format orbax --topology v6e-1 --no-slots", "ck"),
    "reshard orbax": Case(
        "reshard ck ck2 --topology v6e-4",
        "ck2",
        (CREATE, "store t.emb ck --format orbax --topology v6e-1 --no-slots"),
    ),
    "store tf": replacing("store t.emb m --format tf", "m", layout="mod"),
    "store tf in a directory": Case("store t.emb m/ --format tf", "m", layout="mod"),
    "store --since": Case("store t.emb d.h5 --since 1", "d.h5", is_source=False),
    "fdo export": Case(
        "fdo export t.emb fdo --format csv", "fdo", (CREATE, RECORD), is_source=False
    ),
    "store per shard": Case(SHARDS, "p{shard}.npz", layout="mod"),
    "store per shard, replacing": Case(SHARDS, "p{shard}.npz", (CREATE, SHARDS, UPDATE), "mod"),
    "shard": replacing("shard t.emb s", "s"),
    "shard without exchange": replacing("shard t.emb s", "s", exchange=False),
    "reshard a copy": replacing("reshard t.emb c.emb --shards 1", "c.emb"),
    "add keys": Case(
        "remap t.emb --add-keys new.txt", before=(CREATE, "remap t.emb --old-keys old.txt", UPDATE)
    ),
}
QUICK = ("update",)
ABSENT = "absent"
NOTHING_TO_READ = ("not exist", "no version", "no table set", "no file", "missing", "unfinished")


def call(line):
    """The exit code, and what was printed as errors."""
    if line not in _PARSED:
        _PARSED[line] = main.parse(shlex.split(line))
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            return _PARSED[line].call().exit_code, ""
        except KeyboardInterrupt:
            return main.INTERRUPTED, ""
        except Exception as error:
            known = main.explained(error)
            if "a bug in embtool" in str(known):
                raise
            return known.exit_code, str(known)


_PARSED = {}


def paths_in(tree):
    return [
        path
        for name, item in tree.items()
        for path in (
            [f"{name}/{rest}" for rest in paths_in(item)] if type(item) is dict else [name]
        )
    ]


def write_inputs():
    np.save("w.npy", random_rows(5, 2))
    np.savez("g.npz", ids=[1, 4], grads=random_rows(2, 2))
    np.savez("dense.npz", grads=random_rows(12, 2))
    Path("log.csv").write_text("ads\n" + "3\n" * 16)
    Path("old.txt").write_text("".join(f"k{row}\n" for row in range(12)))
    Path("new.txt").write_text("k3\nfresh\nk0\n")


def retryable(case):
    """A retry must be safe whether or not the first attempt committed."""
    return replace(case, line=f"{case.line} --once k") if case.commits else case


def source_state(target, layout):
    """All that a reader gets from a source."""
    pick = embtool.Pick(source_layout=layout)
    try:
        found = embtool.inspect(target, pick=pick)
    except embtool.BadInput as error:
        if any(words in str(error) for words in NOTHING_TO_READ):
            return ABSENT
        raise
    verified = embtool.verify(target, pick=pick)
    assert verified.problems == []
    return found.version, found.layout, found.tables, verified.fingerprint


class Trial:
    """A case in a scratch directory, which can be put into any state."""

    def __init__(self, case, root):
        self.case = retryable(case)
        self.root = root
        self.seen = set()
        self.restore({})
        write_inputs()
        for line in case.before:
            assert call(line) == (0, "")
        self.start, self.old = read_tree(root), self.state()
        self.recorder = Recorder(root, random.Random(0), case.exchange)
        with intercepting(self.recorder):
            assert call(self.case.line) == (0, "")
        self.recorder.capture()
        self.new, self.files = self.state(), len(paths_in(read_tree(root)))
        assert self.new not in (self.old, ABSENT)

    def restore(self, tree):
        os.chdir(self.root.parent)
        shutil.rmtree(self.root, ignore_errors=True)
        write_tree(self.root, tree)
        os.chdir(self.root)

    def state(self):
        if self.case.is_source:
            return source_state(self.case.target, self.case.layout)
        found = read_tree(self.root).get(self.case.target, ABSENT)
        return sorted(found.values()) if isinstance(found, dict) else found

    def check(self, what):
        """Old or new, and the same command then succeeds and leaves nothing behind."""
        state = self.state()
        # Several renames cannot be one step. In between, nothing may be readable.
        has_gap = self.case.layout or not self.case.exchange
        assert state in (self.old, self.new) or (has_gap and state == ABSENT), what
        forced = "" if self.case.commits or "--force" in self.case.line else " --force"
        with intercepting(lambda *call: perform(*call, exchange=self.case.exchange)):
            assert call(self.case.line + forced * (state != ABSENT)) == (0, ""), what
        assert self.state() == self.new, what
        if not (self.case.commits and state == self.new):  # Else the next commit clears up.
            assert len(paths := paths_in(read_tree(self.root))) == self.files, (what, paths)

    def check_tree(self, tree, what):
        """Files that no reader opens matter by their names alone, so equal trees are tried once."""
        key = json.dumps(
            [sorted(paths_in(tree)), _outline(tree, set(paths_in(tree)))], sort_keys=True
        )
        if key not in self.seen:
            self.seen.add(key)
            self.restore(tree)
            self.check(what)

    def fail(self, kind, at):
        what = f"{kind} at operation {at}, {self.recorder.names[at]}"
        self.restore(self.start)
        with intercepting(Fault(kind, at, self.case.exchange)):
            code, message = call(self.case.line)
        allowed = {"short": [0], "interrupt": [main.INTERRUPTED]}.get(kind, [0, 4])
        assert code in allowed, (what, message)
        tree = read_tree(self.root)
        if kind == "full" and self.case.line.startswith("prune"):  # It gives up the spare for room.
            spare = self.start["t.emb"]["versions"]["newest"]
            tree["t.emb"]["versions"].setdefault("newest", spare)
        if code == 0 or _files(tree) != _files(self.start):
            assert self.state() == self.new, f"{what} left something behind"
            self.check(what)


def _files(tree):
    return {
        name: inner
        for name, item in tree.items()
        if (inner := _files(item) if isinstance(item, dict) else [item])
    }


def _outline(tree, paths):
    """Which directories there are, and a hash of each file that is not surely unfinished."""

    def is_unfinished(name):
        is_batch = name.startswith("0") and name.endswith(".h5")
        is_orphan = is_batch and f"t.emb/versions/{name[:8]}.json" not in paths
        return name.endswith((".partial", ".tmp")) or (is_orphan and "c.emb" not in str(paths))

    return {
        name: _outline(item, paths) if isinstance(item, dict) else hash(item)
        for name, item in tree.items()
        if not is_unfinished(name)
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_any_fault_leaves_the_old_version_or_the_new(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    trial = Trial(CASES[name], tmp_path / "work")
    recorder = trial.recorder
    trial.restore(recorder.after_power_loss())
    assert trial.state() == trial.new, "a command that succeeded was not durable"
    for number, tree in enumerate(recorder.killed):
        trial.check_tree(tree, f"death before operation {number}")
    for number, tree in enumerate(recorder.unpowered):
        trial.check_tree(tree, f"power loss before operation {number // 2}")
    trial.fail("short", 0)
    for at, operation in enumerate(recorder.names):
        trial.fail("error", at)
        if operation != "pwrite":
            trial.fail("interrupt", at)
        if operation in ("create", "pwrite", "mkdir", "link"):
            trial.fail("full", at)


IN_PARTS = ("BEGIN", "PART", "COMPLETE")
WRITES = ("PUT", "DELETE", *IN_PARTS)
SCHEMES = ("s3", "gs")
FOREVER = 10**6
# The other cases skip the requests that they share with these: the opening and the tidying.
SWEPT_WHOLE = ("create", "update", "prune", "store h5")
# These make the same kinds of request as another case.
NOT_IN_BUCKETS = (
    *("update that merges deltas", "store npy", "store safetensors", "store parquet"),
    *("store word2vec", "store tf in a directory", "store per shard", "shard without exchange"),
    "store orbax",
)


class BucketTrial:
    """A case whose set and target lie in a bucket."""

    def __init__(self, case, bucket):
        self.bucket, self.case = bucket, retryable(case)
        self.checked, self.rerun = set(), set()
        self.line = self.in_bucket(self.case.line)
        write_inputs()
        for line in case.before:
            assert call(self.in_bucket(line)) == (0, "")
        self.start = {key: (tag, client.get(key)) for key, tag in self.tags().items()}
        self.old = self.state()
        bucket.requests()
        assert call(self.line) == (0, "")
        self.requests = bucket.requests()
        self.new, self.files = self.state(), len(self.tags())
        assert self.new not in (self.old, ABSENT)
        self.restore(self.tags())

    def in_bucket(self, line):
        names, words = ("t.emb", "ck", self.case.target), shlex.split(line)
        for index, word in enumerate(words[1:], 1):
            factor, colon, name = word.rpartition(":")
            if re.sub(r"(@1|/)$", "", name) in names and words[index - 1] not in (
                "fdo",
                "--format",
            ):
                words[index] = f"{factor}{colon}{self.bucket}/{name}"
        return shlex.join(words)

    def own_requests(self):
        """From the first to a data file, or to an output's first write, up to the commit."""
        kinds, names = ([request[key] for request in self.requests] for key in ("kind", "name"))
        if not self.case.commits:
            return range(kinds.index("PUT"), len(kinds))
        puts = (at for at, kind in enumerate(kinds) if kind == "PUT")
        commit = next(at for at in puts if names[at].endswith(".json"))
        return range(next((at for at in range(commit) if ".h5" in names[at]), commit), commit + 1)

    def unlike(self, places):
        """Of requests that differ only in their numbers, as for two hosts, the first and last."""
        alike = {}
        for at in places:
            request = self.requests[at]
            name = re.sub("[0-9a-f]{16}|[0-9]+", "", request["name"])
            alike.setdefault((request["kind"], name), []).append(at)
        return sorted({at for some in alike.values() for at in (some[0], some[-1])})

    def tags(self):
        """Of all objects, and so of the leases too."""
        return {key: info.tag for key, info in client.list_under(self.bucket.root.key)}

    def restore(self, tags):
        for key in tags.keys() - self.start.keys():
            client.delete(key)
        for key, (tag, data) in self.start.items():
            if tags.get(key) != tag:
                client.put(key, data)

    def state(self):
        if self.case.is_source:
            return source_state(f"{self.bucket}/{self.case.target}", self.case.layout)
        return sorted(self.bucket.objects(self.case.target).values()) or ABSENT

    def fail(self, how, at, times=2):
        """Twice is once more than the client tries again."""
        what = f"{how} from request {at}, {times} times: {self.requests[at]}"
        self.bucket.fail(how, after=at, times=times)
        code, message = call(self.line)
        self.bucket.fail(None)
        self.bucket.requests()  # Or the proxy's log grows, and slows every call.
        assert code in (0, 4), (what, message)
        assert "damaged" not in message, (what, message)
        tags = self.tags()
        # After a failure, buckets with the same objects changed in the same way are tried once.
        outline = frozenset(
            (re.sub("[0-9a-f]{16}", "", str(key)), tag == self.start.get(key, [None])[0])
            for key, tag in tags.items()
        )
        if code == 0 or outline not in self.checked:
            self.checked.add(outline)
            state = self.state()
            # Several objects are replaced in place. In between, nothing may be readable.
            has_gap = self.case.layout or not Path(self.case.target).suffix
            assert state in (self.old, self.new) or (has_gap and state == ABSENT), what
            assert code or state == self.new, what
            # A rerun is costly, so there is one for each kind of remains.
            has_lease = any(key.name.endswith(lease.SUFFIX) for key in tags)
            remains = state == self.new, state == ABSENT, has_lease, len(tags) > len(self.start)
            if remains not in self.rerun:
                self.rerun.add(remains)
                self.check_rerun(state, what)
                tags = self.tags()
        self.restore(tags)

    def sweep(self, places, cut=True):
        for at in places:
            self.fail("503", at)
            if self.requests[at]["kind"] in WRITES:
                self.fail("lost", at)
                self.fail("503", at, FOREVER)  # This is all that a bucket sees of a death.
            elif cut and self.requests[at]["down"]:
                self.fail("cut", at)

    def check_rerun(self, state, what):
        """The same command then succeeds, and leaves nothing behind."""
        forced = "" if self.case.commits or "--force" in self.line else " --force"
        if state == self.new and self.case.target == "c.emb":
            return  # Replacing it again would make a further version.
        assert call(self.line + forced * (state != ABSENT)) == (0, ""), what
        assert self.state() == self.new, what
        if not (self.case.commits and state == self.new):  # Else the next commit clears up.
            assert len(tags := self.tags()) == self.files, (what, tags)


@pytest.fixture
def no_waiting(impatient, monkeypatch):
    """Nobody waits for a dead writer's lease."""
    monkeypatch.setattr(lease.Lease, "_has_lapsed", lambda *_: True)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "bucket"),
    list(zip((name for name in CASES if name not in NOT_IN_BUCKETS), itertools.cycle(SCHEMES))),
    indirect=["bucket"],
)
def test_any_failed_request_leaves_the_old_version_or_the_new(name, bucket, no_waiting):
    trial = BucketTrial(CASES[name], bucket)
    if name in SWEPT_WHOLE:
        trial.sweep(range(len(trial.requests)))
    else:  # Above the client, a cut reply is the same error as a refusal.
        trial.sweep(trial.unlike(trial.own_requests()), cut=False)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("case", "bucket"),
    [
        (Case("resize t.emb --rows 5200", before=("create t.emb ads:2:256",)), "s3"),
        (Case("store large.npy o.npy --force", "o.npy", ("store w.npy o.npy",)), "gs"),
    ],
    ids=["a set", "over an old file"],
    indirect=["bucket"],
)
def test_a_failed_upload_in_parts_leaves_the_old_or_the_new(case, bucket, no_waiting, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 5 * MIB)  # The least that a service takes.
    np.save("large.npy", random_rows(5200, 256))
    trial = BucketTrial(case, bucket)
    places = [at for at, request in enumerate(trial.requests) if request["kind"] in IN_PARTS]
    assert [trial.requests[at]["kind"] for at in places] == ["BEGIN", "PART", "PART", "COMPLETE"]
    trial.sweep(places)
