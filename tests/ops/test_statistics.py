"""`inspect --stats`, against sums that lose no digits."""

import math

import numpy as np
import pytest

import embtool


def mean(values):
    return math.fsum(values.tolist()) / len(values)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("centre", [0, 1000])
@pytest.mark.parametrize("memory", ["1MiB", "512MiB"])
def test_statistics_pool_the_finite_values_of_many_pieces(tmp_path, dtype, centre, memory):
    rows = np.random.default_rng(0).normal(centre, 1, (10_000, 64)).astype(dtype)
    rows[:600] = np.nan  # More than a block of the smaller budget.
    rows[[700, 9000], [1, 2]] = np.inf, -np.inf
    rows[5000], rows[5001, :3] = 0, -0.0
    np.save(tmp_path / "t.npy", rows)
    inspection = embtool.inspect(tmp_path / "t.npy", stats=True, run=embtool.Run(memory=memory))

    wide = rows.astype(float)
    finite = wide[np.isfinite(wide)]
    norms = np.array([math.hypot(*row) for row in wide[np.isfinite(wide).all(axis=1)].tolist()])
    assert vars(inspection.statistics["t"]["parameters"]) == pytest.approx(
        {
            "count": len(finite),
            "not_finite": 600 * 64 + 2,
            "zeros": (finite == 0).sum(),
            "min": finite.min(),
            "max": finite.max(),
            "mean": mean(finite),
            "std": math.sqrt(mean((finite - mean(finite)) ** 2)),
            "zero_rows": 1,
            "min_norm": 0,
            "max_norm": norms.max(),
            "mean_norm": mean(norms),
            "finite_rows": 10_000 - 602,
        },
        rel=1e-13,
        abs=1e-16,
    )
