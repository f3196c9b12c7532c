"""embtool reads what real TensorFlow saved, and real TensorFlow restores what embtool wrote."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, assert_same_bits, peer_python, random_rows

pytestmark = pytest.mark.oracle
V1_OPTIMIZERS = ("centered_rmsprop", "rmsprop", "adam", "adagrad", "ftrl", "momentum", "adadelta")
V2_OPTIMIZERS = ("adagrad", "adam", "adagrad", "sgd", "ftrl", "adagrad_momentum")


def tensorflow(jobs):
    Path("jobs.json").write_text(json.dumps(jobs))
    script = ROOT / "tests" / "oracles" / "tensorflow_checkpoints.py"
    done = subprocess.run([peer_python("tensorflow"), script, "jobs.json"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return {name: dict(np.load(f"{name}.npz")) for name in jobs}


def random_tables(random, optimizers, names):
    return {
        name: [int(random.choice([2, 13, 70, 301])), int(random.integers(1, 13)), str(optimizer)]
        for name, optimizer in zip(names, optimizers, strict=False)
    }


def tables_in(cli, source, flags):
    cli(f"store {source} read.npz --force {flags}")
    return dict(np.load("read.npz"))


def without_others(arrays):
    return {key: array for key, array in arrays.items() if not key.startswith("other/")}


def test_each_flavour_comes_back_through_tensorflow(cli):
    random = np.random.default_rng(3)
    saves, flags, moves = {}, {}, {}
    for case in range(3):
        old, new = (int(count) for count in random.integers(1, 9, 2))
        strategies = [("div", "mod"), ("mod", "div"), ("mod", "mod")][case]
        tables = random_tables(random, V1_OPTIMIZERS[2 * case :], ["user", "ads/item", "tag"])
        job = {"tables": tables, "shards": old, "strategy": strategies[0], "save": True}
        saves[f"v1_{case}"] = ["run_v1", job]
        flags[f"v1_{case}"] = f"--source-layout {strategies[0]}"
        back = job | {"shards": new, "strategy": strategies[1], "save": False}
        moves[f"v1_{case}"] = f"--shards {new} --strategy {strategies[1]}", ["run_v1", back]

        tables = random_tables(random, V2_OPTIMIZERS[case:], ["user", "video/id.x", "tag", "z"])
        saves[f"v2_{case}"] = ["save_v2", {"tables": tables, "shards": new}]
        layout = f"--shards {old} --hosts {old}" if case else "--shards 1"
        moves[f"v2_{case}"] = layout, ["run_serving", {"tables": tables}]

        kinds = random.permutation(["adagrad"] * 4 + ["adam", "sgd"])
        tables = random_tables(random, kinds, ["geo", "item", "a", "user", "wide", "z"])
        saves[f"v3_{case}"] = ["save_v3", {"tables": tables, "chips": old, "cores_per_chip": 4}]
        layout, chips, cores = [
            (f"--shards {4 * new}", new, 4),
            ("--topology v6e-16", 16, 2),
            ("--topology v5p-8 --stack auto", 4, 4),
        ][case]
        job = {"tables": tables, "chips": chips, "cores_per_chip": cores}
        moves[f"v3_{case}"] = layout, ["restore_v3", job]
    tables = random_tables(random, ["sgd", "adam"], ["user", "item"])
    saves["saved_model"] = ["run_serving", {"tables": tables, "save": True}]
    moves["saved_model"] = "--shards 3", ["run_serving", {"tables": tables}]
    saves["mixed"], flags["mixed"] = (
        ["run_mixed", {"shards": 3, "save": True}],
        "--source-layout mod",
    )
    moves["mixed"] = "--shards 5", ["run_mixed", {"shards": 5, "save": False}]
    saved = tensorflow({name: [f, job | {"path": name}] for name, (f, job) in saves.items()})

    restores, expected = {}, {}
    for name, (layout, (function, job)) in moves.items():
        said = flags.get(name, "")
        assert_same_bits(tables_in(cli, name, said), without_others(saved[name]))
        cli(f"reshard {name} {name}_direct/ {said} {layout}")
        cli(f"load {name}.emb {name} {said}")
        cli(f"store {name}.emb {name}_set --format tf {layout}")
        for path in (f"{name}_direct", f"{name}_set"):
            restores[path], expected[path] = [function, job | {"path": path}], saved[name]
    assert_same_bits(tables_in(cli, "v1_0@7", flags["v1_0"]), without_others(saved["v1_0"]))

    # Other stacks and no stacks need other objects in the graph.
    tables = saves["v3_0"][1]["tables"]
    cli("reshard v3_0 unstacked --topology v5p-16 --stack none")
    cli("reshard v3_0 older --topology v3-32")
    restores |= {
        path: ["run_serving", {"tables": tables, "path": path}] for path in ("unstacked", "older")
    }
    slotless = {k: v for k, v in saved["v3_0"].items() if "other/" in k or "/parameters" in k}
    expected |= {"unstacked": slotless, "older": saved["v3_0"]}

    # By way of a plain file, the tables keep their keys but need a new graph.
    cli("store v2_1 plain.h5")
    cli("store plain.h5 bare --format tf --shards 2")
    restores["bare"] = ["run_serving", {"tables": saves["v2_1"][1]["tables"], "path": "bare"}]
    expected["bare"] = without_others(saved["v2_1"])

    # Enough slices for an index of several blocks.
    foreign = {
        f"t/{array}": random_rows(9000, 2, len(array)) for array in ("parameters", "ms", "mom")
    }
    np.savez("foreign.npz", **foreign)
    cli("store foreign.npz estimator --format tf --shards 3000 --hosts 4")
    keys = dict(zip(foreign, ["t", "t/RMSProp/ms", "t/RMSProp/mom"], strict=True))
    restores["estimator"] = [
        "restore_by_key",
        {"path": "estimator", "keys": keys | {"step": "global_step"}},
    ]
    expected["estimator"] = foreign | {"step": np.array(0)}

    for path, restored in tensorflow(restores).items():
        restored = without_others(restored) if path == "bare" else restored
        assert sorted(restored) == sorted(expected[path]), path
        for key, array in expected[path].items():
            np.testing.assert_array_equal(restored[key], array, f"{path}: {key}", strict=True)


def test_slots_that_an_optimizer_keeps_survive_remap_and_resize(cli):
    jobs = {
        kind: ["run_keras", {"kind": kind, "beside": kind == "adam"}]
        for kind in ("adam", "adagrad", "centered_rmsprop", "lion")
    }
    kinds = [*V1_OPTIMIZERS, "keras_adam", "keras_adamax", "keras_sgd"]
    jobs |= {f"slots_{kind}": ["run_slots", {"kind": kind}] for kind in kinds}
    rules = {"lion": None, "keras_adam": "adam", "keras_adamax": None, "keras_sgd": None}
    saved = tensorflow(
        {
            name: [function, job | {"path": name, "rows": [5, 5], "save": True}]
            for name, (function, job) in jobs.items()
        }
    )
    order = [3, 0, 4, 1, 2, 5, 6, 7]
    Path("old").write_text("\n".join(map(str, range(8))))
    Path("new").write_text("\n".join(map(str, order)))
    restores = {}
    for name, (function, job) in jobs.items():
        cli(f"load {name}.emb {name}")
        tables = sorted(cli.json(f"inspect {name}.emb")["tables"], key=lambda table: table["name"])
        user = tables[0 if function == "run_keras" else 1]
        assert (user["optimizer"] or {}).get("name") == rules.get(job["kind"], job["kind"]), name
        cli(f"resize {name}.emb --table {user['name']} --rows 8")
        cli(f"remap {name}.emb --table {user['name']} --old-keys old --new-keys new")
        cli(f"store {name}.emb {name}_new/ --format tf --shards 2")
        path = f"{name}_new"
        restores[path] = [function, job | {"path": path, "rows": [8, 5], "save": False}]
    restored = tensorflow(restores)
    for name in jobs:
        assert sorted(restored[f"{name}_new"]) == sorted(saved[name])
        for key, array in restored[f"{name}_new"].items():
            is_moved = key.startswith("user/")
            found, wanted = array[:5] if is_moved else array, saved[name][key]
            np.testing.assert_array_equal(
                found, wanted[order[:5]] if is_moved else wanted, name + key
            )


def test_each_flavour_is_a_template(cli):
    small = {"user": [11, 5, "adagrad"], "item": [40, 3, "adam"]}
    large = {"user": [70, 5, "adagrad"], "item": [40, 3, "adam"], "tag": [9, 5, "adagrad"]}
    v1 = {"tables": large, "shards": 3, "strategy": "mod"}
    v3 = {"tables": large, "chips": 2, "cores_per_chip": 4}
    keras = {"rows": [70, 9], "kind": "adagrad"}
    templates = {
        "v1": (["run_v1", v1 | {"save": True}], ["run_v1", v1 | {"save": False}]),
        "v2": (["save_v2", {"tables": large, "shards": 4}], ["run_serving", {"tables": large}]),
        "v3": (["save_v3", v3], ["restore_v3", v3]),
        "keras": (["run_keras", keras | {"save": True}], ["run_keras", keras | {"save": False}]),
    }
    jobs = {
        name: [function, job | {"path": name}] for name, ((function, job), _) in templates.items()
    }
    jobs["old"] = [
        "save_v2",
        {"path": "old", "tables": small | {"z": [11, 3, "adagrad"]}, "shards": 2},
    ]
    saved = tensorflow(jobs)
    both = "--table user --table item"
    flags = {
        "v1": f"{both} --like-layout mod --dense source",
        "v2": f"{both} --dense source",
        "v3": both,
        "keras": "--table z --rename z=model/_operations/1/_embeddings",
    }
    for name in templates:
        cli(f"store old {name}_new/ --like {name} --step 90 {flags[name]}")
        assert len(list(Path(f"{name}_new").glob("*-90.index"))) == 1
    restored = tensorflow(
        {
            f"{name}_new": [function, job | {"path": f"{name}_new"}]
            for name, (_, (function, job)) in templates.items()
        }
    )
    for name in templates:
        wanted, old = saved[name], saved["old"]
        if name == "keras":
            old = {f"user/{array}": old[f"z/{array}"] for array in ("parameters", "accumulators")}
        for key in wanted:
            if key == "other/step":
                wanted[key][...] = 90
            elif key in old and (name == "v2" or not key.startswith("other/")):
                wanted[key] = (
                    np.concatenate([old[key], wanted[key][len(old[key]) :]])
                    if old[key].ndim
                    else old[key]
                )
        assert sorted(restored[f"{name}_new"]) == sorted(wanted)
        for key, array in wanted.items():
            np.testing.assert_array_equal(restored[f"{name}_new"][key], array, f"{name}: {key}")
