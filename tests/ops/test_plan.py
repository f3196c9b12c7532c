import json
import sys
from pathlib import Path

import pytest

GIB = 1 << 30
MLPERF_ROWS = (
    "40000000 39060 17295 7424 20265 3 7122 1543 63 40000000 3067956 405282 10 2209 11938 155 4 "
    "976 14 40000000 40000000 40000000 590152 12973 108 36"
)


def smallest(data):
    return {name: item and item["topology"] for name, item in data["smallest"].items()}


def test_bytes_of_a_stack_worked_out_by_hand(cli):
    line = "plan a:1000:12 b:5:9 --optimizer rmsprop --topology v5p-8 --stack auto --batch-size 64"
    (found,) = cli.json(line)["topologies"]
    total = (1024 + 128) * 16 * 4 * 3 // 4
    assert found["stacks"] == [
        {"name": "a_b", "tables": ["a", "b"], "rows": 1152, "width": 16, "bytes_per_device": total}
    ]
    assert found["bytes_per_device"] == {
        "parameters": 12045,
        "slots": 24090,
        "padding": total - 3 * 12045,
        "reserve": 0,
        "total": total,
    }
    assert (found["shards"], found["hbm_per_device"], found["fits"]) == (16, 95 * GIB, True)


def test_the_mlperf_model(cli):
    shapes = " ".join(f"t{n}:{rows}:128" for n, rows in enumerate(MLPERF_ROWS.split()))
    data = cli.json(f"plan {shapes} --optimizer adagrad --topology v6e-4 --topology v5p:2x2x1")
    assert data["bytes"] == 204_184_588 * 128 * 4 * 2
    assert [item["fits"] for item in data["topologies"]] == [False, True]
    assert smallest(data) == {
        "v2": "v2-32",
        "v3": "v3-32",
        "v4": "v4-16",
        "v5e": "v5e-16",
        "v5p": "v5p-8",
        "v6e": "v6e-8",
        "tpu7x": "tpu7x-8",
    }


def on(cli, topology, line):
    (found,) = cli.json(f"plan {line} --topology {topology}")["topologies"]
    assert found["fits"] == (not found["reasons"])
    return found


def test_padding_and_reserve_decide_the_fit(cli):
    nearly = f"plan t:{GIB // 8 * 31 // 32}:25 --optimizer adagrad"  # 31 GiB with its padding.
    assert smallest(cli.json(nearly))["v6e"] == "v6e-1"
    assert smallest(cli.json(f"{nearly} --reserve 300MiB"))["v6e"] == "v6e-4"
    assert "None of v2, v3" in cli(f"{nearly} --reserve 40GiB").out


# What libtpu 0.0.53 said of one table of width 128 with Adagrad.
@pytest.mark.parametrize(
    ("topology", "rows", "reason"),
    [
        ("v5p-16", 400_000_000, "allows 16 GiB"),
        ("v5p-8", 1 << 27, None),
        ("v5p-8", (1 << 27) + 1, "16.01 GiB"),
        ("v6e-4", 133_000_000, "31.2"),
        ("v6e-4", 120_000_000, None),
    ],
)
def test_the_bounds_are_the_compilers(cli, topology, rows, reason):
    found = on(cli, topology, f"t:{rows}:128 --optimizer adagrad")
    assert [reason in item for item in found["reasons"]] == ([True] if reason else [])


def test_narrow_tables_are_trained_as_float32(cli):
    line = "t:33000000:128 --optimizer adagrad --dtype bfloat16"
    assert not on(cli, "v6e-1", line)["fits"]
    assert on(cli, "v4-8", line)["estimated_bytes_per_device"]["total"] == 0


def test_stacking_is_blamed_where_the_tables_compile_apart(cli):
    line = "a:80000000:128 b:80000000:128 --optimizer sgd --batch-size 64"
    assert on(cli, "v5p-8", line)["fits"]
    (reason,) = on(cli, "v5p-8", f"{line} --stack auto")["reasons"]
    assert "'a_b'" in reason
    assert "--stack none" in reason


def test_a_table_must_start_within_32_bits_of_its_stack(cli):
    line = "b:1024:8 --optimizer sgd --stack auto --batch-size 64"
    assert on(cli, "v5p-16", f"a:{2**31 - 1024}:8 {line}")["fits"]
    (reason,) = on(cli, "v5p-16", f"a:{2**31}:8 {line}")["reasons"]
    assert "32 bits" in reason


@pytest.mark.parametrize(
    "line",
    ["reshard s new", "store s new --format orbax", "load new s", "create new a:900:8 b:900:8"],
)
def test_writing_a_stack_that_cannot_compile_is_warned_of(cli, monkeypatch, line):
    monkeypatch.setattr("embtool.layout.memory.MOST_ARRAY_BYTES", 10_000)
    cli("create s a:900:8 b:900:8 --optimizer sgd")
    flags = "--topology v5p-8 --batch-size 64 --dry-run --stack"
    for stack, expected in (("auto", 1), ("none", 0)):
        warnings = cli.json(f"{line} {flags} {stack}").get("warnings", [])
        assert sum("will not compile for v5p-8" in item for item in warnings) == expected


