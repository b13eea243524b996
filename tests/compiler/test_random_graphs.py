"""Graphs that no model has. Many of their extents equal the batch's, which the compiler must not mistake for it."""

import random

import pytest

from common.base.tf_compat import tf
from tests.compiler.harness import assert_agree, both_ways, normal, variable

ROWS = 26
MOST_VALUES = 40_000


def one_more(draw, tensors):
    x = draw.choice(tensors[-4:] if draw.random() < 0.7 else tensors)
    shape = x.shape.as_list()
    axis, width = draw.randrange(len(shape)), draw.choice([1, 3, 8, 19, ROWS])
    alike = draw.choice([other for other in tensors if other.shape.as_list() == shape])
    cut = slice(draw.randrange(shape[axis]), None, draw.choice([1, 1, 2, -1]))
    divisor = draw.choice([n for n in range(1, 60) if x.shape.num_elements() % n == 0])
    matrix = tf.reshape(x, [-1, shape[-1]])
    return draw.choice(
        [
            lambda: tf.tanh(x) * alike + x,
            lambda: x - tf.reduce_mean(alike, axis, keepdims=True),
            lambda: tf.reduce_mean(x * alike, axis, keepdims=len(shape) == 2),
            lambda: tf.nn.softmax(x) + tf.reduce_mean(alike),
            lambda: tf.transpose(x, draw.sample(range(len(shape)), len(shape))),
            lambda: x[(slice(None),) * axis + (cut,)],
            lambda: tf.reverse(x, [axis]) + alike,
            lambda: tf.concat([x, tf.sigmoid(alike)], axis),
            lambda: tf.stack([alike, x], axis),
            lambda: tf.reshape(x, draw.choice([[divisor, -1], [-1, divisor], [divisor, 1, -1]])),
            lambda: tf.matmul(x, variable(normal(shape[-1], width))) / shape[-1] ** 0.5,
            lambda: tf.matmul(x, alike, transpose_a=True) / shape[-2],
            lambda: tf.matmul(x, alike, transpose_b=True) / shape[-1],
            lambda: tf.matmul(matrix, tf.matmul(matrix, matrix, transpose_a=True)) / matrix.shape.num_elements(),
            lambda: tf.sin(x),  # which has no rule
        ]
    )()


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_and_its_gradients(seed):
    draw = random.Random(seed)

    def build(*inputs):
        tensors = list(inputs)
        while len(tensors) < 14:
            made = one_more(draw, tensors)
            if made.shape.num_elements() <= MOST_VALUES and made.shape.ndims <= 4:
                tensors.append(made)
        # The ones and the variables are there so that no result is only what rounding leaves of terms that cancel.
        return [y + 1 for y in (tensors[-1], *draw.sample(tensors, 2), *tf.trainable_variables())]

    arrays = normal(ROWS, 4, draw.choice([5, ROWS])), normal(ROWS, draw.choice([1, 13, ROWS]), seed=1)
    assert_agree(both_ways(build, *arrays, rows=ROWS, threads=draw.choice([1, 2, 3])), 1e-4)
