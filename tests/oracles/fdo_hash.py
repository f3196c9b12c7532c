"""TensorFlow's `to_hash_bucket_fast`, for the JSON `[texts, buckets]` on stdin."""

import json
import sys

import tensorflow as tf

texts, buckets = json.load(sys.stdin)
json.dump(tf.strings.to_hash_bucket_fast(texts, buckets).numpy().tolist(), sys.stdout)
