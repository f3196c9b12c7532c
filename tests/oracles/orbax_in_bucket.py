"""Orbax on an emulator of GCS: for each NAME, print the steps in `gs://steps/NAME`.

The environment must point at the emulator. The one array of its newest step is saved as
NAME.npy.
"""

import os
import sys
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint._src.path import gcs_utils

# Orbax would ask Google itself what kind of bucket this is, whatever the environment says.
with mock.patch.object(gcs_utils, "_get_bucket_info", return_value=gcs_utils._BucketInfo()):
    for name in sys.argv[1:]:
        with ocp.CheckpointManager(f"gs://steps/{name}") as manager:
            print(name, list(manager.all_steps()))
            if manager.all_steps():
                items = ocp.args.Composite(model=ocp.args.StandardRestore())
                (array,) = jax.tree.leaves(manager.restore(None, args=items)["model"])
                np.save(f"{name}.npy", array)
