"""Makes fixtures/keras_rs. Usage: SCRIPT FOLDER, with keras, keras-rs and jax-tpu-embedding."""

import sys

import numpy as np
from keras_rs_layers import fill, mixed_model, sparsecores, tables_in

with sparsecores(2):
    for name, stacking in {"auto": "auto", "listed": [["item", "geo"]]}.items():
        model = fill(mixed_model(stacking))
        np.savez_compressed(f"{sys.argv[1]}/{name}.npz", **tables_in(model))
        model.save(f"{sys.argv[1]}/{name}.keras")
