"""Random loads, updates, reshards and reopenings, against plain NumPy arrays."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import embtool
from tests.support import arrays_of, assert_same_bits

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


class SetAgainstArrays(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "t.emb"
        self.tables, self.steps, self.names_used = {}, {}, 0

    def teardown(self):
        shutil.rmtree(self.folder)

    def new_path(self, suffix):
        self.names_used += 1
        return self.folder / f"{self.names_used}{suffix}"

    def some_table(self, seed):
        name = sorted(self.tables)[seed % len(self.tables)]
        return name, self.tables[name]

    @initialize(target_layout=TARGETS)
    def start(self, target_layout):
        self.load("ads", 700, 5, "rmsprop", target_layout, embtool.Run())

    @rule(
        name=NAMES,
        rows=st.sampled_from([1, 3, 33, 700, 1500]),
        dim=st.sampled_from([5, 8]),
        optimizer=st.sampled_from(["rmsprop", "adagrad"]),
        target_layout=st.one_of(st.just(embtool.Target()), TARGETS),
        run=RUNS,
    )
    def load(self, name, rows, dim, optimizer, target_layout, run):
        values = np.random.default_rng(self.names_used).standard_normal((rows, dim), np.float32)
        np.save(file := self.new_path(".npy"), values)
        pick = embtool.Pick(tables=[name])
        embtool.load(
            self.path,
            file,
            pick=pick,
            optimizer=optimizer,
            replace=True,
            target=target_layout,
            run=run,
        )
        slots = {"ms": 1, "mom": 0} if optimizer == "rmsprop" else {"accumulators": 0.1}
        self.tables[name] = {"parameters": values}
        self.tables[name] |= {slot: np.full_like(values, start) for slot, start in slots.items()}
        self.steps[name] = 0

    @rule(seed=SEEDS, steps=st.integers(1, 4), count=st.sampled_from([1, 20, 120]), run=RUNS)
    def sparse_update(self, seed, steps, count, run):
        name, arrays = self.some_table(seed)
        rows, dim = arrays["parameters"].shape
        random = np.random.default_rng(seed)
        ids = random.integers(0, rows, (steps, count))
        gradients = random.standard_normal((steps, count, dim), np.float32)
        embtool.update(self.path, {f"{name}/ids": ids, f"{name}/grads": gradients}, lr=0.1, run=run)
        self.check_step(name, list(zip(ids, gradients, strict=True)))

    @rule(seed=SEEDS, run=RUNS)
    def dense_update(self, seed, run):
        name, arrays = self.some_table(seed)
        gradients = np.random.default_rng(seed).standard_normal(arrays["parameters"].shape)
        embtool.update(self.path, {f"{name}/grads": gradients}, lr=0.1, run=run)
        self.check_step(name, [(np.arange(len(gradients)), gradients)])

    def check_step(self, name, steps):
        """Touched rows agree to rounding and then become the model's. The rest stay exact."""
        arrays, actual = self.tables[name], arrays_of(self.path, name)
        for ids, gradients in steps:
            model_step(arrays, ids, gradients, 0.1)
        touched = np.concatenate([ids for ids, _ in steps])
        for array, values in arrays.items():
            np.testing.assert_allclose(actual[array], values, rtol=1e-4, atol=1e-4)
            values[touched] = actual[array][touched]
        self.steps[name] += len(steps)

    @rule(target_layout=TARGETS, run=RUNS)
    def reshard(self, target_layout, run):
        embtool.reshard(self.path, target=target_layout, run=run)

    @rule(
        suffix=st.sampled_from([".h5", ".safetensors", ".shards", ".emb"]), layout=TARGETS, run=RUNS
    )
    def reopen_from_a_copy(self, suffix, layout, run):
        copy = self.new_path(suffix)
        if suffix == ".shards":
            embtool.shard(self.path, copy, target=layout, run=run)
        elif suffix == ".emb":
            embtool.reshard(self.path, copy, target=layout, run=run)
        else:
            embtool.store(self.path, copy, run=run)
        assert embtool.diff(self.path, copy, run=run).equal
        assert embtool.verify(copy, run=run).fingerprint == embtool.verify(self.path).fingerprint
        self.path = self.new_path(".emb")
        embtool.load(self.path, copy, run=run)

    @invariant()
    def holds_what_the_model_holds(self):
        specs = embtool.inspect(self.path).tables
        assert {name: spec.step for name, spec in specs.items()} == self.steps
        for name, arrays in self.tables.items():
            assert_same_bits(arrays_of(self.path, name), arrays)


TestSetAgainstArrays = SetAgainstArrays.TestCase
TestSetAgainstArrays.settings = settings(max_examples=12, stateful_step_count=12)
