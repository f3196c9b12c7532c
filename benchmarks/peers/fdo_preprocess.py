"""Time jax-tpu-embedding's preprocessing of saved batches. Runs in the library's own Python.

fdo_preprocess.py IDS.npy ROWS DEVICES SPARSECORES_PER_DEVICE MAX_IDS MAX_UNIQUES BUFFER PASSES
"""

import json
import sys
import time

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

batches = np.load(sys.argv[1]).astype(np.int32)
rows, devices, per_device, max_ids, max_uniques, buffer_size, passes = map(int, sys.argv[2:])
table = embedding_spec.TableSpec(
    name="ads",
    vocabulary_size=rows,
    embedding_dim=64,
    combiner="sum",
    initializer=jax.nn.initializers.zeros,
    optimizer=embedding_spec.SGDOptimizerSpec(),
    max_ids_per_partition=max_ids,
    max_unique_ids_per_partition=max_uniques,
    suggested_coo_buffer_size_per_device=buffer_size,
)
features = [
    embedding_spec.FeatureSpec(
        name="ads",
        table_spec=table,
        input_shape=batches.shape[1:],
        output_shape=(batches.shape[1], 64),
    )
]
embedding.prepare_feature_specs_for_training(features, devices, per_device)


def preprocess(batch):
    _, stats = embedding.preprocess_sparse_dense_matmul_input(
        [batch], None, features, devices, devices, num_sc_per_device=per_device
    )
    return int(stats.max_ids_per_partition["ads"].max())


preprocess(batches[0])
start = time.perf_counter()
found = [preprocess(batch) for _ in range(passes) for batch in batches]
print(json.dumps({"seconds": time.perf_counter() - start, "max_ids": found}))
