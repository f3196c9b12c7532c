"""An Orbax step apart from its tables: its name, whether it is finished, and its shardings."""

import base64
import json
import shutil
from pathlib import Path

import pytest

from embtool.formats.checkpoints.orbax.shardings import Sharding
from tests.support.orbax import MIXED, NNX, unpack


def shardings(item):
    records = json.loads(Path(item, "_sharding").read_text())
    return {base64.urlsafe_b64decode(key).decode(): json.loads(it) for key, it in records.items()}


def test_a_step_that_is_named_directly_keeps_its_name(cli):
    step = unpack(MIXED)
    step.rename(named := f"ckpt/checkpoint_{int(step.name):08d}")
    cli(f"reshard {named} new --topology v6e-8")
    assert [path.name for path in Path("new").iterdir()] == [Path(named).name]


def test_the_managers_metadata_never_replaces_another_managers(cli):
    unpack(MIXED)
    for folder in ("ckpt", "used"):
        Path(folder, "metadata").mkdir(parents=True)
        Path(folder, "metadata/_ROOT_METADATA").write_text(folder)
    cli("load m.emb ckpt")
    for folder, expected in (("new", "ckpt"), ("used", "used")):
        cli(f"store m.emb {folder} --format orbax --force")
        assert Path(folder, "metadata/_ROOT_METADATA").read_text() == expected
    assert not list(Path("new").rglob("_manager_metadata"))


def test_a_step_without_the_commit_file_that_earlier_steps_have(cli):
    step = unpack(MIXED)
    (step / "commit_success.txt").unlink(missing_ok=True)
    shutil.copytree(step, later := Path("ckpt/99999"))
    assert not cli("inspect ckpt").err
    (step / "commit_success.txt").touch()
    found = cli.json("inspect ckpt")
    assert found["version"] == 99999
    assert "lacks commit_success.txt" in found["warnings"][0]
    (later / "_CHECKPOINT_METADATA").unlink()
    assert cli.json("inspect ckpt")["version"] == int(step.name)


def test_an_unchanged_slice_keeps_its_shardings_and_another_names_no_device(cli):
    step = unpack(MIXED)
    cli("load m.emb ckpt")
    cli("store m.emb same --format orbax")
    cli("store m.emb moved --format orbax --topology v6e-8")
    for item in ("model", "optimizer"):
        assert shardings(f"same/{step.name}/{item}") == shardings(step / item)
    moved = shardings(f"moved/{step.name}/model")
    assert moved[f"{NNX}.tag.table"]["partition_spec"] == ["device"]
    assert moved["dense.0"]["partition_spec"] == []
    for record in moved.values():
        assert (record["shape"], record["axis_names"]) == ([-1], ["device"])
        assert "device_mesh" not in record


@pytest.mark.parametrize(
    ("devices", "mesh", "spec"),
    [
        (8, {"data": 2, "model": -1}, (("model",), ("data",))),
        (16, {"data": 2, "model": -1}, ((), ("data",))),
        (3, {"data": 1, "model": -1}, (("model",), ("data",))),
    ],
)
def test_a_mesh_of_two_axes_adapts_the_one_that_cuts_the_stacks(devices, mesh, spec):
    old = Sharding({"data": 2, "model": 2}, (("model",), ("data",)))
    assert old.stretched(("model",), devices).fitting((12, 6), devices) == Sharding(mesh, spec)


@pytest.mark.parametrize(("topology", "spec"), [("v6e-8", []), ("v6e-16", ["sparsecore_sharding"])])
def test_the_stacks_of_a_new_checkpoint_are_cut_only_for_several_hosts(cli, topology, spec):
    cli("create t.emb t:100:8")
    cli(f"store t.emb new --format orbax --topology {topology}")
    cli("store new again --format orbax")
    for folder in ("new", "again"):
        assert shardings(f"{folder}/0/model")[f"{NNX}.t.table"]["partition_spec"] == spec
