"""Finding tables in Orbax checkpoints that do not describe them: no spec, keras-rs and optax."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.formats.checkpoints.tables_file import TablesFile
from embtool.layout.stacking import stack_name
from tests.oracles.orbax_models import FIXTURE_MODELS
from tests.support import arrays_of, assert_same_bits, random_rows
from tests.support.orbax import (
    AUTO,
    MIXED,
    assert_holds,
    edit,
    save_plain,
    spec_values,
    stored_arrays,
    unpack,
)


def described(sizes, **others):
    tables = [
        {"name": name, "vocabulary_size": rows, "embedding_dim": dim} for name, rows, dim in sizes
    ]
    return {"tables": tables, **others}


def without_spec(archive, model, **others):
    """Unpack a checkpoint to `ckpt`, and put a tables file in the place of its spec."""
    shutil.rmtree(unpack(archive) / "embedding_spec")
    sizes = [(item["name"], item["rows"], item["dim"]) for item in FIXTURE_MODELS[model]["tables"]]
    Path("t.json").write_text(json.dumps(described(sizes[::-1], **others)))


def test_a_tables_file_and_a_slice_open_a_checkpoint_without_a_spec(cli):
    without_spec(AUTO, "auto")
    cli.fails("inspect ckpt", "--source-layout", "vocabulary_size", "create_proto_from_feature")
    cli.fails("inspect ckpt --spec t.json", "--source-layout", "4 devices")
    cli.fails("inspect ckpt --spec t.json --source-layout mod:8", "as a topology")
    cli.fails("inspect ckpt --spec t.json --source-layout v6e-8", "saved from 4 devices")
    said = cli("reshard ckpt new --spec t.json --source-layout v6e-4 --topology v5p-8").err
    assert "library's default of 2" in said
    assert_holds("ckpt", "auto", spec="t.json", source_layout="v6e-4")
    assert_holds("new", "auto")
    assert "holds over" in cli("diff ckpt new --spec t.json --source-layout v6e-4").err


def test_a_stack_with_a_name_and_a_rotation_of_its_own_is_listed(cli):
    without_spec(MIXED, "mixed")
    cli.fails("inspect ckpt --spec t.json --source-layout v5p-8", '{"my.stack/0": [')
    stacking = {"table_stacking": {"my.stack/0": ["item", "user"]}, "rotation": 3}
    Path("t.json").write_text(json.dumps(json.loads(Path("t.json").read_text()) | stacking))
    said = cli("reshard ckpt new --spec t.json --source-layout v5p-8 --topology v6e-4").err
    assert "rotation=3" in said
    assert_holds("new", "mixed")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"vocabulary_size": 90', '"vocabulary_size": 900', "does not match t.json"),
        ('"name": "a"', '"name": "a", "optimizer": "adam"', "has the optimizer adam"),
        ('"name": "a"', '"name": "z"', "does not tell which tables"),
        ('"tables"', '"rotation": "2", "tables"', "whole number"),
        ('"tables"', '"tabels"', "not a tables file"),
        ('{"tables"', '// Ours.\n{"tables"', "not valid JSON"),
        ('"tables"', '"table_stacking": ["b", "a"], "tables"', "does not tell which tables"),
    ],
)
def test_a_tables_file_that_does_not_fit_is_refused(cli, old, new, words):
    without_spec(AUTO, "auto")
    edit("t.json", old, new)
    cli.fails("inspect ckpt --spec t.json --source-layout v6e-4", words)


def test_the_tables_of_a_stack_are_read_from_its_name():
    long = [f"feature_number_{number}" for number in range(9)]
    names = ["user", "id", "user_id", "geo", *reversed(long)]
    file = TablesFile.of(described((name, 10, 8) for name in names), "t.json")
    wanted = [["user_id"], ["geo", "user"], ["id"], long[:4], long[4:]]
    found = file.stacks_named([stack_name(group) for group in wanted], 8)
    assert [[table.name for table in group] for group in found.values()] == wanted
    with pytest.raises(embtool.BadInput, match="does not tell"):
        file.stacks_named(["user_id"], 8)


def test_the_checkpoints_own_spec_holds_over_one_that_contradicts_it(cli):
    cli("create t.emb a:1000:8 b:1000:8 --topology v5p-8 --stack auto")
    cli("store t.emb old --format orbax")
    cli("reshard old new --topology v6e-8")  # As many shards, with another rotation.
    said = cli("diff old new --spec old/0/embedding_spec").err
    assert "new/0 has a spec, which holds over --spec: table 'b'" in said
    assert "holds over" not in cli("diff t.emb new --spec new/0/embedding_spec").err
    assert "spec holds over" in cli("diff t.emb new --source-layout v5p-8").err
    Path("t.json").write_text(json.dumps(described([("a", 1000, 8), ("b", 999, 8)])))
    assert "holds over t.json" in cli("diff t.emb new --spec t.json").err


def test_a_sharded_layout_that_cannot_be_applied_is_refused(cli):
    save_plain("run/1/state", {"w": random_rows(64, 8)}, [64, 8])
    for layout in ("v6e-4", "mod:4", "mod"):
        cli.fails(f"lookup run 0 --source-layout {layout}", "cannot apply")
    cli("lookup run 0 --source-layout div")


def test_replicas_that_share_the_writing_are_not_counted_as_devices(cli):
    metadata = unpack(AUTO) / "model" / "_METADATA"
    tree = json.loads(metadata.read_text())
    for entry in tree["tree_metadata"].values():
        if shape := entry["value_metadata"].get("write_shape"):
            shape[0] *= 2
    metadata.write_text(json.dumps(tree))
    assert "rotation=" not in cli("reshard ckpt new --topology v5p-8 --stack keep").err
    assert spec_values("new/70", "shard_rotation") == ["4"]


def keras_rs_stack(tables, shards, stride):
    """The library's placement, worked out row by row."""
    heights = [-(-len(rows) // (8 * shards)) * 8 for rows in tables]
    stack = np.zeros((shards, sum(heights), 8), np.float32)
    for number, rows in enumerate(tables):
        for index, row in enumerate(rows):
            shard = (index + number * stride) % shards
            stack[shard, sum(heights[:number]) + index // shards, : len(row)] = row
    return stack.reshape(-1, 8)


def test_keras_rs_variables_are_unstacked_and_keep_their_names(cli):
    tables = [random_rows(100, 8, 1), random_rows(30, 5, 2)]

    def variables(shards, stride):
        name, sums = "trainable_variables.layer.var:user_item:table", [t + 1 for t in tables]
        return {
            name: keras_rs_stack(tables, shards, stride),
            f"{name}:slot:accumulator": keras_rs_stack(sums, shards, stride),
            "trainable_variables.layer.iteration": np.array(12, np.float32),
        }

    save_plain("run/3/pytree", variables(8, 2), [64, 8])
    Path("t.json").write_text(json.dumps(described([("item", 30, 5), ("user", 100, 8)])))
    cli.fails("lookup run 0", "user_item", "get_config()")
    found = arrays_of("run", "item", spec="t.json", source_layout="v6e-4")
    assert_same_bits(found, {"parameters": tables[1], "accumulators": tables[1] + 1})
    said = cli("reshard run new --spec t.json --source-layout v6e-4 --topology v5p-8").err
    assert "its stacks are user_item" in said
    written, wanted = stored_arrays("new/3/pytree"), variables(16, 4)
    assert written.keys() == wanted.keys()
    for name, array in wanted.items():  # Padded columns of accumulators are not zero.
        np.testing.assert_array_equal(written[name][array != 0], array[array != 0])
    assert embtool.inspect("new").tables["user"].step == 12


def optax_checkpoint(*fields, **others):
    """A table and a kernel of one shape, each with a mirror under each of the `fields`."""
    roots = ["params", *(f"opt_state.{field}" for field in fields)]
    names = [f"{root}.{name}" for root in roots for name in ("embed.w", "head.w")]
    arrays = {name: random_rows(5, 3, seed) for seed, name in enumerate(names)} | others
    save_plain("run/1/state", arrays, [4, 4])
    return arrays


def reverse(cli):
    Path("old").write_text("a\nb\nc\nd\ne\n")
    Path("new").write_text("e\nd\nc\nb\na\n")
    cli("remap t.emb --old-keys old --new-keys new")


COUNT = {"opt_state.0.count": np.array(3)}


@pytest.mark.parametrize(
    ("slots", "others", "optimizer"),
    [
        ({"0.mu": "momenta", "0.nu": "velocities"}, COUNT, "adam"),
        ({"0.sum_of_squares": "accumulators"}, {}, "adagrad"),
        ({"0.nu": "ms"}, {}, "rmsprop"),
        ({"0.mu": "mg", "0.nu": "ms", "2.trace": "mom"}, {}, "centered_rmsprop"),
        ({"0.nu": "nu", "1.trace": "trace"}, {}, None),
        ({"0.mu": "mu"}, COUNT, None),
        ({"3.my_state": "my_state"}, {}, None),
    ],
)
def test_optaxs_mirrors_are_slots_and_move_with_the_rows(cli, slots, others, optimizer):
    arrays = optax_checkpoint(*slots, **others)
    cli("load t.emb run --table params.embed.w")
    found = embtool.inspect("t.emb").tables["params.embed.w"].optimizer
    assert (found and found.name) == optimizer
    for field, slot in slots.items():
        sign = -1 if slot == "mom" else 1
        assert_same_bits(arrays_of("t.emb")[slot], sign * arrays[f"opt_state.{field}.embed.w"])
    reverse(cli)
    carry = " ".join(f"--carry {name}" for name in arrays if "head" in name)
    assert "no place for m" not in cli(f"store t.emb out --format orbax {carry}").err
    wanted = {name: rows[::-1].copy() if "embed" in name else rows for name, rows in arrays.items()}
    assert_same_bits(stored_arrays("out/1/state"), wanted)


def test_only_the_trained_tree_owns_the_mirrors_and_a_layer_is_no_mirror():
    layers = {f"{layer}.embed.w": random_rows(5, 3) for layer in ("ema", "vae.mu", "vae.logvar")}
    arrays = optax_checkpoint("0.mu", "0.nu", "parameters", **layers, **COUNT)
    assert_same_bits(arrays_of("run", "params.embed.w")["parameters"], arrays["params.embed.w"])
    picked = embtool.Pick(tables=["params.embed.w", *layers])
    tables = embtool.inspect("run", pick=picked).tables
    assert [name for name, table in tables.items() if table.slots] == ["params.embed.w"]


def test_a_mirror_can_still_be_picked_as_a_table():
    arrays = optax_checkpoint("0.mu", "0.nu", **COUNT)
    name = "opt_state.0.nu.embed.w"
    assert_same_bits(arrays_of("run", name), {"parameters": arrays[name]})


def test_slots_that_were_dropped_start_afresh_in_their_leaves(cli):
    optax_checkpoint("0.sum_of_squares")
    said = cli("store run out --format orbax --table params.embed.w --no-slots").err
    assert "sum_of_squares.embed.w is set to 0.1" in said
    written = stored_arrays("out/1/state")["opt_state.0.sum_of_squares.embed.w"]
    assert_same_bits(written, np.full((5, 3), 0.1, np.float32))


def test_adadeltas_fresh_state_is_zero_as_in_optax(cli):
    optax_checkpoint("0.e_g", "0.e_x")
    cli("store run out --format orbax --table params.embed.w --no-slots")
    written = stored_arrays("out/1/state")["opt_state.0.e_g.embed.w"]
    assert_same_bits(written, np.zeros((5, 3), np.float32))


def test_a_slot_of_another_shape_than_its_leaf_is_refused(cli):
    optax_checkpoint("0.sum_of_squares")
    cli("load t.emb run --table params.embed.w")
    cli("configure t.emb --optimizer rowwise_adagrad")
    cli.fails("store t.emb out --format orbax", "not shaped like", "sum_of_squares", "--like")


def test_an_array_that_the_user_names_as_a_slot_goes_back_to_its_leaf(cli):
    arrays = optax_checkpoint(seen=np.arange(5, dtype=np.float32), short=np.ones(4, np.float32))
    cli.fails("load t.emb run --slot counts=seen", "--table")
    cli.fails("load t.emb run --table params.embed.w --slot counts=short", "short")
    cli("load t.emb run --table params.embed.w --slot counts=seen --slot twin=params.head.w")
    reverse(cli)
    cli("store t.emb out --format orbax")
    wanted = {name: rows if name == "short" else rows[::-1].copy() for name, rows in arrays.items()}
    assert_same_bits(stored_arrays("out/1/state"), wanted)


@pytest.mark.parametrize("order", [["--table dense.0", ""], ["", "--table dense.0"]])
def test_a_dense_table_beside_the_stacks_stays_outside_them(cli, order):
    kernel = stored_arrays(unpack(AUTO) / "model")["dense.0"]
    for pick in order:
        cli(f"load t.emb ckpt {pick}")
    cli("resize t.emb --table dense.0 --rows 3 --force")
    cli("store t.emb new --format orbax --topology v5p-16 --stack auto --carry dense.1 --carry mu")
    assert_holds("new", "auto")
    assert list(embtool.inspect("new").tables) == ["a", "b", "c"]
    assert_same_bits(stored_arrays("new/70/model")["dense.0"], kernel[:3])


def test_stacks_are_carried_if_only_a_dense_table_is_picked(cli):
    without_spec(AUTO, "auto")
    cli("store ckpt new --format orbax --table dense.0")
    assert_same_bits(stored_arrays("new/70/model"), stored_arrays("ckpt/70/model"))
    cli.fails("reshard ckpt other --table dense.0 --topology v6e-8", "were not picked")
    cli(f"store {MIXED} whole --format orbax --table dense.0")
    assert_holds("whole", "mixed")


def test_a_learning_rate_schedule_keeps_its_tag_and_its_own_stack(cli):
    def table(name, rate):
        schedule = {"class_name": "ExponentialDecay", "config": {"decay_rate": rate}}
        if name == "b":
            schedule["shared_object_id"] = 7
        optimizer = {"class_name": "Adagrad", "config": {"learning_rate": schedule}}
        return {"name": name, "vocabulary_size": 90, "embedding_dim": 8, "optimizer": optimizer}

    without_spec(AUTO, "auto", tables=[table("a", 0.5), table("b", 0.5), table("c", 0.9)])
    cli("reshard ckpt new --spec t.json --source-layout v6e-4 --topology v5p-16")
    cli("reshard new newer --topology v6e-8 --stack auto --batch-size 64")
    assert [stack.name for stack in embtool.inspect("newer").layout.stacks] == ["a_b", "c"]


def test_sm3s_momentum_is_not_taken_for_rmsprops_squares(cli):
    optax_checkpoint("0.nu", **{"opt_state.0.mu.embed.w.0": np.ones(5, np.float32)})
    table = embtool.inspect("run").tables["params.embed.w"]
    assert (table.optimizer, list(table.slots)) == (None, ["nu"])


def test_flattened_state_gets_a_warning(cli):
    optax_checkpoint(**{"opt_state.0.trace": np.ones(30, np.float32)})
    assert "inside opt_state.0.trace" in cli("load t.emb run --table params.embed.w").err


@pytest.mark.parametrize(("root", "end"), [("", ""), ("state.", ""), ("optimizer.", ".value")])
def test_a_step_reaches_the_trainers_counter_and_the_count_beside_the_slots(cli, root, end):
    step, adam, schedule = (
        f"{root}{name}{end}" for name in ("step", "opt_state.0.count", "opt_state.1.count")
    )
    names = ["params.w", *(f"{root}opt_state.0.{field}.w" for field in ("mu", "nu"))]
    arrays = {name + end: random_rows(5, 3) for name in names}
    arrays |= dict.fromkeys([step, adam, schedule, "data.step"], np.array(1, np.int32))
    save_plain("run/1/state", arrays, [4, 4])
    assert f"{schedule} at 1" in cli("store run out --like run --step 50 --dense source").err
    wanted = arrays | dict.fromkeys([step, adam], np.array(50, np.int32))
    assert_same_bits(stored_arrays("out/50/state"), wanted)


def test_stacks_that_are_loaded_after_a_dense_table_are_no_longer_carried(cli):
    unpack(AUTO)
    carried = []
    for name, picks in (("a", ["--table dense.0", ""]), ("b", ["", "--table dense.0"])):
        for pick in picks:
            cli(f"load {name}.emb ckpt {pick}")
        carried.append(embtool.inspect(f"{name}.emb").carried)
    assert carried[0] == carried[1]
