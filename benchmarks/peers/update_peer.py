"""The plain TensorFlow script that `update` replaces: update_peer.py IN.h5 GRADIENTS.npz OUT.h5.

It reads a table with its RMSProp slots into memory, takes every step, and writes a synced result.
"""

import os
import sys

import h5py
import numpy as np
import tensorflow as tf
from step_peer import EPSILON, LR, MOMENTUM, RHO

ARRAYS = ("parameters", "ms", "mom")


def main(source, gradients, destination):
    with h5py.File(source) as file:
        weights, squares, mom = variables = [tf.Variable(file["t"][name][...]) for name in ARRAYS]

    @tf.function
    def step(batch, gradient):
        distinct, places = tf.unique(batch)
        summed = tf.math.unsorted_segment_sum(gradient, places, tf.shape(distinct)[0])
        tf.raw_ops.ResourceSparseApplyRMSProp(
            var=weights.handle,
            ms=squares.handle,
            mom=mom.handle,
            lr=LR,
            rho=RHO,
            momentum=MOMENTUM,
            epsilon=EPSILON,
            grad=summed,
            indices=distinct,
        )

    with np.load(gradients) as arrays:
        for batch, gradient in zip(arrays["ids"], arrays["grads"], strict=True):
            step(batch, gradient)
    with h5py.File(destination, "w") as file:
        for name, variable in zip(ARRAYS, variables, strict=True):
            file[f"t/{name}"] = variable.numpy()
    with open(destination, "rb") as file:
        os.fsync(file.fileno())


if __name__ == "__main__":
    main(*sys.argv[1:])
