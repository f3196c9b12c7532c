"""The scheduler on its own: no JAX and no table."""

import itertools
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest

from embtool.gradients.steps import Dense, Sparse
from embtool.stepping.runs import IdIndex
from embtool.stepping.scheduler import FullPass, Profile, Scheduler, SparsePass
from tests.support import child_environment

ALL_IDS, ROW_COST = IdIndex(np.arange(10_000)), 100
PROFILES = {
    "a": Profile(10**7, ROW_COST, is_lazy=True),
    "b": Profile(10**7, ROW_COST, is_lazy=True),
    "small": Profile(1000, ROW_COST, is_lazy=True),
    "eager": Profile(10**7, ROW_COST, is_lazy=False),
}
SERIALS = itertools.count()


def schedule(steps, memory):
    return Scheduler(memory, PROFILES.get).schedule(steps)


def sparse(table, ids):
    """No two gradient rows are alike."""
    serials = np.fromiter(SERIALS, np.float32, len(ids))
    return Sparse(table, np.asarray(ids, np.int64), serials[:, None].repeat(4, axis=1))


def dense(table, *, closing=False):
    return Dense(table, None, str(next(SERIALS)), closing)


def rows_in(runs):
    """The step, the id and the first value of each gradient row."""
    for run in runs:
        steps, ids, gradients = run.find(ALL_IDS)
        yield from zip(steps, ids, gradients.slice(0, gradients.rows)[:, 0], strict=True)


def by_id(rows):
    """An id's gradients stay in their order."""
    return sorted(rows, key=lambda row: row[0])


def steps_in(work):
    """Each step of some work: its table and its gradients."""
    if isinstance(work, FullPass):
        return [
            (table, step if isinstance(step, Dense) else by_id(row[1:] for row in rows_in(step)))
            for table, steps in work.steps.items()
            for step in steps
        ]
    steps, last = [[] for _ in range(work.steps)], -1
    for rows in filter(None, (list(rows_in(batch)) for batch in work.batches)):
        assert min(rows)[0] > last
        last = max(rows)[0]
        for row in rows:
            steps[row[0]].append(row[1:])
    return [(work.table, by_id(step)) for step in steps]


def outline(steps, memory=1 << 20):
    return [
        (type(work), [table for table, _ in steps_in(work)]) for work in schedule(steps, memory)
    ]


def random_step(rng):
    items = []
    for table in PROFILES:
        if rng.random() < 0.1:
            items.append(dense(table, closing=rng.random() < 0.3))
        else:
            sizes = rng.choice([0, 5, 60, 200], rng.integers(0, 4))
            items += [sparse(table, rng.integers(0, 300, size) * 33) for size in sizes]
    return [items[index] for index in rng.permutation(len(items))]


def given(items):
    if isinstance(items[0], Dense):
        return items[0]
    return by_id(row for item in items for row in zip(item.ids, item.gradients[:, 0], strict=True))


@pytest.mark.parametrize("memory", [1, 30_000, 1_000_000, 10**9])
def test_each_table_gets_its_steps_whole_and_in_order_within_the_budget(memory):
    rng = np.random.default_rng(memory)
    steps = [random_step(rng) for _ in range(150)]
    taken = defaultdict(list)
    for work in schedule(steps, memory):
        for table, gradients in steps_in(work):
            taken[table].append(gradients)
        if isinstance(work, SparsePass):
            assert 1 <= work.range_rows <= max(1, memory // ROW_COST)
            assert work.table != "eager"
    for table in PROFILES:
        own = ([item for item in step if item.table == table] for step in steps)
        assert taken[table] == [given(items) for items in own if items]


def test_a_few_steps_share_one_pass_for_each_table_and_need_no_scratch(scratch_writes):
    steps = [[sparse("a", [1, 2]), sparse("b", [3])]] * 3
    assert outline(steps) == [(SparsePass, ["a"] * 3), (SparsePass, ["b"] * 3)]
    assert not scratch_writes


def test_steps_beyond_the_memory_wait_in_scratch_for_the_same_pass(scratch_writes):
    small, large = [sparse("a", [1])], [sparse("a", range(5000))]
    assert outline([small, large, large, small], 100_000) == [(SparsePass, ["a"] * 4)]
    assert sum(scratch_writes) >= 2 * large[0].gradients.nbytes


def test_a_table_smaller_than_the_memory_needs_no_scratch(scratch_writes):
    assert len(outline([[sparse("small", range(500))]] * 100)) > 1
    assert not scratch_writes


@pytest.mark.parametrize("free", [10**12, 10**6], ids=["the table", "the disk"])
def test_an_endless_stream_takes_no_more_scratch_than(monkeypatch, scratch_writes, free):
    monkeypatch.setattr(
        "embtool.stepping.scheduler.free_scratch_bytes", lambda: free - sum(scratch_writes)
    )
    step = Sparse("a", np.arange(100), np.zeros((100, 512), np.float32))
    for _ in itertools.islice(schedule(itertools.repeat([step]), 1 << 21), 3):
        assert (
            0 < sum(scratch_writes) <= min(PROFILES["a"].table_bytes + step.gradients.nbytes, free)
        )
        scratch_writes.clear()


def test_very_many_small_steps_do_not_all_wait_for_one_pass():
    first = next(schedule(itertools.repeat([sparse("a", [1])]), 1 << 20))
    assert 100 < first.steps < 1000


def test_full_steps_share_a_pass_but_keep_few_files_open():
    assert outline([[dense("a"), sparse("eager", [1])]] * 2) == [
        (FullPass, ["a", "a", "eager", "eager"])
    ]
    assert [len(tables) for _, tables in outline([[dense("a")]] * 70)] == [32, 32, 6]


def test_an_input_that_closes_is_applied_before_the_next_step_is_read():
    events = []

    def steps():
        yield [dense("a")]
        yield [dense("a", closing=True)]
        events.append("closed")
        yield [dense("a")]

    for work in schedule(steps(), 1 << 20):
        events.append(len(work.steps["a"]))
    assert events == [2, "closed", 1]


def test_scheduling_needs_neither_jax_nor_table_sets():
    modules = "embtool.stepping.scheduler, embtool.stepping.routing"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=child_environment())
    assert not {b"jax", b"embtool.tableset"} & set(loaded.split())
