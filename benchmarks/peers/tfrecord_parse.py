"""Write a log of `tf.Example`s, or time tf.data parsing it. Runs in TensorFlow's own Python.

tfrecord_parse.py write LOG IDS.npy     prints the features' names
tfrecord_parse.py parse LOG BATCH_SIZE  prints the seconds
"""

import json
import sys
import time

import numpy as np
import tensorflow as tf

SINGLE = ["user", "site", "device"]
NAMES = ["ads", *SINGLE]


def write(log, ids):
    with tf.io.TFRecordWriter(log) as writer:
        for row in np.load(ids).tolist():
            example = tf.train.Example()
            example.features.feature["ads"].int64_list.value.extend(row)
            for name, id in zip(SINGLE, row, strict=False):
                example.features.feature[name].int64_list.value.append(id)
            writer.write(example.SerializeToString())
    print(json.dumps(NAMES))


def parse(log, batch_size):
    features = {name: tf.io.RaggedFeature(tf.int64) for name in NAMES}
    batches = tf.data.TFRecordDataset(log).batch(int(batch_size))
    parsed = batches.map(
        lambda batch: tf.io.parse_example(batch, features), num_parallel_calls=tf.data.AUTOTUNE
    )
    start = time.perf_counter()
    for _ in parsed.prefetch(tf.data.AUTOTUNE):
        pass
    print(time.perf_counter() - start)


{"write": write, "parse": parse}[sys.argv[1]](*sys.argv[2:])
