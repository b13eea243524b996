"""The layers that the engine can train in one op, and when that is faster than TensorFlow's own ops."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from common.base.tf_compat import tf
from common.portable.api import extras
from common.portable.api.fused_op import FusedOp, can_fuse
from common.portable.engine.attention import Attention
from common.portable.engine.dense_layers import Forward, Layer, Weights
from common.portable.engine.relu_layers import pays_off

# What makes up for an op's calls of Python, about a millisecond in all.
_ACTIVATIONS = 1 << 17
_HALVED_MULTIPLICATIONS = 1 << 25
_ATTENTION_MULTIPLICATIONS = 1 << 22
_NARROW = 64  # a narrower product is bound by memory, so bfloat16 gains nothing


def dense_layers(
    x: tf.Tensor,
    layers: Sequence[Layer],
    row_weights: tf.Tensor,
    stream: tf.Tensor,
    halved: bool,
    plain: Callable[..., tf.Tensor],
) -> list[tf.Tensor] | None:
    """The output, then the mean and the variance of each layer that measures them. None if there is nothing to gain.

    The layers' weights are variables, and each seed is a number, which is paired with `stream`.
    """
    if not can_fuse(x):
        return None
    rows, *widths = x.shape.as_list() + [int(layer.weights.kernel.shape[1]) for layer in layers]
    if not halved and layers[0].is_plain_relu and pays_off(rows, widths, layers[0].dropout):
        kernels, biases = [layer.weights.kernel for layer in layers], [layer.weights.bias for layer in layers]
        seeds = tf.stack([tf.stack([tf.constant(layer.seed, tf.int64), stream]) for layer in layers])
        return [extras.relu_layers(x, kernels, biases, layers[0].dropout, seeds)]
    if not _gains(rows, layers, halved):
        return None

    def forward(row_weights: np.ndarray, stream: np.ndarray, x: np.ndarray, *values: np.ndarray) -> Forward:
        left, given = iter(values), []
        for weights, activation, dropout, seed in layers:
            arrays = Weights(*[None if variable is None else next(left) for variable in weights])
            given.append(Layer(arrays, activation, dropout, (seed, stream)))
        return Forward(x, given, row_weights, halved)

    variables = [variable for layer in layers for variable in layer.weights if variable is not None]
    moments = [[width] for layer, width in zip(layers, widths[1:]) if layer.measures for _ in ("mean", "variance")]
    op = FusedOp("dense_layers", forward, variables, plain)
    return op.apply([row_weights, stream], [x], [[rows, widths[-1]], *moments])


def _gains(rows: int, layers: Sequence[Layer], halved: bool) -> bool:
    """TensorFlow's float32 products are about as fast as ours, so the gain lies in what comes between them."""
    first, shapes = layers[0], [layer.weights.kernel.shape.as_list() for layer in layers]
    if first.measures:
        return True
    if (first.dropout or first.activation == "prelu") and rows * sum(units for _, units in shapes) >= _ACTIVATIONS:
        return True
    wide = [inputs * units for inputs, units in shapes if min(inputs, units) >= _NARROW]
    return halved and rows * sum(wide) >= _HALVED_MULTIPLICATIONS


def target_attention(
    events: tf.Tensor, target: tf.Tensor, mask: tf.Tensor, variables: Sequence[Any], plain: Callable[..., tf.Tensor]
) -> tf.Tensor | None:
    """`variables` are the weights of `Attention`."""
    if not can_fuse(events, target):
        return None
    if events.shape[:2].num_elements() * variables[0].shape.num_elements() < _ATTENTION_MULTIPLICATIONS:
        return None
    return FusedOp("target_attention", Attention, variables, plain).apply([mask], [events, target], [target.shape])[0]
