"""A scan's progress has a total, so that the bar can show the time left."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import embtool


def reports_of(logs, **options):
    embtool.create("s", "t:1000:8", target=embtool.Target(topology="v6e-1", batch_size=1000))
    reports = []
    run = embtool.Run(progress=lambda work, done, total: reports.append((done, total)))
    embtool.fdo_scan("s", logs, run=run, **options)
    return reports


def write_logs(suffix):
    Path("days").mkdir()
    for day in range(3):
        ids = np.random.default_rng(day).integers(1000, size=2000)
        text = ("t\n" + "".join(f"{item}\n" for item in ids)).encode()
        Path(f"days/{day}{suffix}").write_bytes(gzip.compress(text) if "gz" in suffix else text)
    return sorted(Path("days").iterdir())


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_progress_counts_the_bytes_on_disk(suffix, as_folder):
    paths = write_logs(suffix)
    first, second, third = (path.stat().st_size for path in paths)
    reports = reports_of("days" if as_folder else paths)
    assert reports == sorted(reports)
    total = first + second + third
    assert reports[0] in ((first, total), (first + second, total))  # Reading runs a little ahead.
    assert reports[-1] == (total, total)


def test_there_is_no_total_for_a_scan_that_stops_early():
    assert [total for _, total in reports_of(write_logs(".csv"), max_batches=1)] == [0]


def test_there_is_no_total_for_a_log_that_is_read_at_offsets():
    np.savez("log.npz", t=np.arange(1000))
    assert [total for _, total in reports_of("log.npz")] == [0]
