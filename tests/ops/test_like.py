"""`store --like`, with checkpoints that the real trainers saved as templates."""

import shutil
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import embtool
from embtool.ops.move.like import template as template_module
from tests.oracles.orbax_models import FIXTURE_MODELS, STEP, expected_arrays
from tests.support import (
    FIXTURES,
    arrays_of,
    assert_same_bits,
    files_under,
    in_group,
    peak_memory,
    random_rows,
)
from tests.support.orbax import MIXED, spec_text, stored_arrays, unpack
from tests.support.warm_starts import filled
from tests.system.test_cluster import Job

MODEL = FIXTURE_MODELS["mixed"]
FRESH = {spec["name"]: expected_arrays(MODEL, spec) for spec in MODEL["tables"]}


@pytest.fixture(autouse=True)
def template(in_scratch_directory):
    unpack(MIXED, "fresh")


def save(path, table, rows, dim, *slots, dtype=np.float32):
    names = ("parameters", *slots)
    arrays = {name: np.abs(random_rows(rows, dim, seed, dtype)) for seed, name in enumerate(names)}
    np.savez(path, **{f"{table}/{name}": values for name, values in arrays.items()})
    return arrays


def checkpoint(cli, path, table, flags, format="orbax --topology v6e-1"):
    cli(f"create {path}.emb {table} {flags}")
    cli(f"store {path}.emb {path}/ --format {format}")
    return arrays_of(path)


def test_the_output_is_the_template_with_the_sources_rows(cli):
    given = save("old.npz", "people", 211, 12, "accumulators")
    before = files_under("fresh")
    reply = cli.json("store old.npz out --like fresh --rename people=user --memory 1MiB")
    assert reply["matched"] == [
        {"table": "user", "rows_copied": 211, "rows_kept": 89, "slots": "copied"}
    ]
    assert sorted(reply["untouched"]) == sorted(FRESH.keys() - {"user"})
    for name, fresh in FRESH.items():
        assert_same_bits(arrays_of("out", name), filled(fresh, given if name == "user" else {}))
    assert spec_text(f"out/{STEP}") == spec_text(f"fresh/{STEP}")
    assert_same_bits(*(stored_arrays(f"{root}/{STEP}/optimizer") for root in ("out", "fresh")))
    assert files_under("fresh") == before


def test_a_dry_run_shows_what_is_copied_and_kept(cli):
    save("old.npz", "user", 211, 12, "accumulators")
    shown = cli("store old.npz out --like fresh --dry-run --no-slots").out.splitlines()
    assert ["user", "211", "89", "kept"] in [line.split() for line in shown]
    assert any(line.startswith("untouched:") and "geo" in line for line in shown)
    assert not Path("out").exists()


@pytest.mark.parametrize("flavour", ["v1", "v2", "v2_serving", "v3"])
def test_each_tensorflow_flavour_is_a_template(cli, flavour):
    shutil.copytree(FIXTURES / "tensorflow" / f"ckpt_{flavour}", "tf")
    Path("v1.json").write_text(
        '{"tables": {"user": {"layout": "div"}, "item": {"layout": "div"}, '
        '"tag": {"layout": "mod"}}}'
    )
    spec = "v1.json" if flavour == "v1" else None
    expected = dict(np.load("tf/expected.npz"))
    tables = {key.rpartition("/")[0] for key in expected}
    name = max(tables - {"user"})
    own = [key for key in expected if key.rpartition("/")[0] == name]
    given = {key: -expected[key][:-2] for key in own}
    np.savez("old.npz", **given)
    embtool.store("old.npz", "out/", like="tf", like_spec=spec)
    embtool.store("out", "held.npz", pick=embtool.Pick(spec=spec))
    assert_same_bits(dict(np.load("held.npz")), filled(expected, given))


def test_errors_about_the_template_name_its_own_flags(cli):
    shutil.copytree(FIXTURES / "tensorflow" / "ckpt_v1", "tf")
    save("old.npz", "user", 3, 4)
    assert "--source-layout" not in cli.fails("store old.npz out --like tf", "--like-layout")


