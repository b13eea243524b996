"""FM (https://doi.org/10.1109/ICDM.2010.127): logit = b + <w, x> + sum over i < j of <v_i, v_j>."""

from __future__ import annotations

import mxzoo as mz
from mxzoo import layers, tf


def fm(net: mz.Network, cfg: mz.EasyDict, weights: tf.Tensor, fields: tf.Tensor, dense: tf.Tensor | None) -> tf.Tensor:
    """weights [batch, fields, 1], fields [batch, fields, emb_dim] and any dense values, to logits [batch, 1]."""
    return net.first_order("linear", weights, dense) + cfg.pair_scale * layers.second_order(fields)
