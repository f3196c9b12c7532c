"""Run the workloads named, or all of them, and print one table."""

import argparse
import importlib
import os
import pkgutil
import tempfile
from pathlib import Path

import benchmarks.workloads
from benchmarks.harness import MIB, ROOT, Result, Sample

HEADER = ("Work", "embtool", "Rival", "Its figure", "Ratio", "Goal", "Met")


def shown(sample: Sample | None) -> str:
    if sample is None:
        return ""
    time = f"{sample.seconds:.2f} s" if sample.seconds >= 1 else f"{sample.seconds * 1000:.1f} ms"
    figures = _figures(sample.peak_bytes, sample.requests, sample.read, sample.written)
    return ", ".join([time, *figures])


def _figures(
    peak_bytes: int | None, requests: float | None, read: float | None, written: float | None
) -> list[str]:
    figures = [f"{peak_bytes / MIB:,.0f} MiB"] if peak_bytes else []
    figures += [f"{requests:,} requests"] if requests else []
    figures += [f"{read:.2f} times read"] if read else []
    return figures + ([f"{written:.3%} of the set written"] if written else [])


def cells(result: Result) -> tuple[str, ...]:
    goals = [f"≤ {result.most_ratio:.3g}"] if result.most_ratio else []
    limits = _figures(
        result.most_bytes, result.most_requests, result.most_read, result.most_written
    )
    goals += [f"≤ {limit}" for limit in limits]
    ratio = f"{result.ratio:.2f}" if result.ratio else ""
    met = {True: "yes", False: "**no**", None: ""}[result.met]
    return (
        result.work,
        shown(result.ours),
        result.rival,
        shown(result.theirs),
        ratio,
        ", ".join(goals),
        met,
    )


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(benchmarks.workloads.__path__)]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    parser.add_argument("--scratch", help="a directory on the disk to measure (default: TMPDIR)")
    parser.add_argument(
        "--bucket-mb", type=int, default=1000, help="the size of the bucket workload's model"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    os.environ.update(JAX_PLATFORMS="cpu", PYTHONPATH=str(ROOT))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    for row in (HEADER, ["---"] * len(HEADER)):
        print("|", " | ".join(row), "|")
    for name in arguments.workloads or known:
        workload = importlib.import_module(f"benchmarks.workloads.{name}")
        with tempfile.TemporaryDirectory(prefix="embtool-", dir=arguments.scratch) as scratch:
            options = {"size": arguments.bucket_mb * 10**6} if name == "bucket" else {}
            for result in workload.run(Path(scratch), **options):
                print("|", " | ".join(cells(result)), "|", flush=True)


main()
