"""Writing Orbax checkpoints: the real sample, and each fault of jax-tpu-embedding's converter."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.oracles.orbax_models import FIXTURE_MODELS, values
from tests.support import (
    arrays_of,
    assert_same_bits,
    files_under,
    in_group,
    public_file,
    random_rows,
)
from tests.support.orbax import (
    AUTO,
    MIXED,
    NNX,
    assert_holds,
    edit,
    spec_text,
    spec_values,
    stored_arrays,
    unpack,
)


@pytest.fixture(params=["directly", "through a set"])
def convert(request, cli):
    """Reshards a checkpoint to `new`, and returns what was said on stderr."""

    def run(source, layout):
        if request.param == "directly":
            return cli(f"reshard {source} new {layout}").err
        cli(f"load t.emb {source}")
        return cli(f"reshard t.emb {layout}").err + cli("store t.emb new --format orbax").err

    return run


def test_the_real_sample_equals_the_converters_output(convert):
    said = convert(public_file("checkpoint-2x2x2.tgz"), "--topology v5p-8")
    theirs = unpack(public_file("converted-2x2x1.tgz"))
    for item in ("model", "optimizer"):
        assert_same_bits(stored_arrays(f"new/1000/{item}"), stored_arrays(theirs / item))
    assert spec_text("new/1000") == spec_text(theirs).replace("partition: 64", "partition: 256")
    assert "estimate" in said


def test_mixed_optimizers_keep_their_own_slots(convert):
    """The converter drops Adagrad's slots after an SGD stack, or fails."""
    convert(MIXED, "--topology v6e-4")
    assert_holds("new", "mixed")
    names = {name.removeprefix(f"{NNX}.") for name in stored_arrays("new/70/model")}
    assert {
        "my.stack/0.slot.accumulator",
        "word.slot.velocity",
        "geo.slot.nu",
        "tag.slot.1",
    } < names


def test_adagrad_may_sort_first(cli):
    cli(
        f"reshard {MIXED} new --topology v6e-4 --table item --table word "
        "--table a_sgd --rename a_sgd=z"
    )
    assert [arrays_of("new", name).keys() - {"parameters"} for name in ("item", "word", "z")] == [
        {"accumulators"},
        {"momenta", "velocities"},
        set(),
    ]


