"""Runs in TensorFlow's environment: the ids that embtool finds in what tf.data yields.

python tensorflow_batches.py TFRECORD PATH...

The paths are where embtool and its dependencies are. It looks up the tables of `t.emb`.
"""

import json
import sys

import tensorflow as tf


def datasets(path):
    records = tf.data.TFRecordDataset(path).batch(5)
    types = {"ads": tf.int64, "query": tf.string}

    def parsed(feature):
        spec = {name: feature(kind) for name, kind in types.items()}
        return records.map(lambda batch: tf.io.parse_example(batch, spec))

    def padded(batch):
        return {"ads": batch["ads"].to_tensor(-1), "query": batch["query"].to_tensor("-1")}

    ragged = parsed(tf.io.RaggedFeature)
    yield parsed(tf.io.VarLenFeature)  # TensorFlow cannot turn sparse strings into NumPy's.
    for dataset in (ragged, ragged.map(padded)):
        yield dataset
        yield dataset.as_numpy_iterator()


def main(path, *folders):
    sys.path += folders
    from tests.support.fdo_cases import read_log

    features = [("ads", "ads"), ("query", "ads:hash")]
    print(json.dumps([read_log(dataset, features, padding="-1") for dataset in datasets(path)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
