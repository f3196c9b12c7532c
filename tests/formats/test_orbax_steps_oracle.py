"""Orbax restores all of a step that embtool wrote: its name, shardings, masks and other items."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.ops.carried import carried_arrays
from embtool.ops.sources import open_source
from embtool.storage.inputs import locate
from tests.support import ROOT, peer_python
from tests.support.buckets import free_port
from tests.support.orbax import MIXED, unpack

pytestmark = pytest.mark.oracle
STEP = "dlrm/checkpoint_00005000"


def start(folder, *arguments):
    command = [peer_python("sparsecore"), ROOT / "tests/oracles/orbax_steps.py", *arguments]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def results(*processes):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    results(start(folder, "save"))
    with contextlib.chdir(folder):
        embtool.load("dlrm.emb", "dlrm")
        embtool.store("dlrm.emb", "same", format="orbax")
        embtool.reshard(STEP, "moved", target=embtool.Target(topology="v6e-8"))
        target = embtool.Target(topology="v6e-8", stack="auto", batch_size=262144)
        embtool.reshard("dlrm", "regrouped", target=target)
        embtool.store("dlrm.emb", "filled", like="regrouped", step=9000, dense="source")
        embtool.load("list.emb", "list")
        embtool.resize("list.emb", 12)
        embtool.store("list.emb", "grown", format="orbax")
    return folder


@pytest.fixture(scope="module")
def restored(folder):
    return results(start(folder, "restore"))[0]


def test_an_unchanged_slice_restores_onto_its_own_shardings(restored):
    assert restored["same"]["differing"] == []
    assert restored["same"]["shardings"] == [True] * 5


def test_another_slice_restores_without_restore_args(restored):
    assert restored["moved"]["differing"] == []
    # Eight devices cannot share the first array's axis of 4, so it is replicated.
    assert restored["moved"]["shardings"] == [True] * 5


def test_the_masks_in_the_dense_optimizer_follow_a_regrouping(restored):
    assert restored["regrouped"]["stacks"] != restored["moved"]["stacks"]
    assert restored["regrouped"]["differing"] == []


def test_items_without_arrays_and_the_managers_metadata_are_kept(restored):
    assert restored["config"] == {"run": "first"}
    assert restored["metadata"] == {"run": 7}


def test_a_template_takes_a_step_and_dense_weights(restored):
    assert restored["filled"] == {"latest": 9000, "step": 9000, "conv": list(range(120))}


def test_a_table_goes_back_to_the_head_of_a_list(restored):
    assert restored["grown"] == [[12, 4], [3], [5]]


def test_two_hosts_restore_without_restore_args(folder):
    port = str(free_port())
    first, second = results(*(start(folder, "hosts", rank, port) for rank in "01"))
    # Each device has two SparseCores, and SparseCore n starts with row n of the first table.
    assert (list(first.values()), list(second.values())) == ([0, 2, 4, 6], [8, 10, 12, 14])


@pytest.mark.parametrize("source", ["dlrm", "dlrm.emb"])
def test_an_array_of_four_axes_is_read_from_its_chunks(folder, source):
    conv = carried_arrays(open_source(folder / source))["params.params.Dense.conv"]
    assert (conv.values().slice(1, 3) == np.arange(120).reshape(3, 4, 2, 5)[1:]).all()


def test_a_v1_step_needs_the_metadata_of_each_item(cli, folder):
    shutil.copytree(folder / "v1", "v1")
    cli("inspect v1")
    Path("v1/7/more/_METADATA").unlink()
    cli.fails("inspect v1", "lacks more/_METADATA")


def test_a_step_in_gcs_needs_its_commit_file(cli, gs):
    unpack(MIXED)
    cli("load m.emb ckpt")
    cli(f"store m.emb {gs}/ckpt --format orbax")
    step = cli.json(f"inspect {gs}/ckpt")["version"]
    locate(f"{gs}/ckpt/{step}/commit_success.txt").delete()
    cli.fails(f"inspect {gs}/ckpt", "unfinished", "commit_success.txt")
