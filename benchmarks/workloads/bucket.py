"""Work from a bucket to a bucket: MinIO with 30 ms added, against a plain parallel copy."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import MIB, ROOT, Result, Sample, embtool, in_turns, peer_python, process
from tests.support.buckets import Bucket, serving

DIM, DELAY_SECONDS, MOST_BYTES = 64, 0.03, 768 * MIB
PEERS = ROOT / "benchmarks" / "peers"


def run(scratch: Path, size: int) -> Iterator[Result]:
    rows = size // (2 * DIM * 4)  # With Adagrad's slot.
    with serving(scratch) as service:
        os.environ.update(service.environment)
        bucket = service.new_bucket("s3")
        embtool(
            *("create", f"{bucket}/v5p-16.emb", f"t:{rows}:{DIM}"),
            *("--optimizer", "adagrad", "--topology", "v5p-16"),
        )
        bucket.delay(DELAY_SECONDS)
        yield from _reshards(bucket, scratch, rows)
        yield from _scattered(bucket, scratch, rows)


def _counted(bucket: Bucket, work: Callable[[], Sample], source_bytes: int = 0) -> Sample:
    bucket.requests()
    sample, requests = work(), bucket.requests()
    read = sum(request["down"] for request in requests)
    return replace(sample, requests=len(requests), read=source_bytes and read / source_bytes)


def _against_copy(bucket: Bucket, source: str, *flags: str) -> dict[str, Sample]:
    size = sum(info.size for _, info in (bucket.root / source).walk())
    folder = source.partition("/")[0]

    def measured(work: Callable[[], Sample]) -> Sample:
        sample = _counted(bucket, work, size)
        (bucket.root / "new").delete()
        bucket.service.empty_trash()
        return sample

    def ours() -> Sample:
        return embtool("reshard", f"{bucket}/{source}", f"{bucket}/new", *flags)

    def copy() -> Sample:
        return process(sys.executable, PEERS / "bucket_copy.py", bucket.name, folder, "new")

    return in_turns({"ours": lambda: measured(ours), "copy": lambda: measured(copy)}, rounds=3)


def _reshards(bucket: Bucket, scratch: Path, rows: int) -> Iterator[Result]:
    def result(work: str, source: str, flags: str, ratio: float, **goals: float) -> Result:
        samples = _against_copy(bucket, source, *flags.split())
        return Result(work, samples["ours"], "a copy", samples["copy"], ratio, MOST_BYTES, **goals)

    first = "v5p-16.emb"
    to_v6e = "--topology v6e-8"
    yield result("A set, v5p-16 to v6e-8", first, to_v6e, 1.5, most_requests=600, most_read=1.05)
    yield result("Doubling the shards", first, "--topology v5p-32", 3, most_read=2.1)

    tables = (rows * 2 // 3 * share // 8 for share in (5, 2, 1))  # With Adam's two slots.
    process(
        peer_python("sparsecore"), PEERS / "orbax_checkpoint.py", scratch / "orbax", DIM, *tables
    )
    bucket.upload(scratch / "orbax", "orbax")
    yield result("Orbax to Orbax", "orbax", to_v6e, 3, most_read=2.1)
    (bucket.root / "orbax").delete()

    embtool("store", f"{bucket}/{first}", f"{bucket}/ids/t.safetensors")
    yield result("Id order into a set", "ids/t.safetensors", to_v6e, 3, most_read=2.1)
    (bucket.root / "ids").delete()

    embtool("reshard", f"{bucket}/{first}", f"{bucket}/16.emb", *to_v6e.split())
    yield result("16 shards to 32,768", "16.emb", "--shards 32768 --hosts 2048 --strategy mod", 5)
    (bucket.root / "16.emb").delete()


def _scattered(bucket: Bucket, scratch: Path, rows: int) -> Iterator[Result]:
    name, gradients = f"{bucket}/v5p-16.emb", scratch / "gradients.npz"
    ids = np.random.default_rng(0).choice(rows, 10_000, replace=False)
    np.savez(gradients, ids=ids, grads=np.ones((len(ids), DIM), np.float32))
    for work, arguments, most in (
        ("`update` of 10,000 scattered ids", ("update", name, gradients, "--lr", 0.1), 1500),
        ("`inspect`", ("inspect", name), 10),
        ("`lookup` of one id", ("lookup", name, 7), 10),
    ):
        sample = _counted(bucket, functools.partial(embtool, *arguments))
        yield Result(work, sample, most_requests=most)
