"""Thirty nights of a pipeline whose vocabulary changes, against a dictionary of rows."""

import copy
import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import EMBTOOL, arrays_of, assert_same_bits, child_environment, random_rows
from tests.support.keys import keys_of, write_keys, write_parquet

DIM, LR, FIRST_KEYS = 8, 0.1, 4000
BAD_NIGHT, SHELL_NIGHTS = 17, (2, 21)
EXPORT = "--no-slots --dtype int8"


def model_step(model, records):
    """Adagrad. A new key starts at zero, at the end of the dictionary."""
    summed = {}
    for key, gradient in records:
        summed[key] = summed.get(key, 0) + np.array(gradient)
    for key, gradient in summed.items():
        row, accumulator = model.get(key, (np.zeros(DIM), 0.1))
        accumulator = accumulator + gradient**2
        model[key] = row - LR * gradient / np.sqrt(accumulator), accumulator


def in_shell(lines):
    script = [
        "set -euo pipefail",
        f'embtool() {{ {shlex.join(EMBTOOL)} "$@"; }}',
        f"gzip < grads.jsonl | embtool {lines[0].replace('grads.jsonl', '-')}",
        f"cat stale.txt | embtool {lines[1].replace('stale.txt', '-')}",
        f"embtool {lines[2].replace('night.npz', '- --format npz')} | tee night.npz"
        f" | embtool {lines[3].replace('night.npz', '-')}",
    ]
    subprocess.run(["bash", "-c", "\n".join(script)], check=True, env=child_environment())


@pytest.mark.slow
def test_thirty_nights(cli):
    random = np.random.default_rng(0)
    keys, values = [f"old/{id}" for id in range(FIRST_KEYS)], random_rows(FIRST_KEYS, DIM)
    model = {key: (row, np.full(DIM, 0.1)) for key, row in zip(keys, values, strict=True)}
    write_parquet("first.parquet", key=keys, vector=values)
    layout = "--shards 6 --hosts 2 --strategy mod"
    cli(f"load live.emb first.parquet --optimizer adagrad --set lr={LR} {layout}")
    cli(f"store live.emb whole.safetensors {EXPORT}")
    cli("load serving.emb whole.safetensors --shards 3")
    served, evicted = 1, []

    def check():
        cli(f"store live.emb whole.safetensors {EXPORT} --force")
        assert keys_of("live.emb") == keys_of("serving.emb") == list(model)
        assert keys_of("whole.safetensors") == list(model)
        serving, live = arrays_of("serving.emb"), arrays_of("live.emb")
        assert_same_bits(serving, arrays_of("whole.safetensors"))
        rows, accumulators = map(np.array, zip(*model.values(), strict=True))
        np.testing.assert_allclose(live["parameters"], rows, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(live["accumulators"], accumulators, rtol=1e-4)
        half_a_level = np.abs(rows).max(axis=1, keepdims=True) / 254
        assert (np.abs(serving["parameters"] - rows) <= half_a_level + 1e-4).all()

    for night in range(1, 31):
        before, known = copy.copy(model), list(model)
        new = [f"nuit {night}/é{number}" for number in range(12)]
        named = [*map(str, random.choice(known, 40)), *new, *new[:3], *evicted[:2]]
        scale = 1e6 if night == BAD_NIGHT else 1
        records = [(key, (scale * random.standard_normal(DIM)).tolist()) for key in named]
        lines = (json.dumps({"key": key, "grad": gradient}) for key, gradient in records)
        Path("grads.jsonl").write_text("\n".join(lines))
        evicted = [*map(str, random.choice(known, 20, replace=False))] if night % 3 == 2 else []
        write_keys("stale.txt", evicted)
        commands = [
            f"update live.emb grads.jsonl --unknown-keys add --init zeros --once night-{night}",
            "remap live.emb --drop-keys stale.txt",
            f"store live.emb night.npz --since {served} {EXPORT} --force",
            "load serving.emb night.npz",
        ]
        if night in SHELL_NIGHTS:
            in_shell(commands)
        else:
            for command in commands:
                cli(command)
        model_step(model, records)
        for key in evicted:
            del model[key]
        check()
        assert Path("night.npz").stat().st_size < Path("whole.safetensors").stat().st_size / 15
        cli.fails("load serving.emb night.npz", "already applied")
        good, served = served, cli.json("inspect live.emb")["version"]
        if night == BAD_NIGHT:
            assert cli.json(f"rollback live.emb {good}")["keys_forgotten"] == 1
            cli(f"store live.emb undo.npz --since {served} {EXPORT}")
            cli("load serving.emb undo.npz")
            model, served, evicted = before, served + 1, []
            check()
    cli("verify live.emb")
    cli("verify serving.emb")
