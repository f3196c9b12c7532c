"""Seeded logs of ragged ids, and a plain model of how they are counted."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import embtool
from embtool.containers.options import RecordOptions
from embtool.fdo.logs.columns import IdOptions
from embtool.fdo.logs.opening import Logs
from embtool.ops.sources import open_source

SLICES = {"v6e-1": (1, 2), "v6e-4": (4, 2), "v5p-8": (4, 4), "tpu7x-8": (8, 2), "v5p-16": (8, 4)}


@dataclass
class Case:
    """`batches[batch][feature][sample]` is a list of ids."""

    name: str
    topology: str
    stack: str
    tables: dict
    features: list
    batches: list

    @property
    def size(self):
        return len(self.batches[0][0])

    def write(self):
        """Make the set and the log, and return the command that scans them."""
        shapes = [f"{name}:{rows}:{dim}" for name, (rows, dim) in self.tables.items()]
        embtool.create(f"{self.name}.emb", shapes)
        names = [name for name, _ in self.features]
        samples = (sample for batch in self.batches for sample in zip(*batch, strict=True))
        lines = (json.dumps(dict(zip(names, sample, strict=True))) + "\n" for sample in samples)
        Path(f"{self.name}.jsonl").write_text("".join(lines))
        features = " ".join(f"--feature {name}={table}" for name, table in self.features)
        return f"fdo scan {self.name}.emb {self.name}.jsonl {features} {self.layout_flags}"

    @property
    def layout_flags(self):
        return f"--topology {self.topology} --batch-size {self.size} --stack {self.stack}"


def random_case(seed, topology=None, batches=3):
    rng = np.random.default_rng(seed)
    topology = topology or list(SLICES)[seed % len(SLICES)]
    devices, per_device = SLICES[topology]
    size = devices * per_device * int(rng.integers(1, 7))
    tables = {
        name: (int(rng.choice([5, 70, 900, 6000])), int(rng.choice([4, 8, 16])))
        for name in "abc"[: rng.integers(1, 4)]
    }
    looked_up = [*tables, *rng.choice(list(tables), rng.integers(0, 3))]
    features = [(f"f{number}", str(table)) for number, table in enumerate(looked_up)]

    def samples(rows):
        longest, skewed = int(rng.choice([3, 12, 40])), rng.random() < 0.5
        lengths = rng.integers(0, longest, size)
        drawn = (rng.zipf(1.3, n) if skewed else rng.integers(0, rows, n) for n in lengths)
        return [(ids % rows).tolist() for ids in drawn]

    drawn = [[samples(tables[table][0]) for _, table in features] for _ in range(batches)]
    return Case(f"case{seed}", topology, "auto" if seed % 3 else "none", tables, features, drawn)


def read_log(
    log, features=(), id_format="int", separator=None, padding=None, cells=None, **options
):
    """For each feature, its samples' ids in the tables of `t.emb`. `cells` separates columns."""
    records = RecordOptions(separator=cells, **options)
    logs = Logs(log, features, IdOptions(id_format, separator, padding), records)
    with logs.open(open_source("t.emb"), 1 << 20) as (_, chunks):
        return [
            [ids.tolist() for bags in feature for ids in np.split(bags.ids, bags.offsets[1:-1])]
            for feature in zip(*chunks, strict=True)
        ]


def model_partitions(features, shards, rotations):
    """`{(sender, shard): Counter of (table, id)}` for one batch of `(table, samples)` features."""
    partitions = defaultdict(Counter)
    for table, samples in features:
        for number, ids in enumerate(samples):
            for id in set(ids):
                sender = number * shards // len(samples)
                partitions[sender, (id + rotations[table]) % shards][table, id] += 1
    return partitions
