"""FFM (https://doi.org/10.1145/2959100.2959134): logit = b + <w, x> + sum over i < j of <v_ij, v_ji>.

v_ij is the vector that the id in field i keeps for meeting field j.
"""

from __future__ import annotations

import mxzoo as mz
from mxzoo import layers, tf

_WIDEST_ROW = 8192  # that mxRec's create_table takes


def ffm(net: mz.Network, cfg: mz.EasyDict, weights: tf.Tensor, fields: tf.Tensor, dense: tf.Tensor | None) -> tf.Tensor:
    """weights [batch, n, 1], fields [batch, n, n emb_dim] and any dense values, to logits [batch, 1]."""
    return net.first_order("linear", weights, dense) + cfg.pair_scale * layers.field_aware_dots(fields)


def row_width(fields: int, emb_dim: int) -> int:
    """A row has a place for its own field too, so that place j means field j where fields share a vocabulary."""
    if fields * emb_dim > _WIDEST_ROW:
        raise mz.UserError(
            f"ffm keeps {fields} vectors of emb_dim={emb_dim} in a row, and mxRec's rows hold {_WIDEST_ROW} floats "
            f"at most; use fewer fields, or --set emb_dim={max(_WIDEST_ROW // fields, 1)}"
        )
    return fields * emb_dim
