"""The kernels compile for TPUs, and work in the buffers that they are given."""

import json
import subprocess
import sys

import pytest

from embtool.kernels.optimizers import all_rules
from embtool.ops.compiling.compiler import OFFLINE
from tests.support import ROOT, child_environment, peer_python, without_network


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("topology", "kind"),
    [
        ("v5p:2x2x1", "TPU v5"),
        ("v6e:2x4", "TPU v6 lite"),
        ("v5e:2x2", "TPU v5 lite"),
        ("cpu", "cpu"),
    ],
)
def test_every_kernel_compiles_and_its_buffers_are_donated(topology, kind):
    script = ROOT / "tests" / "oracles" / "compile_for_tpu.py"
    environment = child_environment(**OFFLINE)
    del environment["JAX_COMPILATION_CACHE_DIR"]
    python = sys.executable if topology == "cpu" else peer_python("tpu")
    command = [*without_network(), python, "-P", script, topology]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["device"] == kind
    assert {name.split()[0] for name in report["kernels"]} == {"add", "put", *all_rules()}
    for name, memory in report["kernels"].items():
        assert memory["donated"] >= memory["held"], name
        assert memory["temporary"] < memory["held"] / 2, name  # So nothing is copied whole.
