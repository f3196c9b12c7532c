"""A Distributed Checkpoint of 3.1 GB to one `.pt` file, against PyTorch's `dcp_to_torch`."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import ROOT, Result, Sample, embtool, in_turns, peer_python, process

ROWS, DIM, RANKS = (3_750_000, 1_500_000, 750_000), 64, 4
CONVERTER = "torch.distributed.checkpoint.format_utils"


def run(scratch: Path) -> Iterator[Result]:
    python = peer_python("torchrec")
    source, ours, theirs = (scratch.resolve() / name for name in ("source", "ours.pt", "theirs.pt"))
    process(
        python, ROOT / "benchmarks" / "peers" / "torch_checkpoint.py", source, RANKS, DIM, *ROWS
    )

    def afresh(output: Path) -> None:
        output.unlink(missing_ok=True)
        os.sync()

    def store() -> Sample:
        afresh(ours)
        return embtool("store", source, ours)

    def convert() -> Sample:
        afresh(theirs)
        return process(python, "-m", CONVERTER, "dcp_to_torch", source, theirs)

    samples = in_turns({"ours": store, "theirs": convert}, rounds=3)
    embtool("diff", ours, theirs, "--carried")
    yield Result(
        f"Distributed Checkpoint to .pt, {ours.stat().st_size / 1e9:.1f} GB",
        samples["ours"],
        "PyTorch's dcp_to_torch",
        samples["theirs"],
        most_ratio=1,
        most_bytes=(samples["theirs"].peak_bytes or 0) // 10,
    )
