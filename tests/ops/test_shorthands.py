"""The short forms of `pick`, `target` and `memory`, and the `repr` of results."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import embtool


def test_a_name_picks_a_table_and_a_topology_is_a_target():
    rows = {name: np.full((4, 2), n, np.float32) for n, name in enumerate(["t", "0", "t0"])}
    embtool.load("s", rows, pick=list(rows))
    assert embtool.lookup("s", [1], pick="t0").parameters.tolist() == [[2, 2]]
    assert list(embtool.inspect("s", pick=["t", "0"]).tables) == ["t", "0"]
    embtool.reshard("s", "copy", pick="t0", target="v6e-16")
    copy = embtool.inspect("copy")
    assert (list(copy.tables), copy.layout.shards, copy.layout.hosts) == (["t0"], 32, 4)
    assert embtool.drop("s", pick="t0").details["tables"] == ["t0"]
    assert embtool.store("copy", "t.npz", target=None).written


@pytest.mark.parametrize("given", [{"pick": []}, {"pick": 3}, {"pick": [0]}, {"target": 8}])
def test_anything_else_is_bad_input(given):
    embtool.create("s", "t:1:1")
    with pytest.raises(embtool.BadInput, match=f"{next(iter(given))} takes a "):
        embtool.store("s", "t.npz", **given)


def test_memory_may_be_text():
    run = embtool.Run(memory="1GiB")
    assert (run.memory, embtool.Run().memory) == (2**30, 2**29)
    assert replace(run, force=True) == embtool.Run(memory=2**30, force=True)
    with pytest.raises(embtool.BadInput, match="'lots' is not a size"):
        embtool.Run(memory="lots")


def test_a_result_is_shown_in_a_few_lines():
    embtool.create("s", [f"t{n}:100:8" for n in range(26)], optimizer="adam")
    found = embtool.inspect("s", stats=True)
    rows = embtool.lookup("s", range(100), pick="t0", slots=True)
    assert max(len(repr(item)) for item in (found, rows, embtool.diff("s", "s"))) <= 1000
    assert repr(found).startswith("Inspection(name='s', format='set', version=1, layout=Layout(")
    assert "'parameters': <float32 array of shape (100, 8)>" in repr(rows)
    embtool.configure("s", settings={"lr": 1})
    assert len(repr(embtool.log("s")[0])) <= 1000


def test_one_key_is_not_taken_for_its_letters():
    embtool.create("s", "words:3:2")
    Path("keys.txt").write_text("a\nt\nat\n")
    embtool.remap("s", old_keys="keys.txt")
    assert embtool.lookup("s", keys="at").ids.tolist() == [2]


def test_one_number_or_path_stands_for_a_list():
    embtool.create("s", "t:4:2", settings={"table_id": 0}, target=embtool.Target(shards=2))
    embtool.create("s", "u:4:2")
    assert list(embtool.inspect("s", pick=embtool.Pick(table_ids=0)).tables) == ["t"]
    embtool.shard("s", "first", shard_ids=0)
    assert [embtool.inspect(file).shard for file in Path("first").iterdir()] == [0]
    rows = [embtool.lookup("s", [1], pick="t")]
    assert embtool.save_rows(rows, "rows.npy", inputs="./s") == 1
    with pytest.raises(embtool.BadInput, match="overlaps its source"):
        embtool.save_rows(rows, "first/rows.npy", inputs="first")


def test_a_reserve_may_be_text():
    (planned,) = embtool.plan("t:8:8", topologies="v5p-8", reserve="1GiB").slices
    assert planned.reserve == 2**30


def test_a_number_given_as_a_key_is_no_id():
    embtool.load("s", np.array([[1, 0], [0, 1], [1, 0.1]], np.float32))
    Path("keys.txt").write_text("1\n2\n0\n")
    embtool.remap("s", old_keys="keys.txt")
    assert embtool.find("s", near_key=1).tables[0].ids.tolist() == [2, 1]
    assert embtool.lookup("s", keys=[1, 0]).ids.tolist() == [0, 2]
    embtool.reset("s", keys=[2], init="zeros")
    assert embtool.lookup("s", range(3)).parameters.any(axis=1).tolist() == [True, False, True]
    with pytest.raises(embtool.BadInput, match="--near must be a whole number"):
        embtool.find("s", near="1")


def test_counts_may_be_numpys():
    two = np.int64(2)
    embtool.create("s", "t:1:2", target=embtool.Target(shards=two, hosts=two, batch_size=two))
    assert embtool.resize("s", two).details["rows"] == 2
    assert embtool.configure("s", keep=two).details["keep"] == 2
    assert embtool.rollback("s", two).version == 4
    with pytest.raises(embtool.BadInput, match="--rows must be a whole number"):
        embtool.resize("s", 2.5)
