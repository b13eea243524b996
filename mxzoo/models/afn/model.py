"""AFN (https://arxiv.org/abs/1909.03276): an MLP over logarithmic neurons, exp(sum over i of w_ij ln |e_i|).

Neuron j is the product of the fields |e_i|, each to the learned power w_ij. AFN+ adds a plain MLP.
"""

from __future__ import annotations

import mxzoo as mz
from mxzoo import layers, tf

_SMALLEST = 1e-4  # keeps the logarithm finite, and is a normal number in half precision


def afn(
    net: mz.Network, cfg: mz.EasyDict, fields: tf.Tensor, deep_fields: tf.Tensor | None, dense: tf.Tensor | None
) -> tf.Tensor:
    """Fields [batch, fields, emb_dim] for the neurons and for any plain MLP, and any floats, to logits [batch, 1]."""
    neurons = _logarithmic_neurons(net, fields + cfg.emb_centre, cfg.neurons)
    hidden = net.mlp("afn", layers.join(layers.flatten(neurons), dense), cfg.afn_units, cfg.afn_dropout)
    deep = None
    if deep_fields is not None:
        deep = net.mlp("deep", layers.join(layers.flatten(deep_fields), dense), cfg.hidden_units, cfg.dropout)
    return net.linear("output", layers.join(hidden, deep), 1)


def _logarithmic_neurons(net: mz.Network, fields: tf.Tensor, count: int) -> tf.Tensor:
    """[batch, emb_dim, count]. Batch norm, for each field and then each neuron, keeps exp within range."""
    logarithms = tf.log(tf.maximum(tf.abs(tf.transpose(fields, [0, 2, 1])), _SMALLEST))
    exponents = net.linear("powers", net.normalize("log_norm", logarithms), count, bias=None)
    return net.normalize("exp_norm", tf.exp(exponents))
