"""Runs in TensorFlow's environment: writes logs as TFRecords, and says what TensorFlow reads.

python tensorflow_logs.py DIRECTORY RECORDS
"""

import json
import random
import sys
from pathlib import Path

import tensorflow as tf

BUCKETS = 1000
SPEC = {
    "ads": tf.io.RaggedFeature(tf.int64),
    "wide": tf.io.RaggedFeature(tf.int64),
    "query": tf.io.RaggedFeature(tf.string),
    "price": tf.io.RaggedFeature(tf.float32),
}


def example(rng):
    def some(draw):
        return [draw() for _ in range(rng.randrange(4))]

    made = tf.train.Example()
    feature = made.features.feature
    if rng.random() < 0.8:
        feature["ads"].int64_list.value.extend(some(lambda: rng.randrange(BUCKETS)))
    feature["wide"].int64_list.value.extend(some(lambda: rng.randrange(-(2**63), 2**63)))
    feature["query"].bytes_list.value.extend(some(lambda: rng.randbytes(rng.randrange(1, 9))))
    feature["price"].float_list.value.extend(some(rng.random))
    return made


def write(path, messages, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for item in messages:
            writer.write(item.SerializeToString(deterministic=True))


def main(folder, count):
    rng = random.Random(0)
    examples = [example(rng) for _ in range(count)]
    write(folder / "log.tfrecord", examples)
    write(folder / "log.tfrecord.gz", examples, "GZIP")
    sequence = tf.train.SequenceExample(context=examples[0].features)
    sequence.feature_lists.feature_list["seen"].feature.add().int64_list.value.append(1)
    write(folder / "sequence.tfrecord", [examples[0], sequence])

    (records,) = tf.data.TFRecordDataset(str(folder / "log.tfrecord")).batch(count)
    parsed = tf.io.parse_example(records, SPEC)
    found = {name: values.to_list() for name, values in parsed.items()}
    found["query"] = [[item.hex() for item in items] for items in found["query"]]
    texts = {"query": parsed["query"], "wide": tf.strings.as_string(parsed["wide"])}
    for name, values in texts.items():
        found[f"{name}_buckets"] = tf.strings.to_hash_bucket_fast(values, BUCKETS).to_list()
    (folder / "parsed.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
