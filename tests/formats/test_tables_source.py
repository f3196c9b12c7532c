"""A tables file as the source of the commands that need only shapes."""

import json
from pathlib import Path

import pytest


def write_tables(names="cab", optimizer="adagrad", **more):
    tables = [
        {"name": name, "vocabulary_size": 1000, "embedding_dim": 128, "optimizer": optimizer}
        for name in names
    ]
    Path("t.json").write_text(json.dumps({"tables": tables, **more}))


def stacks(cli, flags):
    return [
        [stack["name"] for stack in item["stacks"]]
        for item in cli.json(f"plan t.json {flags}")["topologies"]
    ]


def test_each_slice_stacks_the_tables_anew_in_the_order_of_their_names(cli):
    write_tables()
    # A table's activations take 1 MiB of the 2 MiB on 16 SparseCores, and half of that on 32.
    flags = "--topology v5p-8 --topology v5p-16 --batch-size 32768"
    assert stacks(cli, flags) == [["a_b", "c"], ["a_b_c"]]
    assert stacks(cli, f"{flags} --stack none") == [["a", "b", "c"]] * 2


@pytest.mark.parametrize(
    ("stacking", "expected"),
    [(None, ["a", "b", "c"]), ([["c", "a"]], ["c_a", "b"]), ({"mine": ["b"]}, ["a_c", "mine"])],
)
def test_listed_stacks_are_kept(cli, stacking, expected):
    write_tables(table_stacking=stacking)
    assert stacks(cli, "--topology v6e-8 --batch-size 64") == [expected]


def test_features_give_the_order_and_the_batch_size(cli):
    features = {
        name: {"name": name, "table": n, "input_shape": [32768, 1], "output_shape": [32768, 128]}
        for n, name in enumerate("xyz")
    }
    write_tables(feature_configs=features)
    assert stacks(cli, "--topology v5p-8") == [["c_a", "b"]]


@pytest.mark.parametrize(("optimizer", "arrays"), [("sgd", 1), ("adagrad", 2), ("adam", 3)])
def test_the_optimizer_gives_the_slots(cli, optimizer, arrays):
    write_tables("a", optimizer)
    assert cli.json("plan t.json")["bytes"] == 1000 * 128 * 4 * arrays


@pytest.mark.parametrize("line", ["load s.emb t.json", "store t.json o.npz", "lookup t.json 0"])
def test_commands_that_need_rows_refuse_it(cli, line):
    write_tables("a")
    cli.fails(line, "shapes but no rows")


def test_a_comment_is_named_as_the_fault(cli):
    write_tables("a")
    Path("t.json").write_text("// The model.\n" + Path("t.json").read_text())
    cli.fails("plan t.json", "line 1, column 1: not valid JSON")
