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


def test_padding_and_reserve_decide_the_fit(cli):
    exact = f"plan t:{GIB // 4}:32 --optimizer sgd"
    assert smallest(cli.json(exact))["v6e"] == "v6e-1"
    assert smallest(cli.json(f"{exact} --reserve 1"))["v6e"] == "v6e-4"
    assert smallest(cli.json(f"plan t:{GIB // 4 + 1}:25 --optimizer sgd"))["v6e"] == "v6e-4"
    assert "None of v2, v3" in cli(f"{exact} --reserve 40GiB").out
    assert smallest(cli.json(f"plan t:{GIB // 2}:32 --dtype bfloat16"))["v6e"] == "v6e-1"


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
