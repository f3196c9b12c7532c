"""jax-tpu-embedding and Orbax write what embtool reads, and restore what embtool writes."""

import io
import json
import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import embtool
from embtool.formats.checkpoints.orbax.spec import feature_ranks, read_spec
from embtool.layout.layout import Layout
from embtool.layout.target import resolve_layout
from embtool.storage.inputs import Input
from embtool.tables.table import Optimizer, parse_shape
from tests.oracles.orbax_models import FIXTURE_MODELS, SLOTS, STEP, expected_arrays, table
from tests.support import ROOT, arrays_of, assert_same_bits, peer_python

pytestmark = pytest.mark.oracle
SLICES = {
    "v5p-8": [4, 4],
    "v5p-16": [8, 4],
    "v6e-1": [1, 2],
    "v6e-4": [4, 2],
    "v6e-8": [8, 2],
    "tpu7x-16": [16, 2],
}


def random_model(seed):
    rng = random.Random(seed)
    kinds = [list(SLOTS)[seed], rng.choice(list(SLOTS))]
    names = rng.sample(["user", "item.v2", "geo", "q" * 51, "wörd", "ad"], 3)
    tables = [
        table(
            name,
            rng.randint(1, 700),
            rng.choice([3, 8, 8, 12]),
            kind,
            [[f"{name}_{n}", n] for n in rng.choice([[1], [2, 1]])],
        )
        for name, kind in zip(names, [kinds[0], *kinds], strict=True)
    ]
    by_hand = [{"name": "by hand", "tables": names[1::-1], "rotation": rng.choice([None, 1])}]
    source, target = rng.sample(list(SLICES), 2)
    return {
        "tables": tables,
        "features": "dict" if seed % 3 else "list",
        "stacks": by_hand if seed % 2 else "auto",
        "source": [*SLICES[source], 64],
        "target": [*SLICES[target], rng.choice([64, 256])],
        "topology": target,
        "tree": ["nnx", "linen", "plain", "pmap"][(seed + seed // 4) % 4],
        "ocdbt": seed % 4 < 2,
        "zarr3": seed % 8 >= 4,
        "chunk_bytes": 1024 if seed in (1, 4) else None,
    }


MODELS = {f"random{seed}": random_model(seed) for seed in range(8)} | {
    "mixed": {**FIXTURE_MODELS["mixed"], "target": [8, 2, 64], "topology": "v6e-8"},
    "auto": {**FIXTURE_MODELS["auto"], "target": [8, 4, 262144], "topology": "v5p-16"},
}
FRESH = {
    "tables": [
        {**table(name, rows, 12, "adagrad_momentum", [[name, 1]]), "spec": "as_rmsprop"}
        for name, rows in (("user", 200), ("item", 33))
    ],
    "stacks": "auto",
    "target": [4, 2, 64],
    "tree": "nnx",
    "dense": False,
    "step": 0,
    "trainer": True,
}


def library(mode, folder, models):
    (folder / "models.json").write_text(json.dumps(models))
    script = ROOT / "tests" / "oracles" / "orbax_library.py"
    command = [peer_python("sparsecore"), script, mode, folder / "models.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    faults = library("write", folder, MODELS)
    assert not faults, "\n".join(faults.values())
    return folder


def test_every_id_is_read_from_its_row(saved):
    for name, model in MODELS.items():
        for spec in model["tables"]:
            assert_same_bits(arrays_of(saved / name, spec["name"]), expected_arrays(model, spec))
            found = embtool.inspect(saved / name).tables[spec["name"]]
            assert (found.optimizer.name, found.step) == (spec["optimizer"], STEP)


def store_rmsprop_tables(folder, cli):
    """Tables that never saw a checkpoint, whose `mom` is the library's momentum times lr."""
    arrays = {}
    for spec in FRESH["tables"]:
        weights, mean_square, momentum = expected_arrays(FRESH, spec).values()
        parts = {"parameters": weights, "ms": mean_square, "mom": momentum * 0.5}
        arrays |= {f"{spec['name']}/{part}": array for part, array in parts.items()}
    np.savez("t.npz", **arrays)
    cli(
        "load t.emb t.npz --optimizer rmsprop --set lr=0.5 --set momentum=0.25 "
        "--set rho=0.75 --set epsilon=0.001"
    )
    cli(
        f"store t.emb {folder}/fresh.out --format orbax --topology v6e-4 "
        "--stack auto --batch-size 64"
    )


def test_the_library_restores_what_embtool_wrote(saved, cli):
    for number, (name, model) in enumerate(MODELS.items()):
        target = f"--topology {model['topology']} --batch-size {model['target'][2]}"
        target += " --stack auto" * (model["stacks"] == "auto")
        if number % 3:
            cli(f"reshard {saved / name} {saved / name}.out {target}")
        else:
            cli(f"load {name}.emb {saved / name} --shards 3")
            cli(f"store {name}.emb {saved / name}.out --format orbax {target}")
    store_rmsprop_tables(saved, cli)
    faults = library("check", saved, MODELS | {"fresh": FRESH})
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    # Without a target, the converter leaves tables in id order under the old spec.
    for spec in FRESH["tables"]:
        assert_same_bits(
            arrays_of(saved / "fresh.flat", spec["name"]), expected_arrays(FRESH, spec)
        )


def crowded_model(seed):
    """Batches so large that stacks fill up. Its features are in a dict, in no table's order."""
    rng = random.Random(seed)
    names = rng.sample([*"abcdefgh", "long" * 13], rng.randint(1, 8))
    tables = [
        table(
            name,
            10,
            rng.choice([5, 8, 16]),
            rng.choice(["sgd", "adam"]),
            [[f"{rng.random():.6f}", rng.randint(1, 3)] for _ in range(rng.randint(1, 3))],
        )
        for name in names
    ]
    source, target = (
        [*SLICES[name], 1 << rng.randint(15, 18)] for name in rng.sample(list(SLICES), 2)
    )
    return {
        "tables": tables,
        "features": "dict",
        "stacks": "auto",
        "source": source,
        "target": target,
    }


def test_auto_stacking_is_the_librarys(tmp_path):
    models = {str(seed): crowded_model(seed) for seed in range(200)}
    regrouped = 0
    for name, texts in library("stack", tmp_path, models).items():
        source, wanted = (read_spec(Input(io.BytesIO(text.encode()), name)) for text in texts)
        ranks, model = feature_ranks(source), models[name]
        kinds = {item["name"]: Optimizer(item["optimizer"]) for item in model["tables"]}
        tables = [
            replace(
                parse_shape(f"{m.name}:{m.rows}:{m.dim}"),
                features=m.features,
                optimizer=kinds[m.name],
            )
            for m in sorted(source.members, key=lambda member: min(ranks[member.name]))
        ]
        *cores, batch_size = model["target"]
        topology = next(key for key, value in SLICES.items() if value == cores)
        target = embtool.Target(topology=topology, batch_size=batch_size, stack="auto")
        layout = resolve_layout(target, Layout(batch_size=model["source"][2]), tables)
        made = {
            stack.name: list(zip(stack.tables, stack.rotations, strict=True))
            for stack in layout.stacks_of(kinds)
        }
        assert made == {
            stack.name: [(m.name, m.rotation) for m in stack.physical] for stack in wanted.stacks
        }
        regrouped += made.keys() != {stack.name for stack in source.stacks}
    assert regrouped > 50