def test_manual_stacks_keep_their_name_order_and_rotation(convert):
    convert(MIXED, "--topology v6e-4")
    assert spec_values("new/70", "stack_name") == ["a_sgd", "my.stack/0", "word", "geo", "tag"]
    array = stored_arrays("new/70/model")[f"{NNX}.my.stack/0.table"].reshape(8, 24 + 40, 16)
    ids = np.arange(300)
    assert_same_bits(
        array[(ids + 3) % 8, 24 + ids // 8, :12], values(FIXTURE_MODELS["mixed"], "user", 0)
    )
    assert spec_values("new/70", "col_offset") == ["192", "192"]
    assert spec_values("new/70", "col_shift") == ["3", "3"]


def test_tables_that_were_apart_stay_apart(cli):
    cli("create t.emb a:10:8 b:10:8 --optimizer adagrad --topology v5p-8 --batch-size 64")
    cli("store t.emb ckpt --format orbax")
    cli("reshard ckpt new --topology v6e-4")
    assert spec_values("new/0", "stack_name") == ["a", "b"]


def test_padding_is_never_nan(cli):
    cli(f"reshard {MIXED} new --topology v6e-4")
    arrays = stored_arrays("new/70/model")
    assert not any(np.isnan(array).any() for array in arrays.values())
    assert arrays[f"{NNX}.my.stack/0.slot.accumulator"][0, 5:].min() > 0


def test_laprop_and_custom_optimizers_are_not_rewritten_as_sgd(convert):
    convert(MIXED, "--topology v6e-4")
    assert spec_values("new/70", "type") == [
        "SGD",
        "ADAGRAD",
        "ADAGRAD",
        "ADAM",
        "CUSTOM",
        "CUSTOM",
    ]


@pytest.mark.parametrize("full_spec", [True, False])
def test_limits_grow_and_the_batch_size_is_written(convert, full_spec):
    spec = unpack(MIXED) / "embedding_spec/proto.pbtxt"
    if not full_spec:
        spec.write_text(re.sub(r"(?s)    combiner:.*?\n    }\n", "", spec.read_text()))
    said = convert("ckpt", "--topology v6e-4 --batch-size 128")
    assert spec_values("new/70", "max_ids_per_partition") == ["768", "2048", "768", "768", "768"]
    assert spec_values("new/70", "total_sample_count") == ["128", "512", "128", "128", "128"]
    assert bool(spec_values("new/70", "type")) == full_spec
    assert "estimate" in said


def test_limits_do_not_shrink_on_a_larger_slice_or_reset_in_new_stacks(cli):
    assert "limits" not in cli(f"reshard {MIXED} large --topology v5p-32").err
    assert spec_values("large/70", "max_unique_ids_per_partition") == [
        "48",
        "256",
        "48",
        "48",
        "48",
    ]
    assert "estimates" in cli(f"reshard {AUTO} merged --topology v5p-16 --stack auto").err
    assert spec_values("merged/70", "max_ids_per_partition") == [str(256 + 96)]


def test_without_a_target_the_spec_still_describes_the_arrays(cli):
    cli(f"store {MIXED} new --format orbax")
    assert spec_text("new/70") == spec_text(unpack(MIXED))
    assert_holds("new", "mixed")


def test_a_slice_without_sparsecores_is_refused_for_a_checkpoint_but_not_for_a_set(cli):
    cli.fails(f"reshard {MIXED} new --topology v4-8", "--topology with SparseCores")
    cli(f"load t.emb {MIXED} --topology v4-16")
    assert_holds("t.emb", "mixed")


def test_a_checkpoint_of_the_same_shape_for_other_shards_has_its_rows_moved(cli):
    """The library's own restore would take one for the other."""
    np.save("w.npy", table := random_rows(256, 8))
    cli("store w.npy ckpt --format orbax --topology v5p-16")
    cli("reshard ckpt new --topology v5p-8")
    for folder, shards in (("ckpt", 32), ("new", 16)):
        stored = stored_arrays(f"{folder}/0/model")[f"{NNX}.w.table"]
        assert_same_bits(stored.reshape(shards, -1, 8).swapaxes(0, 1).reshape(256, 8), table)


def test_auto_stacks_that_the_target_would_change_need_a_choice(cli):
    cli.fails(f"reshard {AUTO} new --topology v5p-16", "a_b, c", "--stack auto")
    cli(f"load t.emb {AUTO} --topology v5p-16")
    cli.fails("store t.emb new --format orbax", "--stack auto")
    for number, (flags, names) in enumerate(
        [
            ("--stack auto", ["a_b_c"]),
            ("--stack keep", ["a_b", "c"]),
            ("--stack none", ["a", "b", "c"]),
            ("--batch-size 1048576", ["a_b", "c"]),
        ]
    ):
        cli(f"reshard {AUTO} new{number} --topology v5p-16 {flags}")
        assert spec_values(f"new{number}/70", "stack_name") == names
        assert_holds(f"new{number}", "auto")


@pytest.mark.parametrize("archive", [MIXED, AUTO])
def test_everything_else_passes_through(convert, archive):
    step = unpack(archive)
    spec = step / "embedding_spec/proto.pbtxt"
    edit(spec, "type: ADAGRAD", 'type: LION\n      decay { kind: "cosine" }')
    edit(spec, "    feature_specs {", "    colour: 'red'\n    feature_specs {\n      hot: [1, 2]")
    edit(spec, "  stack_name", "  quantized: true\n  stack_name")
    spec.write_text(spec.read_text() + "version: 9\n")
    before = {field: spec_values(step, field) for field in ("type", "quantized", "version")}
    convert("ckpt", "--topology v6e-8 --stack keep")
    assert {field: spec_values("new/70", field) for field in before} == before
    assert [spec_values("new/70", field)[0] for field in ("colour", "hot", "kind")] == [
        "red",
        "1",
        "cosine",
    ]
    assert_same_bits(stored_arrays("new/70/optimizer"), stored_arrays(step / "optimizer"))
    old, new = stored_arrays(step / "model"), stored_arrays("new/70/model")
    assert old.keys() == new.keys()
    for name in ("dense.0", "dense.1"):
        assert_same_bits(new[name], old[name])
    assert json.loads(Path("new/70/data/metadata").read_text()) == {"at": 5}


def test_an_updated_set_is_stored_at_a_later_step(cli):
    cli(f"load t.emb {MIXED}")
    np.savez("g.npz", ids=[[3], [4]], grads=np.ones((2, 1, 8), np.float32))
    cli("update t.emb g.npz --table word")
    cli("configure t.emb --table word --set lr=0.125")
    cli("store t.emb new --format orbax")
    cli("diff t.emb new@72")
    tables = embtool.inspect("new").tables
    assert (tables["word"].step, tables["user"].step) == (72, 70)
    assert tables["word"].optimizer == embtool.inspect("t.emb").tables["word"].optimizer


def test_rmsprop_goes_on_as_the_equivalent_rule(cli):
    cli("create t.emb w:20:5 --optimizer rmsprop --set lr=0.1 --set momentum=0.5 --set rho=0.8")
    np.savez("g.npz", ids=np.arange(20), grads=random_rows(20, 5))
    cli("update t.emb g.npz")
    assert "ADAGRAD_MOMENTUM" in cli("store t.emb new --format orbax --topology v6e-4").err
    cli("load u.emb new")
    for name in ("t.emb", "u.emb"):
        cli(f"update {name} g.npz")
    np.testing.assert_allclose(
        *(arrays_of(name)["parameters"] for name in ("t.emb", "u.emb")), atol=1e-6
    )


@pytest.mark.parametrize(
    "optimizer",
    ["sgd", "momentum", "adagrad", "centered_rmsprop", "adam", "ftrl", "adadelta", "laprop", "f2a"],
)
def test_any_set_comes_back_from_a_checkpoint(cli, optimizer):
    cli(f"create t.emb a:33:5 b:2:9 --optimizer {optimizer} --set lr=0.25")
    cli("store t.emb new --format orbax --topology tpu7x-16")
    assert_same_bits(arrays_of("new", "b"), arrays_of("t.emb", "b"))
    found = embtool.inspect("new")
    assert (found.tables["a"].optimizer.name, found.layout.topology) == (optimizer, "tpu7x-16")
    assert found.tables["a"].optimizer.settings["lr"] == 0.25


def test_other_dtypes_and_slots_of_one_number_a_row_are_kept(cli):
    arrays = {"parameters": random_rows(9, 3, dtype=np.float16), "hits": np.arange(9)}
    np.savez("w.npz", **arrays)
    assert "float32" in cli("store w.npz new --format orbax --topology v6e-4").err
    assert_same_bits(arrays_of("new"), arrays)


def test_only_the_step_is_replaced_and_only_with_force(cli):
    shutil.copytree(unpack(MIXED), "new/99")
    later = files_under("new/99")
    assert "new/99" in cli("reshard ckpt new --topology v6e-4").err
    cli.fails("reshard ckpt new --topology v6e-8", "--force")
    cli("reshard ckpt new --topology v6e-8 --force")
    assert files_under("new/99") == later
    cli.fails("reshard ckpt ckpt --topology v6e-8 --force", "overlaps")
    cli.fails("store ckpt out --format orbax --rename word=x/../../../../y", "cannot name a file")


def test_several_processes_write_what_one_does(cli):
    cli(f"reshard {MIXED} one --topology v5p-16")
    target = embtool.Target(topology="v5p-16")
    in_group(
        3, lambda group: embtool.reshard(MIXED, "many", target=target, run=embtool.Run(group=group))
    )
    one, many = (
        {path.relative_to(name): data for path, data in files_under(name).items()}
        for name in ("one", "many")
    )
    assert one == many
