"""The scheduler on its own: no JAX, no table and no disk."""

import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest

from embtool.gradients.steps import Dense, Sparse
from embtool.stepping.windows import FullPass, LargeStep, Profile, SparseWindow, Windows
from tests.support import child_environment

ROW_COST = 100
PROFILES = {
    "a": Profile(10_000, ROW_COST, is_lazy=True),
    "b": Profile(10_000, ROW_COST, is_lazy=True),
    "eager": Profile(10_000, ROW_COST, is_lazy=False),
}


class ListSpill(list):
    add = list.append


def schedule(steps, memory):
    return Windows(memory, PROFILES.get, lambda: defaultdict(ListSpill)).schedule(steps)


def sparse(table, ids):
    return Sparse(table, np.asarray(ids), np.zeros((len(ids), 4), np.float32))


def dense(table, *, closing=False):
    return Dense(table, None, "test", closing)


def steps_in(work):
    """Each step of some work: its table and its gradients."""
    if isinstance(work, SparseWindow):
        return [(work.table, step) for step in work.steps]
    if isinstance(work, LargeStep):
        return [(work.table, work.gradients)]
    return [
        (table, [step] if isinstance(step, Dense) else step)
        for table, steps in work.steps.items()
        for step in steps
    ]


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
            items += [sparse(table, rng.integers(0, 10_000, size)) for size in sizes]
    return [items[index] for index in rng.permutation(len(items))]


@pytest.mark.parametrize("memory", [1, 30_000, 100_000, 10**9])
def test_each_table_gets_its_steps_whole_and_in_order_within_the_budget(memory):
    rng = np.random.default_rng(memory)
    steps = [random_step(rng) for _ in range(300)]
    taken = defaultdict(list)
    for work in schedule(steps, memory):
        for table, items in steps_in(work):
            taken[table].append(list(map(id, items)))
        if isinstance(work, SparseWindow):
            items = [item for step in work.steps for item in step]
            rows = len({row for item in items for row in item.ids.tolist()})
            assert rows * ROW_COST + sum(item.gradients.nbytes for item in items) <= memory
        if isinstance(work, LargeStep):
            assert 1 <= work.most_rows <= max(1, memory // ROW_COST)
        if not isinstance(work, FullPass):
            assert work.table != "eager"
    for table in PROFILES:
        given = ([id(item) for item in step if item.table == table] for step in steps)
        assert taken[table] == [step for step in given if step]


def test_steps_that_fit_share_one_window_for_each_table():
    steps = [[sparse("a", [1, 2]), sparse("b", [3])]] * 3
    assert outline(steps) == [(SparseWindow, ["a"] * 3), (SparseWindow, ["b"] * 3)]


def test_repeated_ids_count_once():
    same = [[sparse("a", range(100))] for _ in range(8)]
    different = [[sparse("a", range(100 * step, 100 * step + 100))] for step in range(8)]
    assert len(outline(same, 100_000)) == 1 < len(outline(different, 100_000))


def test_a_step_too_large_runs_alone_after_those_before_it():
    small, large = [sparse("a", [1])], [sparse("a", range(5000))]
    assert outline([small, small, large, small], 100_000) == [
        (SparseWindow, ["a", "a"]),
        (LargeStep, ["a"]),
        (SparseWindow, ["a"]),
    ]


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
    script = "import sys, embtool.stepping.windows, embtool.stepping.routing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=child_environment())
    assert not {b"jax", b"embtool.tableset"} & set(loaded.split())
