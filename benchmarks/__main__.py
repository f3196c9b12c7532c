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
    return time + (f", {sample.peak_bytes / MIB:,.0f} MiB" if sample.peak_bytes else "")


def cells(result: Result) -> tuple[str, ...]:
    goals = [f"≤ {result.most_ratio:.3g}"] if result.most_ratio else []
    goals += [f"≤ {result.most_bytes / MIB:,.0f} MiB"] if result.most_bytes else []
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
            for result in workload.run(Path(scratch)):
                print("|", " | ".join(cells(result)), "|", flush=True)


main()
