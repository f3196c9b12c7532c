"""Orbax to Orbax, 3.1 GB, v5p-16 to v6e-8, against jax-tpu-embedding's converter."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MIB, ROOT, Result, Sample, embtool, in_turns, peer_python, process
from benchmarks.workloads.reshard import level

ROWS, DIM = (2_500_000, 1_000_000, 500_000), 64
CONVERTER = "jax_tpu_embedding.sparsecore.lib.flax.nnx.offline_converter"


def run(scratch: Path) -> Iterator[Result]:
    python = peer_python("sparsecore")
    source, ours, theirs = (scratch.resolve() / name for name in ("source", "ours", "theirs"))
    process(python, ROOT / "benchmarks" / "peers" / "orbax_checkpoint.py", source, DIM, *ROWS)

    def reshard() -> Sample:
        level(ours, source)
        return embtool("reshard", source, ours, "--topology", "v6e-8")

    def convert() -> Sample:
        level(theirs, source)
        paths = f"--input_checkpoint={source}", f"--output_checkpoint={theirs}"
        target = "--target_num_devices=8", "--target_device_kind=TPU_v6e"
        return process(python, "-m", CONVERTER, *paths, *target)

    # The converter runs once, as it takes 13 GB of memory and a minute. It does not sync.
    samples = {"theirs": convert(), **in_turns({"ours": reshard}, rounds=3)}
    embtool("diff", ours, theirs)
    yield Result(
        "Orbax to Orbax, 3.1 GB",
        samples["ours"],
        "jax-tpu-embedding's converter",
        samples["theirs"],
        most_ratio=1 / 4.5,
        most_bytes=min(768 * MIB, (samples["theirs"].peak_bytes or 0) // 15),
    )
