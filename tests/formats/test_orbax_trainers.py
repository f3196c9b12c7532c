"""RecML's DLRM, keras-rs, optax and Keras restore what embtool made of their Orbax checkpoints."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.oracles.orbax_models import DLRM, KERAS_RS, OPTAX, SLOTS, STEP, values
from tests.support import ROOT, assert_same_bits, peer_python

pytestmark = pytest.mark.oracle
OPTIMIZERS = ("adam", "adagrad", "rmsprop", "centered_rmsprop", "adadelta", "momentum", "factored")
SMALL = "params.params.Embed_0.embedding"


def trainers(*commands):
    """Run the trainers' script once for each list of arguments, all at the same time."""
    script = [peer_python("sparsecore"), ROOT / "tests" / "oracles" / "orbax_trainers.py"]
    with contextlib.ExitStack() as stack:
        processes = []
        for number, arguments in enumerate(commands):
            log = stack.enter_context(Path(arguments[1], f"{number}.log").open("w+"))
            processes.append((subprocess.Popen([*script, *map(str, arguments)], stderr=log), log))
            stack.callback(processes[-1][0].kill)
        for process, log in processes:
            assert process.wait(timeout=600) == 0, Path(log.name).read_text()[-4000:]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    trainers(["save", folder])
    return folder


def tables_file(model):
    tables = [
        {"name": item["name"], "vocabulary_size": item["rows"], "embedding_dim": item["dim"]}
        for item in model["tables"]
    ]
    Path("tables.json").write_text(json.dumps({"tables": tables}))
    return "--spec tables.json"


def assert_restored(found, model):
    assert found["step"] == STEP
    for item in model["tables"]:
        for part in range(1 + len(SLOTS[item["optimizer"]])):
            assert_same_bits(found[f"{item['name']}/{part}"], values(model, item["name"], part))


def reverse(cli, table):
    rows = embtool.inspect("t.emb").tables[table].rows
    Path("old").write_text("".join(f"k{row}\n" for row in range(rows)))
    Path("new").write_text("".join(f"k{row}\n" for row in reversed(range(rows))))
    cli(f"remap t.emb --table {table} --old-keys old --new-keys new")


def test_a_dlrm_without_a_spec_moves_and_two_processes_restore_it(saved, cli):
    source, spec = saved / "dlrm", tables_file(DLRM)
    cli.fails(f"inspect {source}", "tables.json", "create_proto_from_feature_specs")
    # Both slices have 32 SparseCores, so the shapes cannot tell them apart.
    cli.fails(f"inspect {source} {spec} --source-layout v6e-16", "saved from 8 devices")
    cli(f"load t.emb {source} {spec} --source-layout v5p-16")
    cli(f"diff t.emb {source} --spec {source}.pbtxt")
    cli(f"load t.emb {source} --table {SMALL}")
    reverse(cli, SMALL)
    cli(f"store t.emb {source}.out --format orbax --topology v6e-16")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    trainers(*(["restore-dlrm", saved, port, rank] for rank in range(2)))
    found = np.load(f"{source}.npz")
    assert_restored(found, DLRM)
    assert set(found["parts"]) == {16}
    assert_same_bits(found["small/0"], values(OPTAX, "small", 0)[::-1].copy())
    assert_same_bits(found["small/1"], values(OPTAX, "small", 0)[::-1] + 0.5)


def test_keras_rs_optax_and_keras_restore_every_row_and_slot(saved, cli):
    cli(f"reshard {saved}/replicated {saved}/replicated.out --topology v6e-4 "
        f"--spec {saved}/replicated.pbtxt")  # fmt: skip
    cli.fails(f"lookup {saved}/nameless 0 --table 0.0", "without their names")
    cli.fails(f"lookup {saved}/keras_rs 0 --table user", "--source-layout", "8 devices")
    assert cli.json(f"inspect {saved}/keras_rs --source-layout v5p-16")["tables"][0]["step"] == STEP
    for name, spec in (("keras_rs", ""), ("keras_rs_weights", tables_file(KERAS_RS))):
        slices = "--source-layout v5p-16 --topology v6e-4"
        cli(f"reshard {saved / name} {saved / name}.out {slices} {spec}")
    plain = dict.fromkeys(OPTIMIZERS, "params.embed.embedding")
    plain["keras"] = "trainable_variables.plain.embed.embeddings"
    for name, table in plain.items():
        Path(name).mkdir()
        with contextlib.chdir(name):
            cli(f"load t.emb {saved / name} --table {table}")
            optimizer = embtool.inspect("t.emb").tables[table].optimizer
            assert (optimizer and optimizer.name) == {"keras": "adam", "factored": None}.get(
                name, name
            )
            cli(f"resize t.emb --rows {OPTAX['resized']}")
            reverse(cli, table)
            carried = [array["key"] for array in embtool.inspect("t.emb").carried]
            carry = " ".join(f"--carry {key}" for key in carried if "embed" not in key)
            said = cli(f"store t.emb {saved / name}.out --format orbax {carry}").err
            assert "its checkpoint has no place" not in said
    trainers(["restore", saved])
    assert_restored(np.load(saved / "replicated.npz"), DLRM)
    for name in ("keras_rs", "keras_rs_weights"):
        assert_restored(np.load(saved / f"{name}.npz"), KERAS_RS)
    for name in plain:
        assert_followed_the_rows(
            np.load(saved / f"{name}.saved.npz"), np.load(saved / f"{name}.npz")
        )


def assert_followed_the_rows(before, after):
    rows, moved = OPTAX["tables"][0]["rows"], 0
    assert sorted(before) == sorted(after)
    for path, old in before.items():
        if "embed" in path and old.shape[:1] == (rows,):
            assert len(after[path]) == OPTAX["resized"]
            assert_same_bits(after[path][-rows:], old[::-1].copy())
            moved += 1
        else:
            np.testing.assert_array_equal(after[path], old)
    assert moved > 1
