"""The layers that the engine can train in one op, and when that is faster than ordinary ops."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from common.base.tf_compat import tf
from common.portable.api import extras
from common.portable.api.fused_op import FusedOp, can_fuse
from common.portable.engine.attention import Attention
from common.portable.engine.lanes import HAS_WIDE_UNITS
from common.portable.engine.relu_layers import pays_off

_ATTENTION_MULTIPLICATIONS = 1 << 22  # what makes up for the op's calls of Python


def relu_layers(
    x: tf.Tensor, kernels: Sequence[tf.Variable], biases: Sequence[tf.Variable], dropout: float, seeds: tf.Tensor
) -> tf.Tensor | None:
    """Its products take narrow vectors, and lose to dense ones where wide vectors are twice as fast."""
    if HAS_WIDE_UNITS or not can_fuse(x):
        return None
    rows, *widths = x.shape.as_list() + [int(bias.shape[0]) for bias in biases]
    return extras.relu_layers(x, kernels, biases, dropout, seeds) if pays_off(rows, widths, dropout) else None


def target_attention(
    events: tf.Tensor, target: tf.Tensor, mask: tf.Tensor, variables: Sequence[Any], plain: Callable[..., tf.Tensor]
) -> tf.Tensor | None:
    """`variables` are the weights of `Attention`."""
    if not can_fuse(events, target):
        return None
    if events.shape[:2].num_elements() * variables[0].shape.num_elements() < _ATTENTION_MULTIPLICATIONS:
        return None
    return FusedOp("target_attention", Attention, variables, plain).apply([mask], [events, target], target.shape)
