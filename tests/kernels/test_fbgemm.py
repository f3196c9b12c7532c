"""The rules that TorchRec trains with, against results of FBGEMM's CPU kernels."""

import json

import numpy as np
import pytest

import embtool
from tests.support import FIXTURES, arrays_of

CASES = np.load(FIXTURES / "fbgemm_optimizers.npz")
DECAY = {
    "rowwise_l2": {"l2": 0.1},
    "rowwise_decoupled": {"weight_decay": 0.1, "multiply_weight_decay_by_lr": True},
}


@pytest.mark.parametrize("case", ["rowwise", "rowwise_eps", "rowwise_fp16", "adagrad_eps", *DECAY])
def test_each_step_is_fbgemms(cli, case):
    theirs, expected = json.loads(str(CASES[f"{case}/settings"])), CASES[f"{case}/weights"]
    rule = theirs["optimizer"].removeprefix("EXACT_").lower()
    np.save("t.npy", CASES["weights"].astype(expected.dtype))
    cli(f"load t.emb t.npy --optimizer {rule} --set initial_accumulators=0")
    settings = {"lr": theirs["learning_rate"], "epsilon": theirs["eps"], **DECAY.get(case, {})}
    tolerance = 1e-3 if expected.dtype == np.float16 else 1e-6
    for step, (ids, grads) in enumerate(zip(CASES["ids"], CASES["grads"], strict=True)):
        embtool.update("t.emb", {"ids": ids, "grads": grads}, settings=settings)
        found = arrays_of("t.emb")
        np.testing.assert_allclose(found["parameters"], expected[step], tolerance, tolerance)
        state = CASES[f"{case}/momentum1"][step]
        np.testing.assert_allclose(found["accumulators"], state, rtol=1e-6, strict=True)
