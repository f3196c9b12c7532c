"""Slots that optimizer objects keep, and the other variables of TensorFlow checkpoints."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from embtool.engine.run import Run
from embtool.engine.source import CarriedArray
from embtool.errors import BadInput
from embtool.formats.checkpoints.tensorflow import FORMAT
from embtool.formats.checkpoints.tensorflow.bundle import Bundle
from embtool.formats.checkpoints.tensorflow.reader import read
from embtool.formats.interface import Hints
from embtool.layout.target import KEEP_LAYOUT, SourceLayout
from embtool.ops.move.store import write_tables
from embtool.ops.sources import Pick, open_source
from embtool.rows.readers import MemoryRows
from embtool.storage.inputs import locate
from tests.support import FIXTURES, arrays_of, assert_same_bits, random_rows

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
USER = {"keras": "model/_operations/1/_embeddings", "slots": "user/embeddings"}


@pytest.fixture(autouse=True)
def checkpoints(in_scratch_directory):
    for folder in (FIXTURES / "tensorflow").iterdir():
        shutil.copytree(folder, folder.name.removeprefix("ckpt_"))


def expected(folder, table):
    arrays = np.load(f"{folder}/expected.npz")
    return {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{table}/")}


def keys(prefix):
    return set(Bundle(locate(prefix)).variables)


def tables(cli, source):
    return {table["name"]: table for table in cli.json(f"inspect {source}")["tables"]}


@pytest.mark.parametrize(
    ("folder", "rule", "step"), [("keras", "adam", 7), ("slots", "adagrad", 0)]
)
def test_an_optimizers_slots_belong_to_their_tables(cli, folder, rule, step):
    """The two tables and a kernel have one shape, so only the object graph can tell."""
    found = tables(cli, folder)
    assert [(item["optimizer"]["name"], item["step"]) for item in found.values()] == [
        (rule, step)
    ] * 2
    assert_same_bits(arrays_of(folder, USER[folder]), expected(folder, "user"))


@pytest.mark.parametrize(("folder", "name"), [("keras", "people"), ("slots", USER["slots"])])
def test_slots_go_back_to_their_keys(cli, folder, name):
    picked = " ".join(f"--table {name}" for name in matrices(folder))
    cli(f"load t.emb {folder} {picked} --rename {USER[folder]}={name}")
    Path("old").write_text("\n".join("abcdef"))
    Path("new").write_text("\n".join("fedcba"))
    cli(f"remap t.emb --table {name} --old-keys old --new-keys new")
    cli("store t.emb out --format tf")
    assert keys("out") == keys(f"{folder}/ckpt-1")
    reversed_rows = {name: rows[::-1] for name, rows in expected(folder, "user").items()}
    assert_same_bits(arrays_of("out", USER[folder]), reversed_rows)


def test_a_new_name_changes_a_key_that_keras_did_not_choose(cli):
    said = cli("store slots out --format tf --rename user/embeddings=people").err
    assert "will not find its slots" in said
    assert f"user/people{VALUE}" in keys("out")


def test_tables_that_were_not_picked_are_named_when_the_checkpoint_is_written(cli):
    cli("create t.emb a/embeddings:6:2 b/embeddings:5:2")
    cli("store t.emb m --format tf")
    cli("load m.emb m --table a/embeddings")
    assert "without b/embeddings" in cli("store m.emb out --format tf").err
    cli("load m.emb m --table b/embeddings")
    assert not cli("store m.emb whole --format tf").err


def test_a_table_is_written_with_the_optimizer_that_it_was_configured_to(cli):
    cli("load t.emb v1 --table user --source-layout div")
    cli("configure t.emb --optimizer adagrad_momentum --set beta2=0.9 --set lr=0.1")
    cli("store t.emb out --format tf")
    assert "user/AdagradMomentum/Accumulator" in keys("out")


def test_an_update_continues_from_the_saved_accumulator(cli):
    cli("load t.emb slots --table user/embeddings")
    np.savez("g.npz", ids=[2], grads=np.ones((1, 3), np.float32))
    cli("update t.emb g.npz --lr 1")
    cli("store t.emb out --format tf")
    before, after = expected("slots", "user"), arrays_of("out", "user/embeddings")
    total = before["accumulators"][2] + 1
    assert after.keys() == before.keys()
    np.testing.assert_allclose(after["accumulators"][2], total)
    np.testing.assert_allclose(after["parameters"][2], before["parameters"][2] - total**-0.5, 1e-4)


def test_slots_that_the_trainer_will_not_find_are_warned_of(cli):
    assert "will look for those" in cli("store keras out --format tf --no-slots").err


def test_a_kernel_can_be_picked_with_its_slots(cli):
    (key,) = (name for name, item in matrices("keras").items() if not item.implied)
    other = expected("keras", "other")
    wanted = {"parameters": other["kernel"], **{s: other[s] for s in ("momenta", "velocities")}}
    assert_same_bits(arrays_of("keras", key), wanted)


def matrices(folder, **hints):
    return read(locate(folder), Hints(**hints)).tables


@pytest.mark.parametrize(
    ("folder", "flags"), [("v1", "--source-layout div"), ("v2", ""), ("v3", "")]
)
def test_a_replaced_table_goes_back_under_the_checkpoints_keys(cli, folder, flags):
    cli(f"load t.emb {folder} {flags}")
    arrays = {name: rows + 1 for name, rows in arrays_of("t.emb", "user").items()}
    np.savez("user.npz", **arrays)
    cli("load t.emb user.npz --replace")
    cli("store t.emb out --format tf")
    assert keys("out") == keys(f"{folder}/ckpt")
    assert_same_bits(arrays_of("out", "user", source_layout="div"), arrays)


def test_a_stranger_in_a_missing_tables_place_is_warned_of(cli):
    cli("load t.emb v2 --rename user=people")
    np.save("people.npy", random_rows(4, 2))
    cli("load t.emb people.npy --replace")
    assert "came with user" in cli("store t.emb out --format tf").err


def save_five_matrices(cli):
    tables = "a/embeddings:6:2 b/embeddings:5:2 c/embeddings:5:2"
    cli(f"create t.emb {tables} top/kernel:6:2 low/kernel:5:2")
    cli("store t.emb m --format tf --no-slots")


def test_an_array_can_be_declared_a_slot(cli):
    save_five_matrices(cli)
    found = matrices("m", slots={"top/kernel": "average"})
    assert "top/kernel" not in found
    slot = found["a/embeddings"].readers["average"].slice(0, 6)
    assert_same_bits(slot, arrays_of("t.emb", "top/kernel")["parameters"])
    found = matrices("m", slots={"low/kernel": "average"}, tables=["c/embeddings"])
    assert [name for name, table in found.items() if table.spec.slots] == ["c/embeddings"]


def test_a_declared_slot_moves_and_goes_back_to_its_key(cli):
    save_five_matrices(cli)
    cli("load u.emb m --slot average=top/kernel")
    cli("resize u.emb --table a/embeddings --rows 8 --init zeros")
    cli("store u.emb out --format tf")
    assert keys("out") == keys("m")
    before, after = (arrays_of(name, "top/kernel")["parameters"] for name in ("m", "out"))
    assert_same_bits(after, np.concatenate([before, np.zeros((2, 2), np.float32)]))


@pytest.mark.parametrize(
    ("slots", "words"),
    [
        ({"low/kernel": "x"}, "fits b/embeddings, c/embeddings"),
        ({"global_step": "x"}, "none of the tables"),
        ({"top/kernl": "x"}, "Did you mean 'top/kernel'"),
        ({"top/kernel": "parameters"}, "has 'parameters'"),
    ],
)
def test_a_declared_slot_must_fit_one_table(cli, slots, words):
    save_five_matrices(cli)
    with pytest.raises(BadInput, match=words):
        matrices("m", slots=slots)


def test_a_declared_slot_of_a_mod_table_must_be_partitioned_alike(cli):
    cli("create t.emb ads:6:2 top/kernel:6:2")
    cli("store t.emb m --format tf --no-slots --shards 2")
    cli("reshard m three --source-layout div --shards 3")
    with pytest.raises(BadInput, match="not partitioned as 'ads'"):
        matrices("three", slots={"top/kernel": "x"}, layout=SourceLayout("mod"))


@pytest.mark.parametrize("source", ["keras", "t.emb"])
def test_carried_arrays_have_the_values_that_tensorflow_held(cli, source):
    cli("load t.emb keras")
    arrays, other = FORMAT.carried(open_source(source).extras[0]), expected("keras", "other")
    kernel = arrays["model/_operations/4/_kernel"]
    assert (kernel.shape, kernel.dtype) == ((6, 3), "float32")
    assert_same_bits(kernel.values().slice(2, 5), other["kernel"][2:5])
    assert arrays["model/optimizer/_iterations"].values().slice(0, 1).tolist() == [7]


@pytest.mark.parametrize("memory", [1024, 1 << 20])
def test_a_carried_array_in_slices_can_be_replaced_but_a_counter_cannot(cli, memory):
    cli("create t.emb ads:9:2 top/kernel:301:7")
    cli("store t.emb m --format tf --no-slots --shards 3")
    source, kernel = open_source("m", Pick(source_layout="div")), random_rows(301, 7, 5)
    arrays = {
        "top/kernel": CarriedArray(kernel.shape, "float32", lambda: MemoryRows(kernel)),
        "global_step": CarriedArray((), "int64", lambda: MemoryRows(np.array([5]))),
    }
    source = replace(source, extras=(FORMAT.with_carried(source.extras[0], arrays),))
    write_tables(source, "out", FORMAT, KEEP_LAYOUT, Run(memory=memory))
    assert_same_bits(arrays_of("out", "top/kernel", source_layout="div")["parameters"], kernel)
    assert matrices("out", layout=SourceLayout("div"))["ads"].spec.step == 0


@pytest.mark.parametrize("folder", ["v1", "v2", "v2_serving", "v3", "keras", "slots"])
def test_a_template_filled_with_its_own_rows_has_the_same_slices(cli, folder):
    def slices(prefix):
        bundle = Bundle(locate(prefix))
        return {
            key: [(item.dtype, item.shape, it.extents, it.checksum) for it in item.slices]
            for key, item in bundle.variables.items()
        }

    own, like = ("--source-layout mod", "--like-layout mod") if folder == "v1" else ("", "")
    cli(f"store {folder} out/ --like {folder} {own} {like} --dense source")
    (name,) = (path.stem for path in Path(folder).glob("*.index"))
    assert slices(f"out/{name}") == slices(f"{folder}/{name}")
