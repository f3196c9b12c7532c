"""Keys travel in batches that are bounded in bytes, so their length does not decide memory."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.rows.sorting.key_lists import KEY_BATCH, KeyList, in_batches
from tests.support import arrays_of, assert_same_bits, peak_memory
from tests.support.keys import keys_of, write_keys

MIB = 1 << 20
OUTPUTS = ["t.csv", "t.tsv", "t.parquet", "t.h5", "t.vec", "t.bin", "t.txt --format glove"]


def long_keys(count, length):
    return (str(number).rjust(length, "x") for number in range(count))


@pytest.mark.parametrize("batched", [in_batches, lambda keys: KeyList([keys]).batches()])
def test_batches_are_bounded_in_keys_and_in_text(batched):
    keys = ["", *long_keys(KEY_BATCH + 5, 1), "é" * (5 * MIB), "", *long_keys(100, 100_000), "a"]
    batches = list(batched(keys))
    assert [key for batch in batches for key in batch] == keys
    assert max(map(len, batches)) == KEY_BATCH
    assert max(len("".join(batch[:-1])) for batch in batches) < 4 * MIB
    assert len(batches) < 8


@pytest.mark.parametrize("output", OUTPUTS)
def test_rows_keep_their_keys_where_a_batch_ends_early(cli, output):
    keys = [key if row % 3 else f"é{row}" for row, key in enumerate(long_keys(3500, 2000))]
    write_keys("keys.txt", keys)
    cli("create s t:3500:2")
    cli("remap s --old-keys keys.txt")
    cli(f"store s {output}")
    path = output.split()[0]
    assert keys_of(path) == keys
    assert_same_bits(arrays_of(path), arrays_of("s"))


def test_finding_a_key_holds_only_a_part_of_the_keys(cli):
    write_keys("keys.txt", long_keys(400, 100_000))
    cli("create s t:400:2")
    cli("remap s --old-keys keys.txt")
    tracemalloc.start()
    try:
        found = embtool.lookup("s", keys=["399".rjust(100_000, "x")])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found.ids.tolist() == [399]
    assert peak < 24 * MIB  # The keys take 38 MiB.


@pytest.mark.slow
@pytest.mark.parametrize(("count", "length"), [(70_000, 2000), (140, 1_000_000)])
def test_long_keys_stay_within_memory(cli, count, length):
    peaks = {}

    def measure(line, name=None):
        peaks[name or line] = peak_memory(*line.split(), "--memory", "16MiB") // MIB

    write_keys("old.txt", [*long_keys(count - 1, length), "last"])
    cli(f"create s t:{count}:4")
    measure("remap s --old-keys old.txt")
    for output in OUTPUTS:
        measure(f"store s {output}")
        Path(output.split()[0]).unlink()
    measure("reshard s copy --shards 2")
    measure("verify s")
    measure("diff s copy")
    measure("lookup s --key last")
    shutil.rmtree("copy")
    # The space makes `remap` compare every dropped key with every new one.
    write_keys("new.txt", ["last", *(f"{key}y " for key in long_keys(count - 1, length))])
    measure("remap s --new-keys new.txt")
    assert max(peaks.values()) < 300, peaks
    np.testing.assert_array_equal(
        arrays_of("s")["parameters"][0], arrays_of("s@1")["parameters"][-1]
    )
