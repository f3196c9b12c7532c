"""`plan` against the real TPU compiler."""

import bisect
import json
import random
import shlex
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.layout.topology import parse_topology
from embtool.ops.compiling.compiler import Model, compile_models
from tests.support import peer_python, run_process, without_network

pytestmark = pytest.mark.oracle

# A slice, the bound that is met first there, an optimizer and the number of stacks that reach it.
CASES = [
    (["v5p-8", "v5p-32", "v5p-256"], "for its size", ["sgd", "adagrad", "adam"], 1),
    (["v6e-1", "v6e-8", "v6e-64"], "for its size", ["sgd"], 1),
    (["tpu7x-2", "tpu7x-8", "tpu7x-64"], "for its size", ["sgd", "adagrad", "ftrl"], 1),
    (["v6e-4", "v6e-16", "v6e-256"], "HBM", ["adagrad", "adam", "adagrad_momentum"], 1),
    (["v5p-8", "v5p-16", "v5p-128"], "HBM", ["adam", "ftrl"], 3),
    (["tpu7x-8", "tpu7x-32"], "HBM", ["adam", "ftrl"], 2),
]


@pytest.fixture(autouse=True)
def compiler(monkeypatch, tmp_path):
    command = shlex.join([*without_network(), peer_python("tpu")])
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv("EMBTOOL_TPU_PYTHON", str(tmp_path / "python"))


def drawn(rng, topologies, optimizers, stacks):
    """A function that plans a random model with so many values in each of its stacks."""
    topology, optimizer = rng.choice(topologies), rng.choice(optimizers)
    members, uniques = rng.choice([1, 2]), rng.choice([64, 512, 2048])
    dims = rng.sample([8, 20, 64, 128, 256], stacks)
    if min(dims) <= parse_topology(topology).devices:
        members = 1  # Or ids would pass 32 bits before any other bound is met.
    batch_size = parse_topology(topology).sparsecores * rng.choice([8, 512])
    shapes = [[(f"t{dim}x{n}", dim) for n in range(members)] for dim in dims]
    common = {"topology": topology, "batch_size": batch_size, "max_ids_per_partition": 2 * uniques}
    limits = [
        {**common, "stack": "_".join(dict(group)), "max_unique_ids_per_partition": uniques}
        for group in shapes
    ]
    Path("l.json").write_text(json.dumps({"limits": limits}))

    def planned(values):
        tables = [
            f"{name}:{values // members // (dim + -dim % 8)}:{dim}"
            for group in shapes
            for name, dim in group
        ]
        return embtool.plan(tables, optimizer=optimizer, stack="auto", limits="l.json")

    return planned


def model_of(planning):
    (found,) = planning.slices
    groups = [[planning.tables[name] for name in stack.tables] for stack in found.stacks]
    stacks = list(zip(groups, found.demands, strict=True))
    return Model(parse_topology(found.topology), stacks, found.batch_size, found.minibatching)


def test_the_largest_model_that_fits_compiles_and_a_little_more_does_not():
    rng, models, expected = random.Random(17), [], []
    for topologies, bound, optimizers, stacks in CASES:
        planned = drawn(rng, topologies, optimizers, stacks)
        sizes = range(1 << 20, 1 << 42, 1 << 12)
        edge = bisect.bisect(sizes, False, key=lambda size: not planned(size).slices[0].fits)
        too_large = sizes[edge] if bound == "for its size" else int(sizes[edge] * 1.01)
        models += [model_of(planned(sizes[edge - 1])), model_of(planned(too_large))]
        expected += ["it compiles", bound]
    said = [verdict.reason or "it compiles" for verdict in compile_models(models)]
    wrong = [
        (model, words)
        for model, words, bound in zip(models, said, expected, strict=True)
        if bound not in words
    ]
    assert wrong == []


def test_from_shapes_and_a_log_to_a_decision():
    table = {"name": "t", "vocabulary_size": 1 << 24, "embedding_dim": 16, "optimizer": "adagrad"}
    Path("tables.json").write_text(json.dumps({"tables": [table]}))
    # Every id is even, so on two SparseCores a sender's 20,000 all go to the first.
    np.savez("log.npz", t=2 * np.arange(40_000).reshape(-1, 5))
    slices = ["--topology", "v6e-1", "--topology", "v5p-8"]
    limits = run_process(
        "fdo", "scan", "tables.json", "log.npz", *slices, "--batch-size", 8000, "--json"
    )
    plan = ["plan", "tables.json", "--limits", "-", "--compile", "--json"]
    small, large = json.loads(run_process(*plan, input=limits.stdout).stdout)["topologies"]
    assert (small["topology"], small["compiles"], small["fits"]) == ("v6e-1", False, False)
    assert "20000/20000 overflow" in small["reasons"][0]
    assert "compiles with minibatching and the limits" in small["reasons"][0]
    assert (large["topology"], large["compiles"], large["reasons"]) == ("v5p-8", True, [])
    tables = large["bytes_per_device"]["total"]
    estimated = large["estimated_bytes_per_device"]["total"]
    assert tables < large["compiled_bytes_per_device"] <= tables + estimated
