"""embtool's FDO figures and files against jax-tpu-embedding's own."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, peer_python
from tests.support.fdo_cases import SLICES, random_case

pytestmark = pytest.mark.oracle


def question(case, **more):
    devices, per_device = SLICES[case.topology]
    return {**vars(case), "devices": devices, "per_device": per_device, **more}


def ask(questions, script="fdo_library.py", peer="sparsecore"):
    command = [peer_python(peer), ROOT / "tests" / "oracles" / script]
    done = subprocess.run(command, input=json.dumps(questions), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def column(stack, key):
    return [batch[key] for batch in stack["batches"]]


def total_dropped(answer):
    return sum(sum(column(stack, "dropped")) for stack in answer.values())


def test_counts_drops_and_minibatches_are_the_librarys(cli):
    questions, scans = [], []
    for seed in range(60):
        case, rng = random_case(seed), np.random.default_rng(seed)
        scan = case.write()
        plain = cli.json(scan)["results"]
        devices, per_device = SLICES[case.topology]
        ids, uniques = (
            int(rng.integers(1, max(item[key] for item in plain) + 3))
            for key in ("max_ids", "max_uniques")
        )
        buffer = per_device * int(rng.integers(1, 8 * devices * per_device + 1))
        tried = f"{scan} --per-batch --max-ids {ids} --max-uniques {uniques}"
        free, bounded = (
            cli.json(tried + more)["results"] for more in ("", f" --buffer-size {buffer}")
        )
        scans.append((case, free, bounded))
        for buffers, minibatching in (
            ([None] * len(free), False),
            ([buffer] * len(free), False),
            ([item["buffer_size_per_device_with_minibatching"] for item in free], True),
        ):
            pairs = zip(free, buffers, strict=True)
            limits = {item["stack"]: [ids, uniques, size] for item, size in pairs}
            questions.append(question(case, limits=limits, minibatching=minibatching))
    answers = iter(ask(questions))
    seen = {"stacked": 0, "split": 0, "dropped": 0, "overflowed": 0, "stuck": 0}
    for case, free, bounded in scans:
        dropping, overflowing, splitting = next(answers), next(answers), next(answers)
        assert sorted(dropping) == sorted(item["stack"] for item in free)
        for ours, ours_bounded in zip(free, bounded, strict=True):
            name, batches = ours["stack"], ours["per_batch"]
            theirs = dropping[name]
            assert batches["max_ids"] == list(map(max, column(theirs, "ids")))
            assert batches["max_uniques"] == list(map(max, column(theirs, "uniques")))
            assert batches["buffer_size_per_sc"] == list(map(max, column(theirs, "buffers")))
            for key in ("ids", "uniques"):
                by_shard = np.reshape(column(theirs, key), (-1, len(ours["shards"]))).max(axis=0)
                assert [shard[key] for shard in ours["shards"]] == by_shard.tolist()
            assert batches["dropped_ids"] == column(theirs, "dropped"), case.name
            assert ours_bounded["per_batch"]["dropped_ids"] == column(overflowing[name], "dropped")
            assert batches["minibatches"] == column(splitting[name], "minibatches")
            assert ours["dropped_ids_with_minibatching"] == sum(column(splitting[name], "dropped"))
            seen["stacked"] += len(ours["tables"]) > 1
            seen["split"] += ours["max_minibatches"] > 1
            seen["dropped"] += ours["dropped_ids"] > 0
            seen["overflowed"] += ours_bounded["dropped_ids"] > ours["dropped_ids"]
            seen["stuck"] += ours["dropped_ids_with_minibatching"] > 0
    assert min(seen.values()) >= 10, seen


def as_limits(limits, buffer="suggested_coo_buffer_size_per_device"):
    keys = "max_ids_per_partition", "max_unique_ids_per_partition", buffer
    return {item["stack"]: [item[key] for key in keys] for item in limits}


def test_recommended_limits_cost_what_they_say(cli):
    questions, expected = [], []
    for seed in range(100, 120):
        case = random_case(seed, batches=5)
        scan = case.write()
        for margin in ("", "--headroom 1.2", "--quantile 0.4", "--headroom 0.3"):
            found = cli.json(f"{scan} {margin}")
            limits, totals = found["limits"], [item["ids"] for item in found["results"]]
            plain = as_limits(limits, "coo_buffer_size_without_minibatching")
            questions.append(question(case, limits=plain))
            questions.append(question(case, limits=as_limits(limits), minibatching=True))
            for key in ("drop_rate", "drop_rate_with_minibatching"):
                lost = zip(limits, totals, strict=True)
                expected.append({item["stack"]: round(item[key] * total) for item, total in lost})
            if margin in ("", "--headroom 1.2"):
                questions.append(question(case, limits=as_limits(limits)))
                expected.append(dict.fromkeys(plain, 0))
                assert expected[-3] == expected[-2] == expected[-1]
    dropped = [
        {name: sum(column(stack, "dropped")) for name, stack in answer.items()}
        for answer in ask(questions)
    ]
    assert dropped == expected
    assert sum(any(item.values()) for item in dropped) > 30


def test_the_printed_code_sets_the_limits_of_stacks(cli):
    questions, expected = [], []
    odd = "a'\"\\ {b} # 表\u2028\x85"
    for seed in (1, 2, 4, 5, 7, 8):
        case = random_case(seed)
        names = dict(zip(case.tables, (odd, "b", "c"), strict=False))
        case.tables = {names[name]: (rows, 8) for name, (rows, _) in case.tables.items()}
        case.features = [(feature, names[table]) for feature, table in case.features]
        case.write()
        Path("f.txt").write_text("".join(f"{name}={table}:int\n" for name, table in case.features))
        scan = f"fdo scan {case.name}.emb {case.name}.jsonl --features f.txt {case.layout_flags}"
        for margin in ("", "--quantile 0.3"):
            limits, text = cli.json(f"{scan} {margin}")["limits"], cli(f"{scan} {margin}").out
            code = text[text.index("# Run this") :]
            questions.append(question(case, code=code, minibatching="enable_minibatching" in code))
            expected.append(limits)
    stacked = next(item for item in questions if len(item["tables"]) > 1)
    *answers, unstacked = ask([*questions, {**stacked, "stack": "none"}])
    for answer, limits in zip(answers, expected, strict=True):
        held = {name: [*stack["limits"], stack["buffer"]] for name, stack in answer.items()}
        assert held == as_limits(limits)
        assert bool(total_dropped(answer)) == bool(limits[0]["drop_rate_with_minibatching"])
    assert sum(len(limits[0]["tables"]) > 1 for limits in expected) >= 4
    assert unstacked["refused"].startswith(odd)


def test_files_go_both_ways(cli):
    case = random_case(7, "v5p-16", batches=4)
    scan, questions = case.write(), []
    ours = cli.json(f"{scan} --save")
    for format in ("npz", "csv"):
        cli(f"fdo export {case.name}.emb ours-{format} --format {format}")
        Path(f"theirs-{format}").mkdir()
        questions.append(question(case, load=f"ours-{format}", format=format))
        questions.append(question(case, publish=f"theirs-{format}", format=format, hosts=2))
    loaded = ask(questions)[::2]
    keys = "stack", "batches", "max_ids", "max_uniques", "buffer_size_per_sc", "p99_max_ids"
    for format, answer in zip(("npz", "csv"), loaded, strict=True):
        assert total_dropped(answer) == 0
        assert {name: stack["limits"] for name, stack in answer.items()} == {
            item["stack"]: [item["max_ids"], item["max_uniques"]] for item in ours["results"]
        }
        named = f"{case.name}.emb --program-key {format}"
        assert not cli(f"fdo import {named} theirs-{format} {case.layout_flags}").err
        imported = cli.json(f"fdo show {named}")["summaries"]
        assert sorted([item[key] for key in keys] for item in imported) == sorted(
            [item[key] for key in keys] for item in ours["results"]
        )
        cli(f"fdo export {named} again-{format} --format npz")
        folders = (sorted(Path(name).iterdir()) for name in ("ours-npz", f"again-{format}"))
        for one, other in zip(*folders, strict=True):
            with np.load(one) as scanned, np.load(other) as observed:
                np.testing.assert_equal(dict(scanned), dict(observed))


def test_hash_ids_are_tensorflows_buckets(cli):
    rng, rows = np.random.default_rng(0), 1_000_003
    texts = ["".join(rng.choice(list("abc019é語"), length)) for length in [*range(1, 150), 1000]]
    texts += [str(2**70), "04e09220"]
    buckets = ask([texts, rows], "fdo_hash.py", "tensorflow")
    cli(f"create t.emb ads:{rows}:1 --init zeros --topology v5p-1024 --batch-size 2048")
    Path("log.csv").write_text("\n".join(["ads", *texts]))
    (result,) = cli.json("fdo scan t.emb log.csv --id-format hash")["results"]
    assert sorted(top["id"] for shard in result["shards"] for top in shard["top"]) == sorted(
        buckets
    )