@pytest.mark.parametrize(
    ("table", "flags", "words"),
    [
        (("people", 9, 12), "", ["no table 'people'", "--rename", "geo"]),
        (("user", 301, 12), "", ["301 x 12", "300 x 12", "rows"]),
        (("user", 9, 16), "", ["9 x 16", "width"]),
        (("user", 9, 12), "--topology v6e-8", ["no layout"]),
        (("user", 9, 12), "--stack auto", ["no layout"]),
        (("user", 9, 12), "--dtype float16", ["--dtype"]),
        (("user", 9, 12), "--format orbax", ["--format"]),
        (("user", 9, 12), "--since 0", ["--since"]),
        (("user", 9, 12), "--step -1", ["--step"]),
        (("user", 9, 12), "--dense both", ["template, source"]),
        (("user", 9, 12), "--set lr=1", ["--optimizer"]),
        (("user", 9, 12, "ms", "mom"), "--set rh=1", ["'rho'"]),
        (("user", 9, 12, "ms", "mom"), "--optimizer adam", ["ms, mom", "momenta"]),
    ],
)
def test_what_does_not_fit_is_refused(cli, table, flags, words):
    save("old.npz", *table)
    cli.fails(f"store old.npz out --like fresh {flags}", *words)
    assert not Path("out").exists()


def test_only_a_checkpoint_is_a_template_and_it_is_never_overwritten(cli):
    save("old.npz", "user", 9, 12)
    cli("load fresh.emb fresh")
    for other in ("old.npz", "fresh.emb"):
        cli.fails(f"store old.npz out --like {other}", "cannot be a template")
    before = files_under("fresh")
    cli.fails("store old.npz fresh --like fresh --force")
    assert files_under("fresh") == before


@pytest.mark.parametrize("flag", ["--step 0", "--dense source", "--set lr=1", "--like-layout mod"])
def test_its_flags_need_a_template(cli, flag):
    save("old.npz", "user", 9, 12)
    cli.fails(f"store old.npz out.npz {flag}", flag.split()[0], "needs --like")


def test_another_optimizers_slots_stay_the_templates(cli):
    given = save("old.npz", "user", 9, 12, "accumulators", "linears")
    reply = cli.json("store old.npz out --like fresh")
    assert reply["matched"][0]["slots"] == "kept"
    assert any("ftrl" in text and "adagrad" in text for text in reply["warnings"])
    expected = filled(FRESH["user"], {"parameters": given["parameters"]})
    assert_same_bits(arrays_of("out", "user"), expected)


def test_slots_that_only_their_names_match_get_a_warning(cli):
    given = save("old.npz", "tag", 9, 4, "0", "1")
    assert "by their names alone" in cli("store old.npz out --like fresh").err
    assert_same_bits(arrays_of("out", "tag"), filled(FRESH["tag"], given))


def test_rmsprop_goes_to_the_librarys_rule_and_back(cli):
    library = "--optimizer adagrad_momentum --set beta2=0.75 --set momentum=0.5 --set lr=0.125"
    fresh = checkpoint(cli, "jax", "ads:40:8", f"{library} --set initial_momenta=3")
    legacy = checkpoint(cli, "tf", "ads:50:8", "--optimizer rmsprop", "tf")
    given = save("old.npz", "ads", 30, 8, "ms", "mom")
    for flags, lr in (("--set lr=0.25 --set momentum=0.5", 0.25), ("", 0.125)):
        reply = cli.json(f"store old.npz out --like jax --force {flags}")
        assert reply["matched"][0]["slots"] == "converted"
        assert ("lr=0.125" in str(reply.get("warnings"))) == (not flags)
        converted = {
            "parameters": given["parameters"],
            "accumulators": given["ms"],
            "momenta": given["mom"] / lr,
        }
        assert_same_bits(arrays_of("out"), filled(fresh, converted))
    assert cli.json("store out back/ --like tf")["matched"][0]["slots"] == "converted"
    between = {"parameters": fresh["parameters"], "ms": fresh["accumulators"]}
    between["mom"] = fresh["momenta"] * 0.125
    assert_same_bits(arrays_of("back"), filled(filled(legacy, between), given))


@pytest.mark.parametrize("setting", ["beta2=1", "exponent=3", "use_nesterov=true"])
def test_rmsprop_is_not_converted_to_a_rule_that_differs(cli, setting):
    flags = f"--optimizer adagrad_momentum --set {setting}"
    fresh = checkpoint(cli, "jax", "ads:9:8", flags + " --set beta2=0.9" * (setting != "beta2=1"))
    given = save("old.npz", "ads", 9, 8, "ms", "mom")
    assert cli.json("store old.npz out --like jax")["matched"][0]["slots"] == "kept"
    assert_same_bits(arrays_of("out"), {**fresh, "parameters": given["parameters"]})


def test_what_the_source_records_holds_over_flags(cli):
    flags = "--optimizer adam --set lr=0.5 --dry-run"
    warnings = " ".join(cli.json(f"store fresh out --like fresh --table user {flags}")["warnings"])
    assert "records adagrad" in warnings
    assert "records lr=0.02" in warnings


