"""MMoE (https://doi.org/10.1145/3219819.3220007): task k's logit = tower_k(sum_i softmax(W_k x)_i expert_i(x))."""

from __future__ import annotations

import mxzoo as mz
from mxzoo import layers, tf


def mmoe(net: mz.Network, cfg: mz.EasyDict, fields: tf.Tensor, dense: tf.Tensor | None, tasks: int) -> tf.Tensor:
    """fields [batch, fields, emb_dim] and any floats [batch, n], to logits [batch, tasks]."""
    if cfg.experts < 1 or not cfg.expert_units:
        raise mz.UserError(
            f"mmoe needs an expert of a layer or more, got experts={cfg.experts} and expert_units={cfg.expert_units}"
        )
    x = layers.join(layers.flatten(fields), dense)
    names = [f"expert_{number}" for number in range(cfg.experts)]
    experts = layers.stacked_experts(net, names, x, cfg.expert_units, cfg.dropout)
    mixtures = layers.gated_mixtures(net, [f"gate_{task}" for task in range(tasks)], x, experts)
    logits = []
    for task, mixture in enumerate(mixtures):
        hidden = net.mlp(f"tower_{task}", mixture, cfg.tower_units, cfg.dropout)
        logits.append(net.linear(f"tower_{task}/output", hidden, 1))
    return layers.join(*logits)
