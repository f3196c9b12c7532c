"""Real processes on loopback, against one process doing the same."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import embtool
from tests.support import EMBTOOL, arrays_of, child_environment, files_under, random_rows

pytestmark = pytest.mark.slow
ROWS, DIM = 60_000, 32
MODEL_BYTES = 3 * ROWS * DIM * 4


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Job:
    """One command line, or one for each process. `jobs` is a TF_CONFIG's count of each type."""

    def __init__(self, lines, size=None, jobs=None, program=EMBTOOL, started=None):
        size = size or sum(jobs.values())
        lines, address = [lines] * size if isinstance(lines, str) else lines, free_address()
        tasks = [(job, index) for job, count in (jobs or {}).items() for index in range(count)]
        cluster = {job: [address] * count for job, count in (jobs or {}).items()}
        self.processes = []
        for rank, line in enumerate(lines[:started]):
            flags, variables = (
                f"--coordinator {address} --num-processes {size} --process-id {rank}",
                {},
            )
            if jobs:
                task = dict(zip(("type", "index"), tasks[rank], strict=True))
                flags = "--cluster tf-config"
                variables = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
            self.processes.append(
                subprocess.Popen(
                    [*program, *shlex.split(f"{line} {flags} --json")],
                    env=child_environment(RANK=str(rank), **variables),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )

    def wait(self):
        try:
            self.outputs = [process.communicate(timeout=240) for process in self.processes]
        finally:
            for process in self.processes:
                process.kill()
                process.wait()
        return [process.returncode for process in self.processes]

    def result(self, code=0):
        """The chief's JSON. The others print nothing."""
        assert set(self.wait()) == {code}, self.outputs
        assert [text for output in self.outputs[1:] for text in output if text] == []
        return json.loads(self.outputs[0][0])

    def errors(self, code):
        assert set(self.wait()) == {code}, self.outputs
        assert all(len(err.splitlines()) == 1 for _, err in self.outputs), self.outputs
        return [json.loads(out)["error"]["message"] for out, _ in self.outputs]


@pytest.fixture
def table_set(cli):
    arrays = {
        name: random_rows(ROWS, DIM, seed) ** 2
        for seed, name in enumerate(["parameters", "ms", "mom"])
    }
    Path("ads").mkdir()
    for name, values in arrays.items():
        np.save(f"ads/{name}.npy", values)
    cli("load t.emb ads --optimizer rmsprop --set momentum=0.5 --topology v5p-32")


def assert_shared_evenly(result, most_read):
    reads, writes = (
        [item[key] for item in result["processes"]] for key in ("bytes_read", "bytes_written")
    )
    assert MODEL_BYTES <= sum(reads) <= most_read * MODEL_BYTES
    assert max(reads) <= 1.3 * sum(reads) / len(reads)
    assert MODEL_BYTES / len(writes) <= max(writes) <= 1.05 * MODEL_BYTES / len(writes)


@pytest.mark.parametrize(
    ("size", "line", "most_read"),
    [
        (2, "reshard t.emb out --topology v5p-64", 1.05),
        (2, "reshard t.emb out --topology v5p-16", 1.05),
        (4, "load out ads --topology v5p-32", 1.05),
        (3, "shard t.emb out --shards 9 --strategy div", 1.1),
        (4, "store t.emb out --format orbax --topology v6e-16", 1.05),
    ],
)
def test_moves_are_bit_identical_and_shared_evenly(table_set, cli, size, line, most_read):
    assert_shared_evenly(Job(line, size).result(), most_read)
    cli(line.replace(" out", " alone"))
    assert embtool.verify("out").fingerprint == embtool.verify("alone").fingerprint is not None
    assert embtool.inspect("out").layout == embtool.inspect("alone").layout


def test_any_count_of_processes_compacts_checks_and_compares(table_set, cli):
    embtool.update("t.emb", {"ids": [5, ROWS - 1], "grads": np.ones((2, DIM))})
    fingerprint = embtool.verify("t.emb").fingerprint
    assert Job("compact t.emb", 3).result()["version"] == 3
    assert Job("verify t.emb", 3).result()["fingerprint"] == fingerprint
    assert Job("diff t.emb@1 t.emb", 2).result(code=1)["tables"][0]["first_ids"] == [5, ROWS - 1]
    assert Job("store t.emb one.h5", 2).result()["written"]
    assert embtool.verify("one.h5").fingerprint == fingerprint


def test_processes_share_a_search(table_set):
    trained = [5, ROWS // 2, ROWS - 1]
    embtool.update("t.emb", {"ids": trained, "grads": np.ones((3, DIM))})
    result = Job("find t.emb --unchanged t.emb@1", 2).result()
    ids = [row["id"] for row in result["tables"][0]["rows"]]
    assert ids == np.delete(np.arange(ROWS), trained).tolist()
    both_versions = 2 * ROWS * DIM * 4
    assert max(item["bytes_read"] for item in result["processes"]) <= 0.7 * both_versions


def test_a_scan_counts_what_one_process_counts(table_set, cli):
    np.savez("log.npz", ads=np.random.default_rng(0).zipf(1.3, (640, 5)) % ROWS)
    line = "fdo scan t.emb log.npz --batch-size 128"
    alone, together = cli.json(line), Job(f"{line} --save", 3).result()
    assert (together["results"], together["limits"]) == (alone["results"], alone["limits"])
    assert cli.json("fdo limits t.emb")["limits"][0]["basis"] == "measured"


@pytest.mark.parametrize("log", ["log.parquet", "parts"])
def test_each_process_reads_its_share_of_a_log(table_set, cli, log):
    ids = np.random.default_rng(0).integers(0, ROWS, (2, 2_400_000))
    table = pyarrow.table({"ads": ids[0], "other": ids[1]})
    if log == "parts":
        Path("parts").mkdir()
        for number, rows in enumerate(np.split(np.arange(len(table)), [7, 800_001, 1_600_007])):
            pyarrow.csv.write_csv(table.take(rows), f"parts/{number}.csv")
        with Path("parts/3.csv").open("a") as last:
            last.write('"ads","other"\n1,2\n')
    else:
        pyarrow.parquet.write_table(table, log, row_group_size=70_001)
    size = sum(path.stat().st_size for path in [*Path().glob("parts/*"), *Path().glob("log.*")])
    line = f"fdo scan t.emb {log} --batch-size 65536 --feature ads=ads --feature other=ads"
    alone, together = cli.json(line), Job(line, 3).result()
    reads = [item["bytes_read"] for item in together.pop("processes")]
    assert together == alone
    assert not alone["results"][0]["top_is_exact"]
    assert ("copy of the header" in str(together.get("warnings"))) == (log == "parts")
    assert sum(reads) >= 0.99 * size
    assert max(reads) <= 0.45 * size


def save_gradients(name, seed, steps=3, count=3000):
    random = np.random.default_rng(seed)
    ids = random.zipf(1.2, (steps, count)) % ROWS
    np.savez(name, ids=ids, grads=random.standard_normal((steps, count, DIM), np.float32))


@pytest.mark.parametrize(
    "jobs",
    [{"worker": 2}, {"chief": 1, "worker": 1, "ps": 2}, {"master": 1, "worker": 1, "ps": 1}],
    ids=str,
)
def test_updates_agree_with_one_process(table_set, cli, jobs):
    save_gradients("first.npz", 0)
    np.savez("dense.npz", grads=random_rows(ROWS, DIM))
    Path("last.jsonl").write_text(
        "".join(json.dumps({"id": id, "grad": [1] * DIM}) + "\n" for id in (0, 1, 0, 63))
    )
    cli("load alone.emb t.emb")
    arguments = "first.npz dense.npz first.npz last.jsonl --lr 0.1 --memory 4M"
    alone, together = (
        cli.json(f"update alone.emb {arguments}"),
        Job(f"update t.emb {arguments}", jobs=jobs).result(),
    )
    assert together.items() >= alone.items()
    assert embtool.inspect("t.emb").tables["ads"].step == 8
    assert embtool.diff("t.emb", "alone.emb", atol=1e-5, rtol=1e-5).equal
    assert embtool.verify("t.emb").ok


def test_parameter_servers_alone_write_and_workers_alone_read_gradients(table_set):
    save_gradients("g.npz", 0)
    before = arrays_of("t.emb")["parameters"]
    processes = Job("update t.emb g.npz", jobs={"chief": 1, "ps": 2}).result()["processes"]
    assert [item["bytes_written"] > 0 for item in processes] == [False, True, True]
    changed = (arrays_of("t.emb")["parameters"] != before).any(axis=1)
    assert np.flatnonzero(changed).tolist() == np.unique(np.load("g.npz")["ids"]).tolist()


def test_bad_input_in_one_share_stops_all_and_leaves_nothing(table_set):
    save_gradients("good.npz", 0)
    np.savez("bad.npz", ids=[1, 2, 3, ROWS], grads=np.ones((4, DIM)))
    before = files_under("t.emb")
    for message in Job("update t.emb good.npz bad.npz --memory 1M", 2).errors(code=2):
        assert f"bad.npz: table 'ads': id {ROWS} is out of range" in message
    assert files_under("t.emb") == before


def test_the_chief_reads_gradients_from_a_process_substitution(table_set):
    Path("g.jsonl").write_text(json.dumps({"id": 7, "grad": [1] * DIM}))
    shell = ["bash", "-c", 'exec "$@" <(cat g.jsonl)', "bash", *EMBTOOL]
    assert Job("update t.emb", 2, program=shell).result()["gradient_rows"] == 1
    assert embtool.diff("t.emb@1", "t.emb").tables[0].first_ids == [7]


def test_all_share_the_work_when_the_chief_reads_limits_from_stdin(table_set):
    limits = {"stack": "ads", "topology": "v5p-64", "batch_size": 1024}
    limits |= {"max_ids_per_partition": 77, "max_unique_ids_per_partition": 33}
    shell = ["bash", "-c", '[ $RANK = 0 ] && exec <limits.json; exec "$@"', "bash", *EMBTOOL]
    line = "reshard t.emb --topology v5p-64 --limits -"
    Path("limits.json").write_text("[]")
    assert all("stdin" in message for message in Job(line, 2, program=shell).errors(code=2))
    Path("limits.json").write_text(json.dumps({"limits": [limits]}))
    assert_shared_evenly(Job(line, 2, program=shell).result(), 1.05)
    (stack,) = embtool.inspect("t.emb").layout.stacks
    assert (stack.limits.max_ids, stack.limits.max_uniques) == (77, 33)


def test_processes_that_disagree_fail_with_the_cause(table_set):
    for message in Job(["reshard t.emb --shards 2", "reshard t.emb --shards 3"], 2).errors(code=2):
        assert "disagree on the command" in message
    assert embtool.inspect("t.emb").version == 1


def test_an_absent_process_ends_the_others(table_set):
    job = Job("reshard t.emb --shards 2 --cluster-timeout 3", 3, started=2)
    assert all("cluster" in message for message in job.errors(code=4))
    assert embtool.inspect("t.emb").version == 1


def test_the_evaluator_verifies_new_versions_and_writes_nothing(table_set):
    config = {"cluster": {"chief": [free_address()]}, "task": {"type": "evaluator", "index": 0}}
    line = "reshard t.emb --shards 2 --cluster tf-config --cluster-timeout 8"
    environment = child_environment(TF_CONFIG=json.dumps(config))
    with subprocess.Popen(
        [*EMBTOOL, *line.split()], env=environment, stdout=subprocess.PIPE, text=True
    ) as evaluator:
        assert "t.emb@1: ok" in evaluator.stdout.readline()
        embtool.reshard("t.emb", target=embtool.Target(shards=5))
        assert "t.emb@2: ok" in evaluator.stdout.readline()
        assert evaluator.wait() == 0
    assert embtool.inspect("t.emb").layout.shards == 5


def dying(monkeypatch, rank, operation, count):
    """Make one process's child kill itself at the given call of a file-system operation."""
    Path("hook").mkdir(exist_ok=True)
    Path("hook/sitecustomize.py").write_text(f"""
import itertools, os
if os.environ.get("RANK") == "{rank}" and "EMBTOOL_SUPERVISED" in os.environ:
    from embtool.storage import fs
    real, calls = fs.{operation}, itertools.count(1)
    def die_first(*arguments):
        if next(calls) == {count}:
            os.kill(os.getpid(), 9)
        return real(*arguments)
    fs.{operation} = die_first
""")
    monkeypatch.setenv("PYTHONPATH", str(Path("hook").absolute()))


@pytest.mark.parametrize(
    ("line", "rank", "operation", "count", "version"),
    [
        ("reshard t.emb --topology v5p-64", 1, "create", 1, 1),
        ("reshard t.emb --topology v5p-64", 0, "pwrite", 500, 1),
        ("reshard t.emb --topology v5p-64", 1, "sync", 2, 1),
        ("reshard t.emb --topology v5p-64", 0, "link", 1, 1),
        ("reshard t.emb --topology v5p-64", 0, "rename", 1, 2),
        ("update t.emb g.npz", 1, "sync", 1, 1),
    ],
)
def test_a_killed_process_leaves_the_old_version_or_the_new(
    table_set, cli, monkeypatch, line, rank, operation, count, version
):
    save_gradients("g.npz", 0)
    fingerprint = embtool.verify("t.emb").fingerprint
    dying(monkeypatch, rank, operation, count)
    Job(f"{line} --cluster-timeout 10", 2).errors(code=4)
    found = embtool.verify("t.emb")
    assert (found.ok, found.version, found.fingerprint) == (True, version, fingerprint)
    assert cli.json("update t.emb g.npz")["version"] == version + 1


def test_killing_a_supervisor_kills_its_work(table_set):
    os.mkfifo("never.jsonl")
    job = Job("update t.emb never.jsonl --cluster-timeout 10", 2)
    with open("never.jsonl", "w"):  # Returns once the chief is waiting for gradients.
        job.processes[0].send_signal(signal.SIGKILL)
        assert job.wait() == [-signal.SIGKILL, 4]
    assert (
        embtool.reshard("t.emb", target=embtool.Target(shards=2), run=embtool.Run(wait=5)).version
        == 2
    )


@pytest.mark.parametrize("line", ["reshard t.emb", "reshard t.emb out", "reshard ckpt out"])
def test_a_reshard_that_is_run_again_reuses_what_is_intact(table_set, cli, monkeypatch, line):
    cli("store t.emb ckpt --format orbax")
    line += " --topology v5p-64 --memory 8M --cluster-timeout 10"
    before = set(Path().rglob("*"))
    with monkeypatch.context() as patch:
        dying(patch, 1, "sync", 8)
        Job(line, 2).errors(code=4)
    left = max(
        (
            path
            for path in Path().rglob("*")
            if path not in before and path.is_file() and ".journal" not in str(path)
        ),
        key=os.path.getsize,
    )
    with left.open("r+b") as file:
        file.seek(left.stat().st_size // 2)
        file.write(b"damage")
    written = sum(item["bytes_written"] for item in Job(line, 2).result()["processes"])
    assert 0 < written < MODEL_BYTES / 2
    result = "t.emb" if " out" not in line else "out"
    assert (
        embtool.verify(result).fingerprint
        == embtool.verify(line.split()[1] + "@1" * ("t.emb" in line)).fingerprint
    )
    assert not [
        path for path in Path().rglob("*") if ".journal" in path.name or ".partial" in path.name
    ]


def test_a_cluster_runs_twice_over_one_compilation_cache(table_set, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(Path("cache").absolute()))
    save_gradients("g.npz", 0, steps=1)
    for version in (2, 3):
        assert Job("update t.emb g.npz", 2).result()["version"] == version
    kernels = {name.partition("-")[0] for name in os.listdir("cache")}
    assert kernels == {"jit_add_gradients", "jit_put_rows", "jit_step_rows"}


OWN_PROGRAM = """
import json, sys, embtool, jax
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if "--cache" in flags:
    jax.config.update("jax_compilation_cache_dir", flags["--cache"])
def own_kernel(x):
    return x + 1
rank = int(flags["--process-id"])
cluster = embtool.Cluster(coordinator=flags["--coordinator"], size=2, rank=rank)
with embtool.join_cluster(cluster) as group:
    found = embtool.verify("t.emb", run=embtool.Run(group=group))
    jax.jit(own_kernel)(1)
print(found.fingerprint)
"""


@pytest.mark.parametrize("by_variable", [True, False])
def test_a_program_joins_twice_over_one_cache_and_keeps_it(table_set, monkeypatch, by_variable):
    if by_variable:
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "cache")
    for _ in range(2):
        program = [sys.executable, "-c", OWN_PROGRAM]
        job = Job("" if by_variable else "--cache cache", 2, program=program)
        assert job.wait() == [0, 0], job.outputs
        assert {out.split()[-1] for out, _ in job.outputs} == {embtool.verify("t.emb").fingerprint}
        assert [name.partition("-")[0] for name in os.listdir("cache")] == ["jit_own_kernel"]


# The chief is interrupted inside an exchange, which it can then neither finish nor follow with
# word of its failure. The worker keeps opening a new file until the chief has removed it.
INTERRUPTED_IN_AN_EXCHANGE = """
import glob, os, time
if "EMBTOOL_SUPERVISED" in os.environ:
    from embtool.cluster.transport import Transport
    exchange = Transport.exchange
    def new_files():
        return glob.glob("t.emb/data/00000002-*.h5") + glob.glob(".out.*.partial/data/*.h5")
    def cut_off(self, *arguments):
        if self.rank == 1 and new_files():
            open("begun", "w").close()
        result = exchange(self, *arguments)
        if os.path.exists("begun") and self.rank == 0:
            raise KeyboardInterrupt
        return result
    Transport.exchange = cut_off
    from embtool.engine.group import Group
    agree = Group.agree
    def agree_then_open(*arguments):
        files = new_files()
        agree(*arguments)
        while os.path.exists("begun"):
            open(files[0]).close()
            time.sleep(0.01)
    Group.agree = agree_then_open
"""


@pytest.mark.parametrize("dest", ["", "out"])
def test_an_interrupted_chief_gives_the_others_exit_4(table_set, monkeypatch, dest):
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(INTERRUPTED_IN_AN_EXCHANGE)
    monkeypatch.setenv("PYTHONPATH", str(Path("hook").absolute()))
    job = Job(f"reshard t.emb {dest} --topology v5p-64 --cluster-timeout 10", 2)
    assert job.wait() == [130, 4], job.outputs
    assert "was lost" in job.outputs[1][1]
    assert embtool.inspect("t.emb").version == 1
    assert not Path("out").exists()