def test_rows_take_the_templates_dtype_unless_they_overflow(cli):
    fresh = checkpoint(cli, "tf", "ads:9:4", "--dtype float16", "tf")
    given = save("old.npz", "ads", 7, 4)
    assert "float32 to float16" in cli("store old.npz out/ --like tf").err
    assert_same_bits(arrays_of("out"), filled(fresh, given))
    given["parameters"][5, 1] = 1e6
    embtool.load("big.emb", {"ads": given["parameters"].astype(ml_dtypes.bfloat16)})
    cli.fails("store big.emb big/ --like tf", "row 5", "float16")
    assert not Path("big").exists()


def test_processes_share_the_work():
    given = save("old.npz", "user", 211, 12, "accumulators")
    in_group(
        3, lambda group: embtool.store("old.npz", "out", like="fresh", run=embtool.Run(group=group))
    )
    assert_same_bits(arrays_of("out", "user"), filled(FRESH["user"], given))
    assert_same_bits(arrays_of("out", "item"), FRESH["item"])


def test_the_step_is_the_templates_or_the_one_given(cli):
    save("old.npz", "word", 9, 8, "momenta", "velocities")
    assert "--step" in cli("store old.npz same --like fresh").err
    assert "--step" not in cli("store old.npz none --like fresh --no-slots").err
    assert "--step" not in cli("store old.npz later --like fresh --step 5000").err
    cli("store old.npz zero --like fresh --step 0")
    for name, step in {"same": STEP, "later": 5000, "zero": 0}.items():
        assert [path.name for path in Path(name).iterdir()] == [str(step)]
        assert stored_arrays(f"{name}/{step}/optimizer")["step.value"] == step


def test_a_carried_matrix_takes_rows_and_dense_source_brings_the_rest(cli):
    given = save("old.npz", "small", 3, 6)
    fresh = stored_arrays(f"fresh/{STEP}/model")
    cli("store old.npz trained --like fresh --rename small=dense.0 --step 900")
    trained = stored_arrays("trained/900/model")
    expected = np.concatenate([given["parameters"], fresh["dense.0"][3:]])
    assert_same_bits(trained["dense.0"], expected)
    cli("load trained.emb trained")
    for source in ("trained", "trained.emb"):
        for dense, kernel in (("template", fresh["dense.0"]), ("source", expected)):
            reply = cli.json(f"store {source} out --like fresh --dense {dense} --force")
            assert_same_bits(stored_arrays(f"out/{STEP}/model")["dense.0"], kernel)
            assert stored_arrays(f"out/{STEP}/optimizer")["step.value"] == STEP
        assert reply["dense"]["kept"] == ["step.value"]


def test_rows_whose_keys_differ_are_refused(cli, monkeypatch):
    """No trainer's checkpoint has keys yet, so the template is given some."""
    opened = template_module.open_whole

    def with_keys(*arguments):
        (source,) = opened(*arguments)
        geo = replace(source.tables["geo"], keys=lambda: iter([list("ab"), list("cdefghi")]))
        return [replace(source, tables={**source.tables, "geo": geo})]

    monkeypatch.setattr(template_module, "open_whole", with_keys)
    for name, keys in {"same": "abc", "other": "abx"}.items():
        Path(f"{name}.vec").write_text("3 3\n" + "".join(f"{key} 1 2 3\n" for key in keys))
    cli("store same.vec out --like fresh --table geo")
    cli.fails("store other.vec out2 --like fresh --table geo", "row 2", "'x'", "'c'", "remap")


@pytest.mark.slow
def test_a_cluster_writes_the_same(cli):
    given = save("old.npz", "user", 211, 12, "accumulators")
    assert (
        Job("store old.npz out --like fresh --step 9", 2).result()["matched"][0]["rows_kept"] == 89
    )
    for name, fresh in FRESH.items():
        assert_same_bits(arrays_of("out", name), filled(fresh, given if name == "user" else {}))


@pytest.mark.slow
def test_memory_is_bounded(cli):
    rule = "--optimizer adagrad_momentum --set beta2=0.9 --set momentum=0.5"
    cli(f"create new.emb ads:1100000:64 {rule} --topology v6e-4 --init zeros")
    cli("store new.emb large --format orbax")
    cli("create old.emb ads:1000000:64 --optimizer rmsprop --set momentum=0.5 --init zeros")
    assert (
        peak_memory("store", "old.emb", "out", "--like", "large", "--memory", "16MiB") < 200 << 20
    )
