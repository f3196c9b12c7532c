"""Warm starts between the real trainers, which save every input and restore every output."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.support.warm_starts import filled, run

pytestmark = pytest.mark.oracle
LR = 0.5  # That of the library's `as_rmsprop`, whose momentum is 0.25.
RMSPROP_IN_LIBRARY = [
    ("parameters", "parameters", 1),
    ("ms", "accumulators", 1),
    ("mom", "momenta", LR),
]


def differing(held, expected):
    assert sorted(held) == sorted(expected)
    return [
        key
        for key, own in expected.items()
        if held[key].dtype != own.dtype or not np.array_equal(held[key], own)
    ]


def test_rmsprop_warm_starts_a_linen_trainer_and_goes_back(cli):
    def legacy(path, users, shards, strategy, **options):
        tables = {"user": [users, 12, "rmsprop"], "item": [45, 5, "rmsprop"]}
        job = {"path": path, "tables": tables, "shards": shards, "strategy": strategy}
        return ["run_v1", job | options]

    def linen(path, **options):
        tables = {
            "viewer": [333, 12, "as_rmsprop"],
            "query": [70, 16, "as_rmsprop"],
            "video": [45, 5, "as_rmsprop"],
            "geo": [9, 4, "adam"],
        }
        job = {"tables": tables, "stacks": "auto", "slice_": [8, 2, 64], "spec_inside": True}
        return ["run_sparsecore", {"path": path, "tree": "linen", **job, **options}]

    saved = run(
        "tensorflow",
        old=legacy("old", 101, 4, "mod", save=True, step=200),
        wider=legacy("wider", 333, 7, "div", save=True, step=0),
    )
    old, fresh = saved["old"], run("sparsecore", fresh=linen("fresh", save=True))["fresh"]
    reply = cli.json(
        "store old warm --like fresh --source-layout mod --rename user=viewer --rename item=video "
        f"--set lr={LR} --set momentum=0.25 --step 200"
    )
    assert {item["slots"] for item in reply["matched"]} == {"converted"}
    assert sorted(reply["untouched"]) == ["geo", "query"]
    warm = run("sparsecore", warm=linen("warm", save=False, save_again="resumed"))["warm"]
    given, returned = {"other/step": 200}, {"other/step": 200}
    for theirs, ours in {"user": "viewer", "item": "video"}.items():
        for slot, own, lr in RMSPROP_IN_LIBRARY:
            given[f"{ours}/{own}"] = old[f"{theirs}/{slot}"] / lr
            returned[f"{theirs}/{slot}"] = warm[f"{ours}/{own}"] * lr
    assert differing(warm, filled(fresh, given)) == []

    cli(
        "store resumed back/ --like wider --like-layout div --table viewer --table video "
        "--rename viewer=user --rename video=item --step 200"
    )
    back = run("tensorflow", back=legacy("back", 333, 7, "div", save=False))["back"]
    assert differing(back, filled(saved["wider"], returned)) == []
    np.testing.assert_array_equal(back["user/mom"][:101], old["user/mom"])


@dataclass
class Trainer:
    """A drawn trainer: its jobs without their paths, and what its checkpoint does not record."""

    peer: str
    tables: dict
    save: list
    restore: list
    layout: str | None = None
    spec: str | None = None
    counts_steps: bool = False
    names: dict = field(default_factory=dict)  # What embtool calls its tables, if otherwise.
    suffix: str = "/"


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def tables_for(random, shapes, liked, *optimizers):
    """Mostly under the `liked` optimizer, so that tables are stacked and slots are copied."""
    usual = liked if liked in optimizers else pick(random, *optimizers)
    return {
        name: [*shape, usual if random.random() < 0.8 else pick(random, *optimizers)]
        for name, shape in shapes.items()
    }


def sparsecore(random, path, shapes, liked):
    kinds = ("sgd", "adagrad", "adam", "ftrl", "f2a", "laprop", "adagrad_momentum", "as_rmsprop")
    tables = tables_for(random, shapes, liked.replace("rmsprop", "as_rmsprop"), *kinds)
    first = next(iter(tables.values()))
    alike = [name for name, table in tables.items() if table[2] == first[2]]
    by_hand = {"name": "mine", "tables": alike[::-1], "rotation": pick(random, None, 1, 3)}
    job = {
        "tables": tables,
        "stacks": pick(random, "auto", "auto", [], [by_hand]),
        "slice_": [pick(random, 1, 4, 8, 16), pick(random, 2, 4), pick(random, 64, 1 << 20)],
        "tree": pick(random, "linen", "linen", "nnx", "plain", "pmap"),
        "spec_inside": pick(random, True, False),
    }
    jobs = (["run_sparsecore", {**job, "save": save}] for save in (True, False))
    spec = None if job["spec_inside"] else f"{path}.pbtxt"
    trainer = Trainer("sparsecore", tables, *jobs, spec=spec, counts_steps=True)
    devices, cores, _ = job["slice_"]
    is_simple = {table[2] for table in tables.values()} <= {*kinds[:4]}
    if spec and is_simple and devices > 1:  # The user has only a tables file.
        fields = ("name", "vocabulary_size", "embedding_dim", "optimizer")
        said = {"tables": [dict(zip(fields, (n, *t), strict=True)) for n, t in tables.items()]}
        if job["stacks"] == [by_hand]:
            said |= {"table_stacking": {"mine": by_hand["tables"]}, "rotation": by_hand["rotation"]}
        trainer.spec, trainer.layout = f"{path}.json", slice_of(devices, cores)
        Path(trainer.spec).write_text(json.dumps(said))
    return trainer


def slice_of(devices, cores):
    return f"v6e-{devices}" if cores == 2 else f"v5p-{2 * devices}"


def keras(random, path, shapes, liked):
    tables = {name: [*shape, liked] for name, shape in shapes.items()}
    jobs = (["run_keras", {"tables": tables, "save": save}] for save in (True, False))
    # Bare weights do not say which optimizer their state is for.
    return Trainer("sparsecore", tables, *jobs, counts_steps=True, suffix=".keras")


def keras_rs(random, path, shapes, liked):
    tables = tables_for(random, shapes, liked, "sgd", "adagrad", "adam", "ftrl")
    job = {"tables": tables, "stacking": pick(random, "auto", []), "cores": pick(random, 2, 4)}
    jobs = (["run_keras_rs", {**job, "save": save}] for save in (True, False))
    suffix = pick(random, ".keras", ".weights.h5")
    spec = None if suffix == ".keras" else f"{path}{suffix}.config"
    return Trainer("sparsecore", tables, *jobs, slice_of(16, job["cores"]), spec, True, {}, suffix)


def optax(random, path, shapes, liked):
    kinds = ("sgd", "momentum", "adagrad", "adam", "rmsprop")
    kind = liked if liked in kinds else pick(random, *kinds)
    tables = {name: [*shape, kind] for name, shape in shapes.items()}
    job = {"tables": tables, "devices": pick(random, 1, 4)}
    jobs = (["run_optax", {**job, "save": save}] for save in (True, False))
    names = {name: f"params.{name}.embedding" for name in tables}
    return Trainer("sparsecore", tables, *jobs, names=names)


def tensorflow_v1(random, path, shapes, liked):
    kinds = ("adagrad", "adam", "ftrl", "momentum", "rmsprop", "centered_rmsprop")
    tables, strategy = tables_for(random, shapes, liked, *kinds), pick(random, "div", "mod")
    job = {"tables": tables, "shards": pick(random, 2, 3, 8), "strategy": strategy}
    jobs = (["run_v1", {**job, "save": save}] for save in (True, False))
    return Trainer("tensorflow", tables, *jobs, layout=strategy, counts_steps=True)


def tensorflow_v2(random, path, shapes, liked):
    tables = tables_for(random, shapes, liked, "adagrad", "adam", "ftrl")
    save = ["save_v2", {"tables": tables, "shards": pick(random, 2, 5)}]
    return Trainer("tensorflow", tables, save, ["run_serving", {"tables": tables}])


def tensorflow_v3(random, path, shapes, liked):
    tables = tables_for(random, shapes, liked, "sgd", "adagrad", "adam", "ftrl")
    job = {"tables": tables, "chips": pick(random, 1, 2, 4), "cores_per_chip": pick(random, 2, 4)}
    return Trainer("tensorflow", tables, ["save_v3", job], ["restore_v3", job], suffix="")


TRAINERS = [
    *(sparsecore, tensorflow_v1, keras, optax),
    *(sparsecore, tensorflow_v2, keras_rs, tensorflow_v3),
]
DRAWS = int(os.environ.get("EMBTOOL_DRAWS", 32))  # Each takes about a second.


def draw(seed):
    """A trained model, and a fresh one with other names, more rows and a new table."""
    random = np.random.default_rng(seed)
    liked = pick(random, "adagrad", "adam", "ftrl", "rmsprop", "rmsprop")
    old = {name: (pick(random, 9, 33, 130), pick(random, 3, 8, 12)) for name in ("a", "b")}
    new = {f"{name}2": (rows + pick(random, 0, 1, 77), dim) for name, (rows, dim) in old.items()}
    source = pick(random, *TRAINERS)(random, f"old{seed}", old, liked)
    template = TRAINERS[seed % len(TRAINERS)](random, f"new{seed}", {"c": (20, 8), **new}, liked)
    return source, template, pick(random, None, 4321) if template.counts_steps else None


def expected_rows(old, source, template):
    """The arrays that should come from the source, by the rules as the manual has them."""
    given = {}
    for name, (_, _, kind) in source.tables.items():
        arrays = {
            key.split("/")[1]: item for key, item in old.items() if key.startswith(f"{name}/")
        }
        kinds = (kind, template.tables[f"{name}2"][2])
        if kinds == ("rmsprop", "as_rmsprop"):
            arrays |= {"accumulators": arrays.pop("ms"), "momenta": arrays.pop("mom") / LR}
        elif kinds == ("as_rmsprop", "rmsprop"):
            arrays |= {"ms": arrays.pop("accumulators"), "mom": arrays.pop("momenta") * LR}
        elif len({item.replace("as_rmsprop", "adagrad_momentum") for item in kinds}) > 1:
            arrays = {"parameters": arrays["parameters"]}
        given |= {f"{name}2/{array}": item for array, item in arrays.items()}
    return given


def run_all(jobs):
    """`jobs` has a trainer and its job for each path."""
    held = {}
    for peer in ("tensorflow", "sparsecore"):
        own = {
            path: [function, {**options, "path": path + trainer.suffix.strip("/")}]
            for path, (trainer, (function, options)) in jobs.items()
            if trainer.peer == peer
        }
        held |= run(peer, **own) if own else {}
    return held


def test_each_drawn_warm_start_is_right_or_refused():
    draws, saves, restores, refusals = {seed: draw(seed) for seed in range(DRAWS)}, {}, {}, []
    for seed, (source, template, _) in draws.items():
        saves |= {f"old{seed}": (source, source.save), f"new{seed}": (template, template.save)}
    saved = run_all(saves)
    for seed, (source, template, step) in draws.items():
        rename = {
            source.names.get(name, name): template.names.get(f"{name}2", f"{name}2")
            for name in source.tables
        }
        try:
            embtool.store(
                f"old{seed}{source.suffix}",
                f"out{seed}{template.suffix}",
                pick=embtool.Pick(
                    tables=list(rename),
                    rename=rename,
                    source_layout=source.layout,
                    spec=source.spec,
                ),
                like=f"new{seed}{template.suffix}",
                like_layout=template.layout,
                like_spec=template.spec,
                step=step,
            )
            restores[f"out{seed}"] = (template, template.restore)
        except embtool.BadInput as error:
            refusals.append(f"{seed}: {error}")
    wrong = []
    for path, held in run_all(restores).items():
        seed = int(path.removeprefix("out"))
        source, template, step = draws[seed]
        given = expected_rows(saved[f"old{seed}"], source, template)
        given |= {"other/step": step} if step else {}
        if keys := differing(held, filled(saved[f"new{seed}"], given)):
            wrong.append(f"{seed}: {keys} from {source.save} into {template.save}")
    assert not wrong, "\n".join(wrong)
    assert len(refusals) <= DRAWS // 12, "\n".join(refusals)
