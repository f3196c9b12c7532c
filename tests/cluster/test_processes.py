"""An error in one process reaches all, with threads in place of the network."""

import time

import pytest

from embtool.cluster import processes
from embtool.errors import BadInput, Conflict, EmbtoolError, SystemFailure
from tests.support import in_group


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (BadInput("no such id."), BadInput, "no such id."),
        (Conflict("busy."), Conflict, "busy."),
        (OSError("disk full"), SystemFailure, "disk full."),
        (KeyboardInterrupt(), SystemFailure, "it was interrupted."),
    ],
)
def test_the_others_hear_the_kind_and_the_cause_and_can_go_on(failing, error, kind, message):
    def work(group):
        if group.rank == failing:
            assert group.fail(error)
        else:
            with pytest.raises(kind) as heard:
                group.barrier()
            assert str(heard.value) == f"process {failing}: {message}"
            assert group.fail(heard.value)  # Which tells nobody a second time.
        return group.collect(group.rank)

    assert in_group(3, work) == [[0, 1, 2]] * 3


def test_with_a_process_lost_nobody_is_known_to_have_stopped():
    def work(group):
        if group.is_chief:
            return None
        with pytest.raises(EmbtoolError) as lost:
            group.barrier()
        return group.fail(lost.value)

    assert in_group(3, work) == [None, False, False]


def test_a_worker_that_fails_with_the_chief_learns_the_chiefs_cause():
    def work(group):
        group.fail(OSError("disk full" if group.is_chief else "no such file"))
        return group.chiefs_failure and str(group.chiefs_failure)

    assert in_group(2, work) == [None, "process 0: disk full."]


def test_keepalives_are_not_taken_for_the_chiefs_answer(monkeypatch):
    monkeypatch.setattr(processes, "_BUSY_SECONDS", 0.001)

    def slow_answer():
        time.sleep(0.05)
        return 42

    assert in_group(3, lambda group: group.from_chief(slow_answer)) == [42] * 3
