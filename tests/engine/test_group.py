"""Processes that must not be mistaken for each other, and work that must not be reused."""

import os
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.engine import resuming
from embtool.storage.location import Location
from embtool.storage.traffic import TRAFFIC
from tests.support import arrays_of, assert_same_bits, in_group, random_rows

GRADIENTS = [{"ids": np.arange(4) + 4 * rank, "grads": np.ones((4, 3))} for rank in range(2)]


def update_each_with(inputs):
    """What each process of a group says about its own gradients: a refusal, or nothing."""
    embtool.create("t.emb", "t:8:3", optimizer="sgd", target=embtool.Target(shards=2))

    def work(group):
        try:
            embtool.update("t.emb", inputs[group.rank], lr=1, run=embtool.Run(group=group))
        except Exception as error:
            return str(error)

    return in_group(len(inputs), work)


def test_processes_with_the_same_arrays_take_one_step():
    assert update_each_with([GRADIENTS[0]] * 2) == [None, None]
    before, after = (arrays_of(f"t.emb@{version}")["parameters"] for version in (1, 2))
    assert_same_bits(after, before - np.float32([[1]] * 4 + [[0]] * 4))


@pytest.mark.parametrize(
    "inputs", [GRADIENTS, ["0.npz", "1.npz"], [["0.npz"], ["0.npz"] * 2], [["0.npz"], []]]
)
def test_processes_with_gradients_of_their_own_are_refused(inputs):
    for rank, arrays in enumerate(GRADIENTS):
        np.savez(f"{rank}.npz", **arrays)
        os.utime(f"{rank}.npz", (rank, rank))
    chiefs, workers = update_each_with(inputs)
    assert "not the chief's" in workers
    assert chiefs == f"process 1: {workers}"
    assert embtool.inspect("t.emb").version == 1


def leave_a_journal(cli, monkeypatch, line):
    monkeypatch.setattr(resuming, "LONG_BYTES", 0)
    delete = Location.delete
    with monkeypatch.context() as patch:
        patch.setattr(
            Location, "delete", lambda path: 1 / 0 if ".journal" in path.name else delete(path)
        )
        cli(line, code=4)
    assert list(Path().rglob(".*.journal/0.log"))


def test_a_file_of_the_same_size_and_date_gets_none_of_anothers_rows(cli, monkeypatch):
    for seed, folder in enumerate("ab"):
        Path(folder).mkdir()
        np.save(f"{folder}/w.npy", random_rows(50, 3, seed))
        os.utime(f"{folder}/w.npy", (0, 0))
    leave_a_journal(cli, monkeypatch, "reshard a/w.npy out --shards 2")
    cli("reshard b/w.npy out --shards 2")
    assert_same_bits(arrays_of("out")["parameters"], random_rows(50, 3, 1))


def test_a_renamed_table_gets_none_of_its_namesakes_rows(cli, monkeypatch):
    cli("create t.emb a:50:3 b:50:3")
    leave_a_journal(cli, monkeypatch, "reshard t.emb out --table a --shards 2")
    cli("rename t.emb a=b b=a")
    cli("reshard t.emb out --table a --shards 2")
    assert_same_bits(arrays_of("out"), arrays_of("t.emb@1", "b"))


@pytest.mark.parametrize("format", ["orbax", "shards"])
def test_untouched_files_are_not_moved_twice(cli, monkeypatch, format):
    cli("create t.emb a:20000:8 --topology v6e-4")
    cli(f"store t.emb source --format {format}")
    line = "reshard source out --topology v6e-8"
    leave_a_journal(cli, monkeypatch, line)
    before = TRAFFIC.totals()["bytes_written"]
    cli(line)
    assert TRAFFIC.totals()["bytes_written"] - before < 20000 * 8 * 4 / 2
    assert_same_bits(arrays_of("out"), arrays_of("t.emb"))
