"""A group takes the steps that one process takes, and leaves few deltas."""

import threading

import numpy as np
import pytest

import embtool
from embtool.cluster import processes
from tests.support import arrays_of, assert_same_bits, in_group
from tests.support.update_model import random_steps


@pytest.mark.parametrize("servers", [0, 1])
def test_deltas_are_pooled_before_a_dense_step_and_after_the_last(servers):
    ids, grads = random_steps(300, 4, steps=12, count=60)
    grads = np.round(grads * 8) / 8  # Their sums are then exact in any order.
    sparse, dense = {"ids": ids, "grads": grads}, {"grads": np.ones((300, 4))}
    for path in ("alone", "shared"):
        embtool.create(path, "t:300:4", optimizer="adam", target=embtool.Target(shards=6))

    def update(path, **options):
        run = embtool.Run(memory=40_000, **options)
        return embtool.update(path, [sparse, dense, sparse], run=run).details

    expected = update("alone")
    assert in_group(3, lambda group: update("shared", group=group), servers) == [expected] * 3
    assert_same_bits(arrays_of("shared"), arrays_of("alone"))


def test_the_chief_merges_the_deltas_that_many_updates_leave():
    embtool.create("t", "t:8:2", optimizer="sgd", init="zeros", target=embtool.Target(shards=2))
    step = {"ids": np.arange(8), "grads": np.ones((8, 2))}
    for _ in range(9):  # Each leaves two deltas, and more than 16 are too many.
        in_group(2, lambda group: embtool.update("t", step, lr=1, run=embtool.Run(group=group)))
    assert embtool.inspect("t").disk.deltas == 1
    assert (arrays_of("t")["parameters"] == -9).all()


def test_a_server_keeps_the_workers_waiting_through_a_long_pass(monkeypatch):
    embtool.create("t", "t:8:2", optimizer="sgd", init="zeros", target=embtool.Target(shards=2))
    exchanged, send, heard = threading.Event(), processes.Processes._send, []

    def noted(self, *arguments):
        result = send(self, *arguments)
        if not self.is_chief:
            exchanged.set()
        return result

    def stall(work, done, total):
        if work == "stepping" and total and not done:  # Only the server has rows to step.
            exchanged.clear()
            heard.append(exchanged.wait(10))

    monkeypatch.setattr(processes, "_BUSY_SECONDS", 0.001)
    monkeypatch.setattr(processes.Processes, "_send", noted)
    step = {"ids": np.arange(8), "grads": np.ones((8, 2))}

    def update(group):
        embtool.update("t", step, lr=1, run=embtool.Run(group=group, progress=stall))

    in_group(2, update, servers=1)
    assert heard == [True]
    assert (arrays_of("t")["parameters"] == -1).all()