def write_limits(topology="v5p-8", batch_size=65536, ids=16384, uniques=8192, **more):
    record = {
        "topology": topology,
        "batch_size": batch_size,
        "stack": "t",
        "max_ids_per_partition": ids,
        "max_unique_ids_per_partition": uniques,
    }
    Path("l.json").write_text(json.dumps({"limits": [record | more]}))


@pytest.mark.parametrize(
    ("topology", "ids", "uniques", "compilers_mib"),
    [("v5p-8", 1024, 512, 72), ("v5p-8", 16384, 8192, 1038), ("v5p-1024", 64, 64, 1030)],
)
def test_estimates_are_just_above_the_compilers_temporaries(
    cli, topology, ids, uniques, compilers_mib
):
    write_limits(topology, ids=ids, uniques=uniques)
    (found,) = cli.json("plan t:40000000:128 --optimizer adagrad --limits l.json")["topologies"]
    assert (found["topology"], found["batch_size"]) == (topology, 65536)
    assert 1 <= found["estimated_bytes_per_device"]["total"] / (compilers_mib << 20) < 1.2


def test_the_text_says_what_a_fit_does_not_cover(cli):
    write_limits("v6e-4")
    text = cli("plan t:99:8 --limits l.json").out
    assert "No limits were measured for v5p-8, v6e-1, tpu7x-8." in text
    assert "Only --compile checks that the limits fit" in text
    assert "limits" not in cli("plan t:99:8").out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--topology v5p-16 --batch-size 100", "cannot share a batch of 100"),
        ("--topology v5p-24", "only for a power of two"),
    ],
)
def test_a_slice_that_gets_no_input_is_warned_of(cli, flags, words):
    assert words in cli(f"plan t:99:8 --optimizer sgd {flags}").err


def test_limits_can_decide_the_fit(cli):
    line = "t:128000000:128 --optimizer adagrad"
    assert on(cli, "v6e-4", line)["limits"][0]["basis"] == "default"
    assert on(cli, "v6e-4", line)["fits"]
    write_limits("v6e-4", ids=30000, uniques=30000)
    (reason,) = on(cli, "v6e-4", f"{line} --limits l.json")["reasons"]
    assert "estimated" in reason


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ({}, "--topology v6e-8", "not for the topology v6e-8"),
        ({}, "--batch-size 64", "batch size 65536"),
        ({"stack": "other"}, "", "another stacking"),
        ({"topology": None, "shards": 16}, "", "names no slice"),
        ({"samples": "many"}, "", "samples must be an integer"),
    ],
)
def test_limits_that_do_not_match_are_refused(cli, change, flags, words):
    write_limits(**change)
    cli.fails(f"plan t:99:8 --limits l.json {flags}", words)


def test_without_the_compiler_one_line_says_how_to_get_it(cli, monkeypatch):
    Path("bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')  # No packages.
    Path("bare").chmod(0o755)
    monkeypatch.setenv("EMBTOOL_TPU_PYTHON", "./bare")
    cli.fails("plan t:99:8 --topology v6e-8 --compile", "pip install 'embtool[tpu]'")
    cli.fails("plan t:99:8 --topology v5p-24 --compile", "power of two")
    monkeypatch.setenv("EMBTOOL_TPU_PYTHON", "./absent")
    cli.fails("plan t:99:8 --topology v6e-8 --compile", "cannot be run")


def test_a_set_brings_its_topology_stacks_and_slots(cli):
    cli("create s a:99:8 b:99:8 --optimizer rmsprop --topology v6e-8 --stack auto --batch-size 16")
    (own,) = cli.json("plan s")["topologies"]
    assert (own["topology"], [stack["name"] for stack in own["stacks"]]) == ("v6e-8", ["a_b"])
    assert own["bytes_per_device"]["slots"] == 2 * 792
    (other,) = cli.json("plan s@1 c:99:8 --optimizer adagrad --stack none")["topologies"]
    assert [stack["name"] for stack in other["stacks"]] == ["a", "b", "c"]
    assert other["bytes_per_device"]["slots"] == 3 * 396


def test_warnings_come_once(cli):
    warnings = cli.json("plan a:9:8 --stack auto --topology v3-8 --topology v5p-8")["warnings"]
    assert ["--optimizer" in item for item in warnings] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("a:9", "NAME:ROWS:DIM"),
        ("a:0:8", "rows"),
        ("absent.emb", "absent.emb"),
        ("a:9:8 a:7:8", "two tables"),
        ("a:9:8 --topology v9-8", "generation"),
        ("a:9:8 --batch-size 0", "at least 1"),
        ("a:9:8 --stack all", "--stack"),
        ("a:9:8 --reserve lots", "not a size"),
    ],
)
def test_bad_input(cli, arguments, word):
    cli.fails(f"plan {arguments}", word)
