"""Steps that are written out in plain TensorFlow: Wide & Deep on TFRA's hash tables, and a multi-hot lookup."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()

_ROWS_PER_RECORD = 1024


def wide_deep_tfra(data: str, batch_size: int) -> Callable[[], Any]:
    from tensorflow_recommenders_addons import dynamic_embedding

    tf.enable_resource_variables()
    labels, ids, _, _ = _input(data, batch_size)
    distinct, places = tf.unique(tf.reshape(ids, [-1]))  # once, for both tables
    vectors = []
    for dim in (1, 8):
        initializer = tf.truncated_normal_initializer(stddev=0.05)
        table = dynamic_embedding.get_variable(f"table_{dim}", dim=dim, initializer=initializer, init_size=1 << 22)
        rows = dynamic_embedding.embedding_lookup(table, distinct, name=f"lookup_{dim}")
        vectors.append(tf.reshape(tf.gather(tf.identity(rows), places), [batch_size, -1, dim]))
    optimizer = dynamic_embedding.DynamicEmbeddingOptimizer(tf.train.AdagradOptimizer(0.01))
    return _runner(optimizer.minimize(_loss(vectors[0], vectors[1], labels)))


def embedding(data: str, batch_size: int) -> Callable[[], Any]:
    """What `embedding_lookup_sparse` does, with the segments known beforehand, and Adagrad."""
    labels, ids, rows, bags = _input(data, batch_size)
    segments = np.repeat(np.arange(batch_size * len(bags), dtype=np.int32), np.tile(bags, batch_size))
    distinct, places = tf.unique(tf.reshape(ids, [-1]))
    table = _table(rows, 128)
    vectors = tf.gather(table, distinct)
    logits = tf.reduce_sum(tf.reshape(tf.sparse.segment_sum(vectors, places, segments), [batch_size, -1]), axis=1)
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))
    gradient = tf.convert_to_tensor(tf.gradients(loss, vectors)[0])
    accumulator = tf.Variable(tf.fill([rows, 128], 0.1))
    # The kernel itself, since the optimizer class would deduplicate the keys a second time.
    return _runner(
        tf.raw_ops.SparseApplyAdagrad(var=table, accum=accumulator, lr=0.004, grad=gradient, indices=distinct)
    )


def _input(data: str, batch_size: int) -> tuple[tf.Tensor, tf.Tensor, int, list[int]]:
    schema = json.loads(Path(data, "manifest.json").read_text())["schema"]
    bags = [feature["size"] for feature in schema["features"] if feature["vocabulary"]]
    described = {
        "label": tf.FixedLenFeature([_ROWS_PER_RECORD], tf.int64),
        "sparse_feature": tf.FixedLenFeature([_ROWS_PER_RECORD * sum(bags)], tf.int64),
    }
    records = tf.data.TFRecordDataset([str(path) for path in sorted(Path(data, "train").glob("*.tfrecord"))])
    batches = records.repeat().shuffle(32, seed=0).batch(batch_size // _ROWS_PER_RECORD, drop_remainder=True)
    batches = batches.map(lambda serialized: tf.parse_example(serialized, described)).prefetch(2)
    batch = tf.data.make_one_shot_iterator(batches).get_next()
    labels = tf.cast(tf.reshape(batch["label"], [batch_size]), tf.float32)
    rows = sum(vocabulary["size"] for vocabulary in schema["vocabularies"])
    return labels, tf.reshape(batch["sparse_feature"], [batch_size, sum(bags)]), rows, bags


def _table(rows: int, dim: int) -> tf.Variable:
    return tf.Variable(tf.random.uniform([rows, dim], -0.05, 0.05))


def _loss(wide: tf.Tensor, deep: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    def linear(x: tf.Tensor, inputs: int, units: int) -> tf.Tensor:
        kernel = tf.Variable(tf.glorot_uniform_initializer()([inputs, units]))
        return tf.nn.bias_add(tf.matmul(x, kernel), tf.Variable(tf.zeros([units])))

    x = tf.reshape(deep, [-1, 312])
    for inputs, units in ((312, 256), (256, 128), (128, 64)):
        x = tf.nn.dropout(tf.nn.relu(linear(x, inputs, units)), rate=0.5)
    logits = 0.5 * (tf.reduce_sum(tf.reshape(wide, [-1, 39]), axis=1) + tf.reshape(linear(x, 64, 1), [-1]))
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))


def _runner(*updates: Any) -> Callable[[], Any]:
    step, session = tf.group(updates), tf.Session()
    for variable in tf.global_variables():  # one by one, which keeps the peak of memory low
        session.run(variable.initializer)
    return lambda: session.run(step)
