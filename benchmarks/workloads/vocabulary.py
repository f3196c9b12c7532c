"""`remap` of a shuffled vocabulary, against a script with a dictionary and the table in memory."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness

KEYS = 10_000_000
_IN_MEMORY = """
import sys, numpy as np
source, old, new, out = sys.argv[1:]
rows = {key: row for row, key in enumerate(open(old))}
origins = np.array([rows.get(key, -1) for key in open(new)])
moved = {name: values[origins] for name, values in np.load(source).items()}
for values in moved.values():
    values[origins < 0] = 0
np.savez(out, **moved)
"""


def write_keys(path: Path, numbers: np.ndarray) -> None:
    with path.open("w") as file:
        for some in np.array_split(numbers, 100):
            file.writelines(f"user/{number}\n" for number in some.tolist())


def run(scratch: Path) -> Iterator[harness.Result]:
    old, new, base, copy, arrays = (scratch / name for name in ("old", "new", "a", "b", "a.npz"))
    write_keys(old, np.arange(KEYS))
    write_keys(new, np.random.default_rng(0).permutation(KEYS) + KEYS // 10)
    harness.embtool("create", base, f"t:{KEYS}:8", "--optimizer", "adagrad", "--shards", 8)
    harness.embtool("store", base, arrays)

    def ours() -> harness.Sample:
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(base, copy)
        return harness.embtool("remap", copy, "--old-keys", old, "--new-keys", new)

    def theirs() -> harness.Sample:
        return harness.process(sys.executable, "-c", _IN_MEMORY, arrays, old, new, scratch / "out")

    taken = harness.in_turns({"ours": ours, "theirs": theirs}, rounds=1)
    yield harness.Result(
        f"remap {KEYS:,} shuffled keys",
        taken["ours"],
        "a dictionary and NumPy, in memory",
        taken["theirs"],
        most_bytes=512 * harness.MIB,
    )
