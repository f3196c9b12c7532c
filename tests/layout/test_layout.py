"""Placement, stacks and topologies, against TensorFlow's answers and plain enumeration."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embtool
from embtool.layout.layout import Layout, Limits
from embtool.layout.stacking import pad_stack, rotated_stack
from embtool.layout.target import Target, resolve_layout
from embtool.tables.table import parse_shape
from tests.support import FIXTURES
from tests.support.placements import ids_by_shard, placements

SHARDING = json.loads((FIXTURES / "sharding.json").read_text())


@pytest.mark.parametrize("strategy", ["div", "mod"])
@pytest.mark.parametrize(
    "case", SHARDING["lookup"], ids=lambda case: f"{case['rows']}/{case['shards']}"
)
def test_ids_lie_where_tensorflow_looks_for_them(cli, case, strategy):
    cli(f"create t.emb t:{case['rows']}:3 --shards {case['shards']} --strategy {strategy}")
    where = cli.json(f"lookup t.emb {' '.join(map(str, range(case['rows'])))} --where")["where"]
    assert [[place["shard"], place["offset"]] for place in where] == case[strategy]


@pytest.mark.parametrize("case", SHARDING["stacker"], ids=lambda case: str(case["num_partitions"]))
def test_stacks_are_padded_and_rotated_as_tensorflow_does(case):
    per_chip = case["sc_per_partition"]
    shards = case["num_partitions"] * per_chip
    tables = {
        item["name"]: parse_shape(f"{item['name']}:{item['rows']}:{item['dim']}")
        for item in case["tables"]
    }
    for expected in case["layouts"]:
        name, stack_name = expected["table_name"], expected["stacked_table_name"]
        members = [
            item["table_name"]
            for item in case["layouts"]
            if item["stacked_table_name"] == stack_name
        ]
        stack = rotated_stack(stack_name, members, shards, per_chip)
        padded = pad_stack(stack, tables, shards)
        placement = Layout("sparsecore", shards, stacks=(stack,)).placement(tables[name])
        assert placement.rotation == expected["sparse_core_shard_rotation"]
        assert padded.row_offsets[name] == expected["sparse_core_shard_row_offset"]
        assert padded.shard_rows == expected["total_rows_per_sparse_core_shard"]
        assert [padded.padded_rows[name], padded.width] == expected["unsharded_padded_shape"]


@given(placements(), st.data())
def test_the_arithmetic_agrees_with_enumeration(placement, data):
    expected = ids_by_shard(placement)
    shards, rows = placement.locate(np.arange(placement.rows))
    assert [expected[shard][row] for shard, row in zip(shards, rows, strict=True)] == list(
        range(placement.rows)
    )
    assert placement.id_at(shards, rows).tolist() == list(range(placement.rows))
    sizes = [len(ids) for ids in expected]
    assert placement.shard_rows(np.arange(placement.shards)).tolist() == sizes
    assert (
        placement.rows_before(np.arange(placement.shards + 1)).tolist()
        == np.cumsum([0, *sizes]).tolist()
    )
    start = data.draw(st.integers(0, placement.rows - 1))
    wanted = list(range(start, data.draw(st.integers(start + 1, placement.rows))))
    seen = []
    for shard, row, part in placement.slabs(wanted[0], wanted[-1] + 1):
        assert wanted[part] == expected[shard][row : row + len(wanted[part])]
        seen += wanted[part]
    assert sorted(seen) == wanted


@pytest.mark.parametrize(
    ("name", "strategy", "shards", "hosts"),
    [
        ("v2-8", "div", 1, 1),
        ("v3-32", "div", 4, 4),
        ("v4-16", "div", 2, 2),
        ("v5litepod-16", "div", 4, 4),
        ("v5p-8", "sparsecore", 16, 1),
        ("V5P:2x2x2", "sparsecore", 32, 2),
        ("v5p-16384", "sparsecore", 32768, 2048),
        ("v6e-1", "sparsecore", 2, 1),
        ("v6e-8", "sparsecore", 16, 1),
        ("v6e:4x4", "sparsecore", 32, 4),
        ("tpu7x-16", "sparsecore", 32, 2),
        ("tpu7x-2", "sparsecore", 4, 1),
        ("tpu7x:1x1x1", "sparsecore", 4, 1),
    ],
)
def test_topologies(name, strategy, shards, hosts):
    layout = resolve_layout(Target(topology=name), None, [])
    assert (layout.strategy, layout.shards, layout.hosts) == (strategy, shards, hosts)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--topology v5q-16", ["Did you mean"]),
        ("--topology v6e-12", ["no slice", "16"]),
        ("--topology v5p-4", ["multiples of 8"]),
        ("--topology tpu7x-4", ["2 and multiples of 8"]),
        ("--topology big", ["like v5p-16"]),
        ("--topology v5p-8 --shards 4", ["not both"]),
        ("--topology v3-8 --strategy sparsecore", ["no SparseCores"]),
        ("--shards 0", ["1 to"]),
        ("--shards 99999999", ["1 to"]),
        ("--shards 5 --hosts 2", ["divides"]),
        ("--shards 4 --strategy mood", ["'mod'"]),
        ("--shards 4 --stack auto", ["sparsecore"]),
    ],
)
def test_impossible_layouts_are_refused(cli, tmp_path, flags, words):
    cli.fails(f"create t.emb t:10:4 {flags}", *words)
    assert not list(tmp_path.iterdir())


def test_an_omitted_strategy_keeps_mod_and_stacks_outlast_it(cli):
    def layout_after(flags):
        cli(f"reshard t.emb {flags}")
        return embtool.inspect("t.emb").layout

    cli("create t.emb a:99:8 b:9:5 wide:9:9 --topology v5p-8 --stack auto --batch-size 64")
    assert layout_after("--shards 6").strategy == "div"
    assert layout_after("--strategy mod").shards == 6
    assert layout_after("--topology v3-32").strategy == "mod"
    assert cli.json("lookup t.emb 0 --table b --where")["where"][0]["shard"] == 0
    (stack,) = layout_after("--topology v6e-8").stacks
    assert (stack.name, stack.tables, stack.rotations) == ("a_b", ("a", "b"), (0, 2))
    assert cli.json("lookup t.emb 0 --table b --where")["where"][0]["shard"] == 2
    assert layout_after("--stack none").stacks == ()


def test_limits_grow_with_the_partition_and_never_shrink():
    limits = Limits(64, 48, shards=32, batch_size=4096)
    assert limits.scaled_to(16, 4096) == Limits(256, 192, 16, 4096, estimated=True)
    assert limits.scaled_to(32, 8192) == Limits(128, 96, 32, 8192, estimated=True)
    assert limits.scaled_to(64, 4096) == limits
