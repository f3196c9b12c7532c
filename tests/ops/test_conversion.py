"""`store --dtype`: the values written, and the error reported, against NumPy."""

from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import arrays_of, assert_same_bits, random_rows

VALUES = random_rows(500, 12) * np.logspace(-3, 3, 500, dtype=np.float32)[:, None]
VALUES[7] = 0


def assert_reports(reply, written):
    difference = written.astype(np.float64) - VALUES
    expected = {
        "max_abs_error": np.abs(difference).max(),
        "rms_error": np.sqrt(np.mean(difference**2)),
        "relative_error": np.linalg.norm(difference) / np.linalg.norm(VALUES),
    }
    for figures in (reply["conversion"], *reply["conversion"]["tables"]):
        assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_floats_are_rounded_to_nearest(cli, dtype):
    np.savez("t.npz", parameters=VALUES, ms=VALUES)
    name = np.dtype(dtype).name
    reply = cli.json(f"store t.npz out.h5 --dtype {name} --memory 8KiB")
    written = arrays_of("out.h5")
    assert_same_bits(written["parameters"], VALUES.astype(dtype))
    np.testing.assert_array_equal(written["ms"], VALUES)
    assert_reports(reply, written["parameters"])
    assert f"error of {name}: at most" in cli(f"store t.npz again.h5 --dtype {name}").out


@pytest.mark.parametrize(
    ("suffix", "opener"), [("npz", np.load), ("safetensors", load_file), ("h5", h5py.File)]
)
def test_int8_has_a_scale_for_each_row_and_loads_back(cli, suffix, opener):
    np.save("t.npy", VALUES)
    cli("load s t.npy --shards 3 --strategy mod --optimizer adagrad")
    reply = cli.json(f"store s out.{suffix} --dtype int8 --memory 8KiB")
    file = opener(f"out.{suffix}")
    levels, scales = file["t/parameters"][:], file["t/row_scales"][:]
    getattr(file, "close", str)()
    assert (levels.dtype, scales.dtype, scales.shape) == (np.int8, np.float32, (500,))
    assert set(np.abs(np.delete(levels, 7, 0)).max(axis=1)) == {127}
    values = levels * scales[:, None]
    assert (np.abs(values - VALUES) <= 0.5001 * scales[:, None]).all()
    assert_reports(reply, values)
    assert "rounded to int8" in cli(f"load back out.{suffix}").err
    assert_same_bits(arrays_of("back"), arrays_of("s") | {"parameters": values})


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 7e4), ("bfloat16", 3.4e38), ("int8", np.nan), ("int8", np.inf)]
)
def test_a_value_that_does_not_fit_is_refused(cli, dtype, value):
    values = VALUES.copy()
    values[321, 5] = value
    np.save("t.npy", values)
    cli.fails(f"store t.npy out.h5 --dtype {dtype}", "row 321", dtype)
    assert [path.name for path in Path().iterdir()] == ["t.npy"]


def test_extreme_values(cli):
    limits = np.finfo(np.float32)
    np.save("t.npy", np.array([[limits.max, -1], [limits.smallest_subnormal, 0]], np.float32))
    cli("store t.npy out.npz --dtype int8")
    np.testing.assert_allclose(arrays_of("out.npz")["parameters"], [[limits.max, 0], [0, 0]], 1e-6)
    np.save("u.npy", np.array([[np.nan, -np.inf, 0.5]], np.float32))
    assert cli.json("store u.npy out.h5 --dtype float16")["conversion"]["max_abs_error"] == 0


def test_int8_without_scales_is_refused(cli):
    np.save("t.npy", VALUES)
    for name in ("out.npy", "out.csv", "out.parquet", "'out{shard}.npz' --shards 2"):
        cli.fails(f"store t.npy {name} --dtype int8", "row scales")
    np.savez("foreign.npz", parameters=np.ones((4, 2), np.int8), scales=np.ones(4, np.float32))
    cli.fails("load s foreign.npz", "int8")
