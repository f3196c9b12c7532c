"""Random sequences of the commands that change a set, against plain NumPy arrays."""

import copy
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import event, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import embtool
from embtool.storage.inputs import locate
from tests.support import arrays_of, assert_same_bits
from tests.support.keys import keys_of, write_keys

INITIAL = {"ms": 1, "mom": 0, "accumulators": 0.1}
ROWS = st.sampled_from([1, 3, 33, 700, 1500])
KEEPS = st.integers(1, 4)
NAMES = st.sampled_from(["ads", "user/id", "a.b c"])
SEEDS = st.integers(0, 2**16)
RUNS = st.sampled_from([12_000, 60_000, 1 << 29]).map(lambda memory: embtool.Run(memory=memory))
TARGETS = st.one_of(
    st.builds(
        embtool.Target,
        topology=st.sampled_from(["v5p-8", "v5p-16", "v6e-4", "tpu7x-16"]),
        stack=st.sampled_from(["keep", "auto", "none"]),
        batch_size=st.just(256),
    ),
    st.builds(
        lambda per_host, hosts, strategy: embtool.Target(
            shards=per_host * hosts, hosts=hosts, strategy=strategy
        ),
        st.integers(1, 5),
        st.integers(1, 3),
        st.sampled_from(["div", "mod", "sparsecore"]),
    ),
)


def picking(name):
    return embtool.Pick(tables=[name])


def model_step(arrays, ids, gradients, lr):
    summed = np.zeros(arrays["parameters"].shape)
    np.add.at(summed, ids, gradients)
    rows = np.unique(ids)
    g = summed[rows]
    if "ms" in arrays:
        arrays["ms"][rows] = 0.9 * arrays["ms"][rows] + 0.1 * g**2
        arrays["mom"][rows] = lr * g / np.sqrt(arrays["ms"][rows] + 1e-10)
        arrays["parameters"][rows] -= arrays["mom"][rows]
    else:
        arrays["accumulators"][rows] += g**2
        arrays["parameters"][rows] -= lr * g / np.sqrt(arrays["accumulators"][rows])


@dataclass
class ModelTable:
    arrays: dict
    step: int = 0
    keys: list | None = None

    @property
    def shape(self):
        return self.arrays["parameters"].shape


@dataclass
class ModelVersion:
    """`rows_from` is the version that last wrote this one's rows; a rollback brings it along."""

    tables: dict
    rows_from: int


