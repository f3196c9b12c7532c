"""`load` takes arrays in Python, and reads them as it would the same arrays in an `.npz`."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import embtool
from tests.support import arrays_of, assert_same_bits, in_group, random_rows

ROWS, SLOT = random_rows(9, 4, 1), np.abs(random_rows(9, 4, 2))
ADS = embtool.Pick(tables="ads")


class Wrapped:
    def __array__(self, dtype=None, copy=None):
        return ROWS


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (ROWS, ROWS),
        ([ROWS], ROWS),
        (Wrapped(), ROWS),
        (ROWS.astype(">f4", order="F"), ROWS),
        (ROWS[::-2, 1:], ROWS[::-2, 1:].copy()),
        (ROWS.astype(ml_dtypes.bfloat16), ROWS.astype(ml_dtypes.bfloat16)),
    ],
)
def test_a_lone_array_is_named_by_the_pick(given, expected):
    embtool.load("t.emb", given, pick=ADS, target=embtool.Target(shards=3, strategy="mod"))
    assert_same_bits(arrays_of("t.emb", "ads"), {"parameters": expected})


def test_arrays_and_files_are_named_in_the_order_given():
    np.save("file.npy", SLOT)
    embtool.load("t.emb", [ROWS, "file.npy", -ROWS], pick=embtool.Pick(tables=["a", "b", "c"]))
    for name, rows in {"a": ROWS, "b": SLOT, "c": -ROWS}.items():
        assert_same_bits(arrays_of("t.emb", name), {"parameters": rows})


def test_a_jax_array_is_an_array():
    import jax.numpy as jnp

    embtool.load("t.emb", {"ads": jnp.asarray(ROWS)})
    assert_same_bits(arrays_of("t.emb", "ads"), {"parameters": ROWS})


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ({"ads/parameters": ROWS, "ads/accumulators": SLOT}, {}),
        ({"parameters": ROWS, "accumulators": SLOT}, {"pick": ADS}),
        ({"ads": ROWS}, {"slots": {"accumulators": SLOT}}),
        ({"ads": ROWS, "other": SLOT}, {"pick": ADS, "slots": {"accumulators": "slot.npy"}}),
        ("ads.npy", {"slots": {"accumulators": SLOT}}),
        (np.array(["ads.npy"]), {"slots": {"accumulators": SLOT}}),
    ],
)
def test_a_mapping_has_the_keys_of_a_file_and_a_slot_may_be_an_array(source, options):
    np.save("ads.npy", ROWS)
    np.save("slot.npy", SLOT)
    embtool.load("t.emb", source, optimizer="adagrad", **options)
    assert list(embtool.inspect("t.emb").tables) == ["ads"]
    assert_same_bits(arrays_of("t.emb"), {"parameters": ROWS, "accumulators": SLOT})


def test_one_shard_is_replaced_by_an_array():
    embtool.load("t.emb", ROWS, pick=ADS, target=embtool.Target(shards=3, strategy="mod"))
    embtool.load("t.emb", SLOT[1::3], replace=True, shard_id=1)
    expected = ROWS.copy()
    expected[1::3] = SLOT[1::3]
    assert_same_bits(arrays_of("t.emb"), {"parameters": expected})


@pytest.mark.parametrize(
    ("source", "slots", "words"),
    [
        (ROWS[0], None, "rows, dim"),
        (ROWS.astype(int), None, "of floats"),
        (ROWS.tolist(), None, "must be an array, not list"),
        ({"ads": {"parameters": ROWS}}, None, "must be an array, not dict"),
        ({1: ROWS}, None, "must be strings"),
        ({}, None, "holds no table"),
        (ROWS, {"ms": SLOT[1:]}, "to move with the rows"),
    ],
)
def test_what_is_no_table_is_refused(source, slots, words):
    with pytest.raises(embtool.BadInput, match=words):
        embtool.load("t.emb", source, slots=slots)


def test_a_memory_map_is_not_copied():
    embtool.load("warm.emb", ROWS)
    mapped = np.memmap("rows", np.float32, "w+", shape=(1 << 17, 128))
    mapped[-1] = 7
    tracemalloc.start()
    embtool.load("t.emb", mapped, run=embtool.Run(memory=16 << 20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes // 2
    assert (embtool.lookup("t.emb", [len(mapped) - 1]).arrays["parameters"] == 7).all()


def test_the_processes_of_a_cluster_must_hold_the_same_array():
    def load(group, rows):
        target = embtool.Target(shards=2, hosts=2)
        embtool.load("t.emb", rows, target=target, run=embtool.Run(group=group))

    with pytest.raises(embtool.BadInput, match="arrays"):
        in_group(2, lambda group: load(group, ROWS + group.rank))
    in_group(2, lambda group: load(group, ROWS))
    assert_same_bits(arrays_of("t.emb"), {"parameters": ROWS})
