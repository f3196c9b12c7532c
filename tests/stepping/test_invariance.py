"""The same steps give the same bits, however they are cut up. And they compile little."""

import errno
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.errors import BadInput, SystemFailure
from embtool.kernels.indices import distinct_with_places, padded_size
from embtool.kernels.optimizers import all_rules, defaults_of
from embtool.stepping.stepper import Stepper
from embtool.storage import fs
from embtool.tables.dtypes import dtype_named
from tests.support import arrays_of, assert_same_bits, child_environment, peak_memory, run_process
from tests.support.update_model import random_steps, stepped

slow = pytest.mark.slow


@pytest.fixture
def calls(monkeypatch):
    """The ways in which steps were taken, so that a test knows that it reached them."""
    seen = []
    for name in ("sparse_pass", "full_steps"):
        method = getattr(Stepper, name)
        monkeypatch.setattr(
            Stepper,
            name,
            lambda *args, name=name, method=method: (seen.append(name), method(*args))[1],
        )
    return seen


def create(cli, path, optimizer, dtype, shape, flags=""):
    cli(f"create {path} t:{shape} --optimizer {optimizer} --dtype {dtype} --set lr=0.05 {flags}")
    return path


@pytest.mark.parametrize(
    ("optimizer", "dtype", "dim"),
    [
        ("adam", "float32", 19),
        ("rmsprop", "bfloat16", 4),
        ("adagrad", "float16", 4),
        ("ftrl", "float64", 4),
        *(pytest.param(name, "float32", 19, marks=slow) for name in all_rules() if name != "adam"),
    ],
)
def test_layout_budget_and_commands_change_no_bit(
    cli, calls, scratch_writes, optimizer, dtype, dim
):
    ids, grads = random_steps(3000, dim, steps=6, count=120)
    np.savez("all.npz", ids=ids, grads=grads)
    before = arrays_of(create(cli, "whole", optimizer, dtype, f"3000:{dim}"))
    cli("update whole all.npz")
    expected = arrays_of("whole")
    assert (calls, scratch_writes) == (["sparse_pass"], [])
    assert expected["parameters"].dtype == dtype_named(dtype)
    settings = defaults_of(all_rules()[optimizer]) | {"lr": 0.05}
    tolerance = {"float32": 1e-4, "float64": 1e-12, "float16": 2e-3, "bfloat16": 2e-2}[dtype]
    model = stepped(optimizer, settings, before, ids, grads)["parameters"].astype(float)
    np.testing.assert_allclose(expected["parameters"].astype(float), model, atol=tolerance)

    ways = set()  # Whether there were several passes, several ranges in one, and scratch.
    for memory in (1 << 20, 1 << 18, 1 << 16, 1 << 14, 1 << 12):
        calls.clear()
        scratch_writes.clear()
        path = create(cli, f"m{memory}", optimizer, dtype, f"3000:{dim}", "--topology v6e-4")
        ranges = update_in_ranges(path, "all.npz", memory)
        assert_same_bits(arrays_of(path), expected)
        ways.add((len(calls) > 1, ranges > len(calls), bool(scratch_writes)))
    assert {(False, True, True), (True, True, True)} <= ways

    create(cli, "apart", optimizer, dtype, f"3000:{dim}", "--shards 7 --strategy mod")
    for step in range(len(ids)):
        embtool.update("apart", {"ids": ids[step], "grads": grads[step]})
    assert_same_bits(arrays_of("apart"), expected)


def update_in_ranges(path, gradients, memory, **options):
    """Returns how many ranges were stepped."""
    reports = []
    run = embtool.Run(memory=memory, progress=lambda *report: reports.append(report), **options)
    embtool.update(path, gradients, run=run)
    return sum(work == "stepping" and done > 0 for work, done, _ in reports)


