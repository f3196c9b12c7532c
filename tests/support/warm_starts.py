"""The model of `store --like`, and running the real trainers."""

import json
import subprocess
from pathlib import Path

import numpy as np

from tests.support import ROOT, peer_python

SCRIPTS = {
    "tensorflow": "tensorflow_checkpoints.py",
    "sparsecore": "jax_trainers.py",
    "torchrec": "torch_trainers.py",
}


def run(peer, **jobs):
    """Run all of a trainer's jobs in one process. Returns what it holds after each."""
    Path("jobs.json").write_text(json.dumps(jobs))
    command = [peer_python(peer), ROOT / "tests" / "oracles" / SCRIPTS[peer], "jobs.json"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return {name: dict(np.load(f"{name}.npz")) for name in jobs}


def filled(fresh, given):
    """A template's arrays, with the `given` ones as their first rows. Scalars are replaced."""
    assert given.keys() <= fresh.keys()
    arrays = {name: own.copy() for name, own in fresh.items()}
    for name, values in given.items():
        arrays[name][slice(len(values)) if np.ndim(values) else ()] = values
    return arrays
