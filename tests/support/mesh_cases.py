"""Cases for 8 simulated devices. `test_mesh.py` runs this file, in a process that has them."""

from dataclasses import replace
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import save_file

import embtool
from embtool import BadInput, Run, Target
from embtool.ops.move.mesh.mesh import from_mesh, to_mesh
from tests.support import arrays_of, assert_same_bits, files_under, random_rows

MESH = Mesh(np.array(jax.devices()), ("x",))
V6E = Target(topology="v6e-8", stack="auto", batch_size=64)
SHAPES = {"a": (1003, 12), "b": (5, 9), "c": (300, 3)}
STACKS = {"a_b": ("a", "b"), "c": ("c",)}


@pytest.fixture
def tables():
    tables = {
        name: {
            "parameters": random_rows(*shape, seed),
            "accumulators": random_rows(*shape, seed + 9),
            "seen": np.arange(shape[0], dtype=np.int32),
        }
        for seed, (name, shape) in enumerate(SHAPES.items())
    }
    np.savez("t.npz", **{f"{t}/{a}": tables[t][a] for t in tables for a in tables[t]})
    embtool.load("s", "t.npz", optimizer="adagrad", target=Target(shards=3))
    return tables


def stacked(members, shards, stride, padding):
    """The placement rule, an id at a time."""
    lengths = [-(-len(values) // (8 * shards)) * 8 for values in members]
    width = [-(-max(values.shape[1] for values in members) // 8) * 8] if members[0].ndim > 1 else []
    out = np.full((shards, sum(lengths), *width), padding, members[0].dtype)
    for k, values in enumerate(members):
        for i, row in enumerate(values):
            place = ((i + k * stride) % shards, sum(lengths[:k]) + i // shards)
            out[(*place, *map(slice, row.shape))] = row
    return out.reshape(-1, *width)


@pytest.mark.parametrize("memory", [1 << 17, 1 << 29])
def test_rows_lie_where_the_placement_rule_says(tables, memory):
    placed = to_mesh("s", MESH, target=V6E, run=Run(memory=memory))
    assert list(placed.arrays) == list(STACKS)
    for stack, names in STACKS.items():
        for array, padding in (("parameters", 0), ("accumulators", 0.1), ("seen", 0)):
            expected = stacked([tables[name][array] for name in names], 16, 2, padding)
            assert_same_bits(np.asarray(placed.arrays[stack][array]), expected)
    assert placed.arrays["c"]["parameters"].sharding == NamedSharding(
        MESH, PartitionSpec("x", None)
    )


@pytest.mark.parametrize("path", ["s", "new"])
def test_trained_arrays_come_back_without_their_padding(tables, path):
    placed = to_mesh("s", Mesh(MESH.devices.reshape(2, 4)[::-1], ("x", "y")), target=V6E)
    trained = jax.tree.map(lambda values: values + 1, placed.arrays)
    assert from_mesh(path, trained, like=placed, step=40, run=Run(memory=1 << 18)).committed
    for name, arrays in tables.items():
        assert_same_bits(arrays_of(path, name), {key: x + 1 for key, x in arrays.items()})
    found = embtool.inspect(path)
    assert found.layout.shards == {"s": 3, "new": 16}[path]
    assert (found.tables["a"].step, found.tables["a"].optimizer.name) == (40, "adagrad")


def test_every_bit_survives_both_ways():
    values = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(-1, 4)
    save_file({"parameters": values}, "t.safetensors")
    placed = to_mesh("t.safetensors", MESH, target=Target(shards=8), run=Run(memory=1 << 20))
    from_mesh("s", placed.arrays, like=placed)
    assert_same_bits(arrays_of("s")["parameters"], values)


def test_a_sparsecore_set_keeps_its_layout_and_a_dry_run_describes_it(tables):
    embtool.reshard("s", target=replace(V6E, topology="v5p-16"))
    shapes = to_mesh("s", MESH, run=Run(dry_run=True))
    assert shapes.layout == embtool.inspect("s").layout
    expected = stacked([tables[name]["parameters"] for name in "ab"], 32, 4, 0)
    assert shapes.arrays["a_b"]["parameters"].shape == expected.shape
    arrays = to_mesh("s", MESH).arrays
    assert_same_bits(np.asarray(arrays["a_b"]["parameters"]), expected)
    assert from_mesh("s", {"c": arrays["c"]}, like=shapes).details["tables"] == ["c"]


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (Target(), "Pass target"),
        (Target(topology="v5p-8"), "4 devices"),
        (Target(topology="v5e-8"), "0 SparseCores"),
        (Target(shards=12), "equal shares"),
        (Target(shards=8, strategy="div"), "sparsecore strategy"),
    ],
)
def test_a_layout_that_the_mesh_cannot_hold_is_refused(tables, target, words):
    with pytest.raises(BadInput, match=words):
        to_mesh("s", MESH, target=target)


def test_float64_is_not_cut_quietly():
    np.save("t.npy", np.ones((4, 4)))
    with pytest.raises(BadInput, match="jax_enable_x64"):
        to_mesh("t.npy", MESH, target=V6E)


def test_wrong_arrays_change_nothing(tables):
    placed = to_mesh("s", MESH, target=V6E)
    good, files = placed.arrays["c"], files_under("s")
    values = good["parameters"]
    by_columns = jax.device_put(values, NamedSharding(MESH, PartitionSpec(None, "x")))
    (donated := values + 1).delete()
    for arrays, words in [
        ({"a": good}, "keyed by stack"),
        ({"c": {"parameters": values}}, "exactly the arrays"),
        ({"c": {**good, "parameters": np.asarray(values)}}, "not a jax.Array"),
        ({"c": {**good, "parameters": values.astype("float16")}}, "float16"),
        ({"c": {**good, "parameters": by_columns}}, "rows alone"),
        ({"c": {**good, "parameters": donated}}, "donated"),
    ]:
        with pytest.raises(BadInput, match=words):
            from_mesh("s", arrays, like=placed)
    assert files_under("s") == files
    embtool.create("other", "c:301:3")
    with pytest.raises(BadInput, match="another shape"):
        from_mesh("other", placed.arrays, like=placed)
    assert len(list(Path("other/data").iterdir())) == 1
