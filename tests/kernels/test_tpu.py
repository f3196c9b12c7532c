"""The kernels compile for TPUs, and work in the buffers that they are given."""

import json
import shutil
import subprocess

import pytest

from embtool.kernels.optimizers import all_rules
from tests.support import ROOT, child_environment, peer_python

# Without these, libtpu asks a cloud metadata server what it runs on.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


def without_network():
    prefix = ["unshare", "-n"]
    allowed = (
        shutil.which("unshare")
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    )
    return prefix if allowed else []


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("topology", "kind"),
    [("v5p:2x2x1", "TPU v5"), ("v6e:2x4", "TPU v6 lite"), ("v5e:2x2", "TPU v5 lite")],
)
def test_every_kernel_compiles_and_its_buffers_are_donated(tmp_path, topology, kind):
    script = ROOT / "tests" / "oracles" / "compile_for_tpu.py"
    environment = child_environment(**OFFLINE, TPU_LOG_DIR=str(tmp_path))
    del environment["JAX_COMPILATION_CACHE_DIR"]
    command = [*without_network(), peer_python("tpu"), "-P", script, topology]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["device"] == kind
    assert {name.split()[0] for name in report["kernels"]} == {"add", *all_rules()}
    for name, memory in report["kernels"].items():
        assert memory["donated"] >= memory["held"], name
        assert memory["temporary"] < memory["held"] / 2, name  # So nothing is copied whole.
