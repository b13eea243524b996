"""FiBiNET (https://arxiv.org/abs/1905.09433): logit = linear + MLP(the bilinear products of two sets of vectors).

The sets are the fields e_i, and a_i e_i with a = relu(W_2 relu(W_1 z)), where z_i is the mean of e_i.
The products of a set v are (v_i W) * v_j, for all i < j.
"""

from __future__ import annotations

import mxzoo as mz
from mxzoo import layers, tf


def fibinet(
    net: mz.Network, cfg: mz.EasyDict, weights: tf.Tensor, fields: tf.Tensor, dense: tf.Tensor | None
) -> tf.Tensor:
    """weights [batch, fields, 1], fields [batch, fields, emb_dim] and any dense values, to logits [batch, 1]."""
    if cfg.bilinear not in ("pair", "field", "all"):
        raise mz.UserError(f"fibinet: bilinear must be one of pair, field, all, got {cfg.bilinear!r}")
    if cfg.reduction_ratio < 1:
        raise mz.UserError(f"fibinet: reduction_ratio must be 1 or more, got {cfg.reduction_ratio}")
    if int(fields.shape[1]) == 1:  # no pairs
        products = [layers.flatten(fields)]
    else:
        sets = {"plain": fields, "reweighted": _reweighted(net, fields, cfg.reduction_ratio)}
        products = [_bilinear(net, f"bilinear/{name}", vectors, cfg.bilinear) for name, vectors in sets.items()]
    hidden = net.mlp("deep", layers.join(*products, dense), cfg.hidden_units, cfg.dropout)
    return net.first_order("linear", weights, dense) + net.linear("deep/output", hidden, 1, bias=None)


def _reweighted(net: mz.Network, fields: tf.Tensor, ratio: int) -> tf.Tensor:
    """The paper's squeeze-and-excitation layer."""
    count = int(fields.shape[1])
    squeezed = net.linear("senet/squeeze", tf.reduce_mean(fields, axis=2), max(count // ratio, 1), bias=None)
    return fields * tf.nn.relu(net.linear("senet/excite", tf.nn.relu(squeezed), count, bias=None))[:, :, None]


def _bilinear(net: mz.Network, name: str, fields: tf.Tensor, sharing: str) -> tf.Tensor:
    """[batch, pairs * emb_dim]. A field's pairs are with the fields after it, so slices serve in place of a gather."""
    _, count, dim = fields.shape.as_list()
    partners = list(range(count - 1, 0, -1))
    matrices = {"pair": sum(partners), "field": count, "all": 1}[sharing]
    w = net.variable(f"{name}/kernel", [matrices, dim, dim], layers.glorot_normal)
    kernels = [w] * count if sharing == "all" else tf.split(w, partners if sharing == "pair" else count)
    products = []
    for field, kernel, later in zip(tf.unstack(fields, axis=1), kernels, partners):
        side_by_side = tf.reshape(tf.transpose(kernel, [1, 0, 2]), [dim, -1])
        left = tf.reshape(tf.matmul(field, side_by_side), [-1, int(kernel.shape[0]), dim])
        products.append(layers.flatten(left * fields[:, -later:]))
    return layers.join(*products)