@pytest.mark.parametrize("memory", [1 << 29, 1 << 19, 1 << 15, 1 << 12])
def test_every_bit_is_that_of_steps_taken_one_by_one_in_numpy(memory):
    """With a rate of 1/2 products are exact, so only the order of the additions can differ."""
    embtool.create("t", "t:20000:8", optimizer="sgd", target=embtool.Target(shards=3))
    expected = arrays_of("t")["parameters"].copy()
    steps = [random_steps(20_000, 8, 1, count, count) for count in (3, 900, 0, 1, 2, 1500, 40) * 2]
    for (ids,), (grads,) in steps:
        sums = np.zeros_like(expected)
        np.add.at(sums, ids // 50 * 50, grads)
        expected -= np.float32(0.5) * sums
    gradients = [{"ids": ids // 50 * 50, "grads": grads} for ids, grads in steps]
    embtool.update("t", gradients, lr=0.5, run=embtool.Run(memory=memory))
    assert_same_bits(arrays_of("t"), {"parameters": expected})


def test_steps_that_overflow_the_queue_of_the_device_keep_their_numbers(cli):
    steps = [random_steps(10**5, 4, 1, count, count) for count in (5000, 7000, 30_000, 9, 5000)]
    gradients = [{"ids": ids, "grads": grads} for ids, grads in steps]
    embtool.update(create(cli, "together", "adam", "float32", "100000:4"), gradients)
    create(cli, "apart", "adam", "float32", "100000:4")
    for step in gradients:
        embtool.update("apart", step)
    assert_same_bits(arrays_of("together"), arrays_of("apart"))


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_overflow_in_a_late_range_names_its_id_and_commits_nothing(cli, dry_run):
    create(cli, "t", "adagrad", "float32", "3000:4")
    files, grads = sorted(Path("t").rglob("*.h5")), np.ones((3000, 4), np.float32)
    grads[2900] = 1e30
    with pytest.raises(BadInput, match="infinity in 'accumulators' of id 2900"):
        update_in_ranges("t", {"ids": np.arange(3000), "grads": grads}, 1 << 16, dry_run=dry_run)
    assert (embtool.inspect("t").version, sorted(Path("t").rglob("*.h5"))) == (1, files)


@pytest.mark.parametrize("room", [0, 20_000])
def test_a_full_scratch_disk_is_a_clear_error_that_commits_nothing(cli, monkeypatch, room):
    before, pwrite = arrays_of(create(cli, "t", "adam", "float32", "3000:4")), fs.pwrite

    def fill_up(descriptor, data, offset):
        if not os.fstat(descriptor).st_nlink and offset + len(data) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(fs, "pwrite", fill_up)
    ids, grads = random_steps(3000, 4, steps=3, count=400)
    with pytest.raises(SystemFailure, match="No space left on device. Point TMPDIR"):
        update_in_ranges("t", {"ids": ids, "grads": grads}, 1 << 16)
    assert embtool.inspect("t").version == 1
    assert_same_bits(arrays_of("t"), before)


@slow
def test_a_row_gets_the_same_bits_in_any_chunk(cli):
    ids, grads = random_steps(9000, 67, steps=3, count=9000)
    np.savez("g.npz", ids=ids, grads=grads)
    for path, memory in (("a", "512MiB"), ("b", "2MiB")):
        cli(f"update {create(cli, path, 'rmsprop', 'float32', '9000:67')} g.npz --memory {memory}")
    assert_same_bits(arrays_of("a"), arrays_of("b"))


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        pytest.param(name, dtype, marks=() if (name, dtype) == ("ftrl", "float64") else slow)
        for name in all_rules()
        for dtype in ("float32", "float64")
    ],
)
def test_a_step_of_one_chunk_rounds_as_a_step_of_many(cli, optimizer, dtype):
    ids, grads = np.arange(2500), np.random.default_rng(0).standard_normal((2, 2500, 12))
    for path, rows in (("many", 2500), ("one", 1000)):
        create(cli, path, optimizer, dtype, "2500:12")
        embtool.update(path, ({"ids": ids[:rows], "grads": step[:rows]} for step in grads))
    one, many = (
        {name: values[:1000] for name, values in arrays_of(path).items()}
        for path in ("one", "many")
    )
    assert_same_bits(one, many)


def test_dense_steps_share_one_rewrite_and_equal_sparse_ones(cli, calls):
    _, grads = random_steps(40, 4, steps=4, count=40)
    ids = np.arange(40)
    np.savez("two.npz", grads=grads[:2])
    np.savez("sparse.npz", ids=ids, grads=grads[2])
    np.save("one.npy", grads[3])
    create(cli, "dense", "adam", "float32", "40:4", "--shards 6 --strategy mod --hosts 2")
    cli("update dense two.npz one.npy sparse.npz one.npy")
    assert calls == ["full_steps", "sparse_pass", "full_steps"]
    create(cli, "sparse", "adam", "float32", "40:4")
    embtool.update("sparse", ({"ids": ids, "grads": grads[step]} for step in (0, 1, 3, 2, 3)))
    assert_same_bits(arrays_of("dense"), arrays_of("sparse"))


def test_an_optimizer_that_is_not_lazy_gives_the_same_bits_in_any_blocks(cli):
    ids, grads = random_steps(400, 4, steps=3, count=50)
    np.savez("g.npz", ids=ids, grads=grads)
    create(cli, "a", "rmsprop", "float32", "400:4")
    create(cli, "b", "rmsprop", "float32", "400:4", "--shards 5 --strategy mod")
    cli("update a g.npz --set lazy=false")
    cli("update b g.npz --set lazy=false --memory 48KiB")
    assert_same_bits(arrays_of("a"), arrays_of("b"))
    assert (arrays_of("a")["ms"] != 1).all()


def test_several_tables_wait_in_scratch_together(cli, scratch_writes):
    sizes = {"a": 5, "b": 400, "c": 5}
    arrays = {}
    for seed, (name, count) in enumerate(sizes.items()):
        arrays[f"{name}/ids"], arrays[f"{name}/grads"] = random_steps(300, 4, 3, count, seed)
    np.savez("g.npz", **arrays)
    for path, memory in (("roomy", "1MiB"), ("tight", "24KiB")):
        cli(f"create {path} a:300:4 b:300:4 c:300:4 --optimizer adam")
        cli(f"update {path} g.npz --memory {memory}")
    assert scratch_writes
    assert cli.json("diff roomy tight")["equal"]
    assert [table["step"] for table in cli.json("inspect tight")["tables"]] == [3, 3, 3]


def test_repeats_do_not_count_against_a_range(cli):
    create(cli, "t", "adam", "float32", "100000:4")
    steps = {"ids": np.tile([1, 99_999], (20, 200)), "grads": np.ones((20, 400, 4))}
    assert update_in_ranges("t", steps, 1 << 20) == 1


@pytest.mark.parametrize("top", [50, 2**62])
def test_distinct_ids_of_any_size(top):
    ids = top - np.random.default_rng(0).integers(0, 50, 500)
    for actual, expected in zip(
        distinct_with_places(ids), np.unique(ids, return_inverse=True), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_padding_is_modest_and_has_few_sizes():
    counts = np.arange(8, 4097)
    sizes = np.array([padded_size(int(count), 1) for count in counts])
    assert (counts <= sizes).all()
    assert (sizes <= 1.5 * counts).all()
    assert len(set(sizes)) == 19


@slow
def test_a_stream_compiles_a_handful_of_times_and_the_next_process_never(cli, tmp_path):
    create(cli, "t", "adam", "float32", "50000:4")
    rng = np.random.default_rng(0)
    lines = (
        f"{step},{row},1,2,3,4\n"
        for step in range(40)
        for row in rng.integers(0, 50_000, rng.integers(1, 2500))
    )
    stream = ("step,id,a,b,c,d\n" + "".join(lines)).encode()
    environment = child_environment(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
        JAX_LOG_COMPILES="1",
        JAX_EXPLAIN_CACHE_MISSES="1",
    )

    def hits_and_misses(lr):
        line = ("update", "t", "-", "--memory", "2MiB", "--lr", lr)
        log = run_process(*line, input=stream, env=environment).stderr.lower()
        return (
            len(re.findall(word, log)) for word in (b"tion cache hit for", b"tion cache miss for")
        )

    hits, misses = hits_and_misses(0.1)
    assert hits == 0 < misses <= 6
    assert tuple(hits_and_misses(0.02)) == (misses, 0)


@slow
@pytest.mark.parametrize("rows_per_step", [10_000, 10**9], ids=["many steps", "one step"])
def test_stdin_takes_bounded_memory(cli, rows_per_step):
    create(cli, "t", "sgd", "float32", "40000:128")

    def peak(batches):
        import pyarrow as pa

        grad = pa.FixedSizeListArray.from_arrays(np.ones(5000 * 128, np.float32), 128)
        schema = pa.schema({"step": pa.int64(), "id": pa.int64(), "grad": grad.type})
        with pa.ipc.new_stream("g.arrows", schema) as writer:
            for rows in np.arange(batches * 5000).reshape(batches, -1):
                writer.write_batch(
                    pa.record_batch([rows // rows_per_step, rows % 40_000, grad], schema)
                )
        with subprocess.Popen(["cat", "g.arrows"], stdout=subprocess.PIPE) as cat:
            return peak_memory("update", "t", "-", "--memory", "32MiB", stdin=cat.stdout)

    for batches in (1, 64):
        peak(batches)  # Compiling takes memory of its own, and later runs compile nothing.
    least = peak(1)
    assert peak(64) < least + (64 << 20)  # The stream is 164 MB.
