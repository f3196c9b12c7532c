"""Every case that TensorFlow computed, run as a user would."""

import json

import numpy as np
import pytest

from tests.support import FIXTURES, arrays_of

FILES = [
    dict(np.load(FIXTURES / f"{name}.npz")) for name in ("optimizers", "sparsecore_optimizers")
]
CASES = [
    pytest.param(data, name, case, mode, id=f"{name}-{mode}")
    for data in FILES
    for name, case in json.loads(str(data["meta"])).items()
    for mode in ("summed", "dense", "all_rows")
    if f"{name}/{mode}/parameters" in data
]


def test_no_case_is_left_out():
    assert len(CASES) == 2 * 17 + 1 + 7


@pytest.mark.parametrize(("data", "name", "case", "mode"), CASES)
def test_three_steps_match(cli, data, name, case, mode):
    expected = {array: data[f"{name}/{mode}/{array}"] for array in ("parameters", *case["slots"])}
    settings = case["hyper"] | {f"initial_{slot}": value for slot, value in case["slots"].items()}
    settings |= {"lazy": False} if mode == "all_rows" else {}
    flags = " ".join(f"--set {key}={value}" for key, value in settings.items())
    np.save("t.npy", expected["parameters"][0])
    cli(f"load t.emb t.npy --optimizer {case['family']} {flags} --shards 5")
    keys = {"grads": "dense_grads"} if mode == "dense" else {"ids": "ids", "grads": "grads"}
    for steps, done in ((0, 1), (slice(1, 3), 3)):
        np.savez("g.npz", **{key: data[source][steps] for key, source in keys.items()})
        cli("update t.emb g.npz")
        actual = arrays_of("t.emb")
        assert list(actual) == list(expected)
        for array, values in expected.items():
            np.testing.assert_allclose(actual[array], values[done], rtol=1e-5, atol=1e-5)
