"""Hash-keyed tables: the join, and the files of TensorFlow Recommenders Addons and DeepRec."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.errors import BrokenSource
from embtool.formats.checkpoints.hashed.join import row_keys
from embtool.formats.checkpoints.tensorflow import crc
from embtool.formats.checkpoints.tensorflow.bundle import (
    DTYPE_CODES,
    Bundle,
    Slice,
    Variable,
    bundle_index,
)
from embtool.rows.readers import MemoryRows
from embtool.storage.inputs import locate
from tests.support import FIXTURES, arrays_of, assert_same_bits, random_rows

TFRA = FIXTURES / "tfra"


def keys_by_row(keys, rows, count):
    readers = (MemoryRows(np.array(values)) for values in (keys, rows))
    batches = row_keys(*readers, count, unused=2**63 - 1, what="t")
    return [key for batch in batches() for key in batch]


def test_keys_go_to_the_rows_that_they_own():
    assert keys_by_row([-5, 2**62 + 1, 2**63 - 1], [3, 0, 1], 4) == [
        str(2**62 + 1),
        "unused#1",
        "unused#2",
        "-5",
    ]
    rows = np.random.default_rng(0).permutation(70_000)  # More than one batch.
    assert keys_by_row(rows * 3, rows, len(rows)) == [str(3 * row) for row in range(len(rows))]


@pytest.mark.parametrize(
    ("keys", "rows", "cause"),
    [([1, 2], [0, 0], "one row"), ([1, 1], [0, 1], "two rows"), ([1, 2], [0, 2], "outside")],
)
def test_a_mapping_that_is_not_one_to_one_is_refused(keys, rows, cause):
    with pytest.raises(BrokenSource, match=cause):
        keys_by_row(keys, rows, 2)


def save(prefix, variables):
    """A checkpoint of these arrays, each saved whole."""
    entries, data = [], b""
    for key, values in variables.items():
        part = Slice(None, 0, len(data), values.nbytes, crc.checksum(values.tobytes()))
        entries.append(Variable(key, DTYPE_CODES[values.dtype.name], values.shape, (part,)))
        data += values.tobytes()
    Path(f"{prefix}.index").write_bytes(bundle_index(entries, 1))
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)


def saved(prefix):
    bundle = Bundle(locate(prefix))
    return {
        key: (
            item.shape,
            item.is_sliced,
            [it.slice(0, it.rows).tobytes() for it in bundle.stored(item)],
        )
        for key, item in bundle.variables.items()
    }


def pair(stem, keys, offset=0):
    """Each row holds its key plus `offset`."""
    keys = np.array(keys, np.int64)
    return {
        f"{stem}-keys": keys,
        f"{stem}-values": np.repeat(keys[:, None] + offset, 2, 1).astype("f4"),
    }


DEEPREC = {
    **pair("user/part_0", [12, 908]),
    **pair("user/part_1", []),
    **pair("user/part_2", [-7, 55]),
    **pair("user/part_0/Adagrad", [908, 12], 0.5),
    **pair("user/part_1/Adagrad", []),
    **pair("user/part_2/Adagrad", [55, -7], 0.5),
    "user/part_0-freqs": np.array([3, 4]),
    "user/part_0-keys_filtered": np.array([99]),
    "dense/kernel": random_rows(2, 2),
}


def usual_dtypes():
    Path("usual.json").write_text('{"keys": "int64", "values": "float32"}')
    return "--spec usual.json"


def by_key(source, keys):
    return embtool.lookup(source, keys=list(map(str, keys)), slots=True).arrays


@pytest.mark.parametrize("form", ["in_checkpoint", "files", "objects/model"])
def test_what_recommenders_addons_saved_loads_to_its_own_lookups(cli, form):
    expected = dict(np.load(TFRA / ("objects" if "objects" in form else "") / "expected.npz"))
    cli(f"load t.emb {TFRA / form} --memory 4KiB {usual_dtypes() if form == 'files' else ''}")
    (table,) = embtool.inspect("t.emb").tables.values()
    found = by_key("t.emb", expected["keys"])
    assert table.rows == len(expected["keys"])
    assert_same_bits(found["parameters"], expected["values"])
    if "m" in expected:
        assert (table.name, table.optimizer.name) == ("items", "adam")
        assert_same_bits(found["momenta"], expected["m"])
        assert_same_bits(found["velocities"], expected["v"])
    else:  # After Adam's first step, v is 0.001·g² and m is 0.1·g.
        np.testing.assert_allclose(found["v"], 0.1 * found["m"] ** 2, rtol=1e-3)


@pytest.mark.parametrize("prefix", ["in_checkpoint/model", "objects/model"])
def test_a_checkpoint_goes_back_with_every_variable_as_it_was(cli, prefix):
    cli(f"load t.emb {TFRA / prefix} --shards 3")
    assert "keys" not in cli("store t.emb back --format tf").err
    assert saved("back") == saved(TFRA / prefix)


def test_slots_are_joined_by_key_and_go_back_by_key(cli):
    save("m", DEEPREC)
    cli("load t.emb m")
    Path("new.txt").write_text("55\n12\n-7\n908\n")
    cli("remap t.emb --new-keys new.txt")
    found = arrays_of("t.emb")
    assert found["parameters"][:, 0].tolist() == [55, 12, -7, 908]
    assert_same_bits(found["accumulators"], found["parameters"] + 0.5)
    cli("store t.emb back --format tf")
    assert saved("back") == saved("m")
    Path("new.txt").write_text("55\n12\n-7\n909\n")
    cli("remap t.emb --new-keys new.txt")
    cli.fails("store t.emb other --format tf", "cannot add or drop")


def test_a_slot_that_was_saved_at_another_moment_is_joined_with_warnings(cli):
    save("m", {**pair("user", [907, 12]), **pair("user/Adagrad", [12, 5], 0.5)})
    said = cli("load t.emb m").err
    assert "no row for 1 key" in said
    assert "1 key without parameters" in said
    np.testing.assert_allclose(by_key("t.emb", [907, 12])["accumulators"][:, 0], [0.1, 12.5])
    cli.fails("store t.emb back --format tf", "cannot add or drop")


def test_a_variable_can_still_be_picked_as_a_matrix(cli):
    save("m", DEEPREC)
    assert "as saved" in cli("store m a.npy --table user/part_2-values").err
    assert np.load("a.npy")[:, 0].tolist() == [-7, 55]
    cli("store m back --format tf --table dense/kernel")
    assert saved("back") == saved("m")


def test_a_hash_table_beside_an_ordinary_one_is_carried_unless_picked(cli):
    save("m", {**DEEPREC, "item/embeddings": random_rows(3, 2)})
    assert "unless --table picks them: user" in cli("store m item.npy").err
    assert_same_bits(np.load("item.npy"), random_rows(3, 2))
    cli("load t.emb m")
    cli("store t.emb back --format tf")
    assert saved("back") == saved("m")
    cli("load user.emb m --table user")
    assert by_key("user.emb", [55])["accumulators"][0, 0] == 55.5


def test_the_only_matrix_keeps_its_name_as_a_hash_table(cli):
    save("m", pair("user", [907, 12]))
    cli("load t.emb m --rename user-values=people")
    assert by_key("t.emb", [12])["parameters"][0, 0] == 12
    cli("store m user.npy")
    assert np.load("user.npy")[:, 0].tolist() == [907, 12]


def test_a_repeated_key_is_refused(cli):
    save("m", {**pair("user/part_0", [1, 2]), **pair("user/part_1", [2])})
    cli.fails("load t.emb m", "key 2 twice")


@pytest.mark.parametrize(
    ("pattern", "cause"), [("items_mht_2*", "1 of its 2 parts"), ("*m_mht_1*-values", "is missing")]
)
def test_files_that_are_not_all_there_are_refused(cli, pattern, cause):
    shutil.copytree(TFRA / "files", "files")
    for path in list(Path("files").glob(pattern)):
        path.unlink()
    cli.fails(f"load t.emb files {usual_dtypes()}", cause)


def test_files_of_several_ranks_and_other_dtypes(cli):
    Path("files").mkdir()
    for rank in range(2):
        np.array([rank + 5], "i4").tofile(f"files/t_mht_1of1_rank{rank}_size2-keys")
        np.full(3, rank, "f2").tofile(f"files/t_mht_1of1_rank{rank}_size2-values")
    cli.fails("load t.emb files", "do not record their dtypes")
    cli.fails(f"load t.emb files {usual_dtypes()}", "no whole rows")
    Path("types.json").write_text('{"keys": "int32", "values": "float16"}')
    assert cli("load t.emb files --spec types.json").err == ""
    assert by_key("t.emb", [6, 5])["parameters"].tolist() == [[1] * 3, [0] * 3]
