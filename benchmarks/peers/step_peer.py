"""A peer's optimizer step, run in the peer's own Python: step_peer.py PEER BATCHES.npz ROWS.

For each line on stdin it takes a step on every batch and prints the median seconds.
"""

import statistics
import sys
import time

import numpy as np

LR, RHO, MOMENTUM, EPSILON = 0.01, 0.9, 0.5, 1e-7


def tensorflow(optimizer, rows, ids, grads):
    import tensorflow as tf

    def variable(value):
        return tf.Variable(tf.fill((rows, grads.shape[-1]), value))

    weights, squares = variable(0.5), variable(1.0)
    mom = variable(0.0) if optimizer == "rmsprop" else None

    @tf.function
    def step(batch, gradient):
        # What TensorFlow's optimizers do with repeated ids before they call the kernel.
        distinct, places = tf.unique(batch)
        summed = tf.math.unsorted_segment_sum(gradient, places, tf.shape(distinct)[0])
        shared = {"var": weights.handle, "lr": LR, "epsilon": EPSILON}
        shared |= {"grad": summed, "indices": distinct}
        if mom is None:
            tf.raw_ops.ResourceSparseApplyAdagradV2(accum=squares.handle, **shared)
        else:
            tf.raw_ops.ResourceSparseApplyRMSProp(
                ms=squares.handle, mom=mom.handle, rho=RHO, momentum=MOMENTUM, **shared
            )

    def timed(batch, gradient):
        start = time.perf_counter()
        step(batch, gradient)
        return time.perf_counter() - start

    batches, gradient = [tf.constant(batch) for batch in ids], tf.constant(grads)
    return lambda: [timed(batch, gradient) for batch in batches]


def fbgemm(optimizer, rows, ids, grads):
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    assert optimizer == "adagrad"
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, grads.shape[-1], tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPSILON,
    )
    offsets, gradient = torch.arange(ids.shape[1] + 1), torch.from_numpy(grads)

    def timed(batch):
        pooled = table(batch, offsets)  # Not timed: the backward pass is the step.
        start = time.perf_counter()
        pooled.backward(gradient)
        return time.perf_counter() - start

    return lambda: [timed(batch) for batch in torch.from_numpy(ids)]


def main(peer, path, rows):
    library, optimizer = peer.split("-")
    with np.load(path) as arrays:
        make = {"tensorflow": tensorflow, "fbgemm": fbgemm}[library]
        steps = make(optimizer, int(rows), arrays["ids"], arrays["grads"])
    for _ in sys.stdin:
        print(statistics.median(steps()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