class SetAgainstArrays(RuleBasedStateMachine):
    """A rule runs a command, does the same to `tables`, and tells `record` of the commit.

    With a `bucket`, the sets and their copies lie there.
    """

    def __init__(self, bucket=None):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.home = f"{bucket}/{self.folder.name}" if bucket else self.folder
        self.tables, self.names_used = {}, 0
        self.begin_history()

    def teardown(self):
        shutil.rmtree(self.folder)

    def new_path(self, suffix):
        self.names_used += 1
        return self.folder / f"{self.names_used}{suffix}"

    def new_output(self, suffix):
        return f"{self.home}/{self.new_path(suffix).name}"

    def some_table(self, seed):
        name = sorted(self.tables)[seed % len(self.tables)]
        return name, self.tables[name]

    def begin_history(self):
        self.path = self.new_output(".emb")
        self.version, self.versions, self.row_versions, self.keep = 0, {}, [], 10
        self.to_check = set()

    def record(self, command, commit, *, wrote_rows, rows_from=None):
        event(command)  # Counted by --hypothesis-show-statistics.
        self.version += 1
        assert (commit.version, commit.committed) == (self.version, True)
        if wrote_rows:
            self.row_versions.append(self.version)
        if rows_from is None:
            rows_from = self.version if wrote_rows else self.versions[self.version - 1].rows_from
        self.versions[self.version] = ModelVersion(copy.deepcopy(self.tables), rows_from)
        self.to_check |= {self.version - 1, self.version}
        self.retain(self.keep)

    def retain(self, keep):
        """Keep the last `keep` versions that wrote rows, and all since the oldest of them."""
        if len(self.row_versions) <= keep:
            return
        event("old versions go")
        self.row_versions = self.row_versions[-keep:]
        oldest = self.row_versions[0]
        self.versions = {number: item for number, item in self.versions.items() if number >= oldest}
        self.to_check |= self.versions.keys()  # The files that went must not be theirs.

    @initialize(target_layout=TARGETS, keyed=st.booleans())
    def start(self, target_layout, keyed):
        self.load("ads", 700, 5, "rmsprop", target_layout, embtool.Run())
        self.load("user/id", 33, 5, "adagrad", embtool.Target(), embtool.Run())
        if keyed:
            self.attach_keys(0, embtool.Run())

    @rule(
        name=NAMES,
        rows=ROWS,
        dim=st.sampled_from([5, 8]),
        optimizer=st.sampled_from(["rmsprop", "adagrad"]),
        target_layout=st.one_of(st.just(embtool.Target()), TARGETS),
        run=RUNS,
    )
    def load(self, name, rows, dim, optimizer, target_layout, run):
        values = np.random.default_rng(self.names_used).standard_normal((rows, dim), np.float32)
        np.save(file := self.new_path(".npy"), values)
        commit = embtool.load(
            self.path,
            file,
            pick=picking(name),
            optimizer=optimizer,
            replace=True,
            target=target_layout,
            run=run,
        )
        slots = ["ms", "mom"] if optimizer == "rmsprop" else ["accumulators"]
        initial = {slot: np.full_like(values, INITIAL[slot]) for slot in slots}
        self.tables[name] = ModelTable({"parameters": values, **initial})
        self.record("load", commit, wrote_rows=True)

    @rule(seed=SEEDS, steps=st.integers(1, 4), count=st.sampled_from([1, 20, 120]), run=RUNS)
    def sparse_update(self, seed, steps, count, run):
        name, table = self.some_table(seed)
        rows, dim = table.shape
        random = np.random.default_rng(seed)
        ids = random.integers(0, rows, (steps, count))
        gradients = random.standard_normal((steps, count, dim), np.float32)
        given = {f"{name}/ids": ids, f"{name}/grads": gradients}
        commit = embtool.update(self.path, given, lr=0.1, run=run)
        self.check_step(name, list(zip(ids, gradients, strict=True)))
        self.record("sparse update", commit, wrote_rows=True)

    @rule(seed=SEEDS, run=RUNS)
    def dense_update(self, seed, run):
        name, table = self.some_table(seed)
        gradients = np.random.default_rng(seed).standard_normal(table.shape)
        commit = embtool.update(self.path, {f"{name}/grads": gradients}, lr=0.1, run=run)
        self.check_step(name, [(np.arange(len(gradients)), gradients)])
        self.record("dense update", commit, wrote_rows=True)

    def check_step(self, name, steps):
        """Touched rows agree to rounding and then become the model's. The rest stay exact."""
        table, actual = self.tables[name], arrays_of(self.path, name)
        for ids, gradients in steps:
            model_step(table.arrays, ids, gradients, 0.1)
        touched = np.concatenate([ids for ids, _ in steps])
        for array, values in table.arrays.items():
            np.testing.assert_allclose(actual[array], values, rtol=1e-4, atol=1e-4)
            values[touched] = actual[array][touched]
        table.step += len(steps)

    @rule(seed=SEEDS, dense=st.booleans(), on_a_slot=st.booleans(), run=RUNS)
    def axpy(self, seed, dense, on_a_slot, run):
        """The factors are powers of two, so that the model's float32 sums are exact too."""
        name, table = self.some_table(seed)
        array = list(table.arrays)[1 if on_a_slot else 0]
        (rows, dim), y = table.shape, table.arrays[array]
        random = np.random.default_rng(seed)
        ids, values = random.integers(0, rows, 20), random.random((20, dim), np.float32)
        terms = [(0.25, {"ids": ids, "values": values})]
        summed = np.zeros_like(y)
        np.add.at(summed, ids, values)
        if dense:
            x = random.random((rows, dim), np.float32)
            terms.insert(0, (2.0, x))
            y[:] = 0.5 * y + 2 * x
        y[ids] += 0.25 * summed[ids]
        scale = 0.5 if dense else 1.0
        commit = embtool.axpy(
            self.path, terms, scale=scale, array=array, pick=picking(name), run=run
        )
        self.record("dense axpy" if dense else "sparse axpy", commit, wrote_rows=True)

    @rule(seed=SEEDS, change=st.sampled_from([-600, -30, -1, 1, 40, 900]), run=RUNS)
    def resize(self, seed, change, run):
        name, table = self.some_table(seed)
        old = table.shape[0]
        rows = max(1, old + change)
        options = {"pick": picking(name), "seed": self.names_used, "run": replace(run, force=True)}
        self.names_used += 1
        if rows > old and table.keys:
            with pytest.raises(embtool.BadInput, match="has keys"):
                embtool.resize(self.path, rows, **options)
        elif rows != old:
            commit = embtool.resize(self.path, rows, **options)
            self.move_rows(name, [row if row < old else None for row in range(rows)])
            table.keys = table.keys and table.keys[:rows]
            self.record("grow" if rows > old else "shrink", commit, wrote_rows=True)

    def new_keys(self, count):
        self.names_used += 1
        return [f"clé {self.names_used}/{number}" for number in range(count)]

    def attach_keys(self, seed, run):
        name, table = self.some_table(seed)
        table.keys = self.new_keys(table.shape[0])
        write_keys(file := self.new_path(".txt"), table.keys)
        commit = embtool.remap(self.path, old_keys=file, pick=picking(name), run=run)
        self.record("attach keys", commit, wrote_rows=True)

    @rule(seed=SEEDS, kept_share=st.sampled_from([0.7, 1, 0]), added=ROWS, run=RUNS)
    def remap(self, seed, kept_share, added, run):
        name, table = self.some_table(seed)
        if table.keys is None:
            self.attach_keys(seed, run)
        random = np.random.default_rng(seed)
        keys = [key for key in table.keys if random.random() < kept_share] + self.new_keys(added)
        random.shuffle(keys)
        write_keys(file := self.new_path(".txt"), keys)
        commit = embtool.remap(self.path, file, pick=picking(name), run=run)
        old_ids = {key: row for row, key in enumerate(table.keys)}
        self.move_rows(name, [old_ids.get(key) for key in keys])
        table.keys = keys
        self.record("remap", commit, wrote_rows=True)

    @rule(seed=SEEDS, added=ROWS, dropped=st.sampled_from([0, 0, 2]), run=RUNS)
    def add_and_drop_keys(self, seed, added, dropped, run):
        name, table = self.some_table(seed)
        if table.keys is None:
            self.attach_keys(seed, run)
        gone, new = table.keys[1 : 1 + dropped], self.new_keys(added)
        write_keys(add := self.new_path(".txt"), [table.keys[0], *new])
        write_keys(drop := self.new_path(".txt"), gone)
        commit = embtool.remap(self.path, add_keys=add, drop_keys=drop, pick=picking(name), run=run)
        kept = [row for row, key in enumerate(table.keys) if key not in gone]
        self.move_rows(name, [*kept, *[None] * added])
        table.keys = [*(table.keys[row] for row in kept), *new]
        self.record("evict" if gone else "add keys", commit, wrote_rows=True)

    def move_rows(self, name, origins):
        """Row i takes row `origins[i]`. For None it gets initial slots, and parameters like no
        other row's, which then become the model's."""
        table = self.tables[name]
        is_new = np.array([origin is None for origin in origins])
        seeded = arrays_of(self.path, name)["parameters"][is_new]
        unseen = set(map(bytes, seeded)) - set(map(bytes, table.arrays["parameters"]))
        assert len(unseen) == len(seeded)
        for array, values in table.arrays.items():
            moved = table.arrays[array] = values[[origin or 0 for origin in origins]]
            moved[is_new] = seeded if array == "parameters" else INITIAL[array]

    @rule(seed=SEEDS, new=NAMES, run=RUNS)
    def rename(self, seed, new, run):
        old, _ = self.some_table(seed)
        if new == old:
            new = self.new_path("-renamed").name
        names = {old: new, new: old} if new in self.tables else {old: new}
        commit = embtool.rename(self.path, names, run=run)
        self.tables = {names.get(name, name): table for name, table in self.tables.items()}
        self.record("swap names" if len(names) == 2 else "rename", commit, wrote_rows=False)

    @rule(seed=SEEDS, run=RUNS)
    def drop(self, seed, run):
        name, _ = self.some_table(seed)
        if len(self.tables) == 1:
            with pytest.raises(embtool.BadInput, match="without tables"):
                embtool.drop(self.path, pick=picking(name), run=run)
        else:
            commit = embtool.drop(self.path, pick=picking(name), run=run)
            del self.tables[name]
            self.record("drop", commit, wrote_rows=True)

    @rule(target_layout=TARGETS, run=RUNS)
    def reshard(self, target_layout, run):
        data = locate(self.path) / "data"
        before = set(data.names())
        commit = embtool.reshard(self.path, target=target_layout, run=run)
        if commit.committed:
            self.record("reshard", commit, wrote_rows=not before >= set(data.names()))

    @rule(seed=SEEDS, run=RUNS)
    def rollback(self, seed, run):
        earlier = sorted(self.versions)[:-1] or [self.version]
        number = earlier[seed % len(earlier)]
        commit = embtool.rollback(self.path, number, run=run)
        old, now = self.versions[number], self.versions[self.version]
        self.tables = copy.deepcopy(old.tables)
        if commit.committed:
            wrote_rows = old.rows_from != now.rows_from
            self.record("rollback", commit, wrote_rows=wrote_rows, rows_from=old.rows_from)
        else:
            self.check_tables(self.path, self.tables)

    @rule(run=RUNS)
    def compact(self, run):
        commit = embtool.compact(self.path, run=run)
        assert embtool.inspect(self.path).disk.deltas == 0
        if commit.committed:
            self.record("compact", commit, wrote_rows=True)

    @rule(keep=KEEPS, run=RUNS)
    def prune(self, keep, run):
        commit = embtool.prune(self.path, keep=keep, run=run)
        if len(self.row_versions) > keep:
            self.record("prune", commit, wrote_rows=False)
            self.retain(keep)
        else:
            assert not commit.committed

    @rule(keep=KEEPS, run=RUNS)
    def configure_retention(self, keep, run):
        commit = embtool.configure(self.path, keep=keep, run=run)
        if keep != self.keep:
            self.keep = keep
            self.record("configure --keep", commit, wrote_rows=False)

    @rule(
        suffix=st.sampled_from([".h5", ".safetensors", ".shards", ".emb"]), layout=TARGETS, run=RUNS
    )
    def reopen_from_a_copy(self, suffix, layout, run):
        other = self.new_output(suffix)
        if suffix == ".shards":
            embtool.shard(self.path, other, target=layout, run=run)
        elif suffix == ".emb":
            embtool.reshard(self.path, other, target=layout, run=run)
        else:
            embtool.store(self.path, other, run=run)
        assert embtool.diff(self.path, other, run=run).equal
        assert embtool.verify(other, run=run).fingerprint == embtool.verify(self.path).fingerprint
        if suffix == ".shards":  # These have no place for keys.
            self.tables = {name: replace(item, keys=None) for name, item in self.tables.items()}
        self.begin_history()
        self.record("reopen", embtool.load(self.path, other, run=run), wrote_rows=True)

    def check_tables(self, source, tables):
        steps = {name: spec.step for name, spec in embtool.inspect(source).tables.items()}
        assert steps == {name: table.step for name, table in tables.items()}
        for name, table in tables.items():
            assert_same_bits(arrays_of(source, name), table.arrays)
            assert keys_of(source, name) == table.keys

    @invariant()
    def versions_hold_what_the_model_holds(self):
        kept = sorted(self.versions, reverse=True)
        assert [entry.version for entry in embtool.log(self.path)] == kept
        for number in sorted({*self.to_check.intersection(kept), kept[-1]}):
            self.check_tables(f"{self.path}@{number}", self.versions[number].tables)
        self.to_check = set()
        if kept[-1] > 1:
            with pytest.raises(embtool.BadInput, match="pruned"):
                embtool.inspect(f"{self.path}@{kept[-1] - 1}")
        assert embtool.verify(self.path, quick=True).ok


def test_a_short_walk():
    run_state_machine_as_test(
        SetAgainstArrays, settings=settings(max_examples=12, stateful_step_count=12)
    )


@pytest.mark.slow
def test_a_long_walk():
    run_state_machine_as_test(
        SetAgainstArrays, settings=settings(max_examples=15, stateful_step_count=30)
    )


@pytest.mark.oracle
def test_a_walk_in_a_bucket(bucket):
    run_state_machine_as_test(
        lambda: SetAgainstArrays(bucket), settings=settings(max_examples=2, stateful_step_count=10)
    )
