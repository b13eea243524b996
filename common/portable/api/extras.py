"""What only the portable runtime offers. `common.sdk` has an equivalent of each in the vendor's public calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from common.portable.api.host_ops import host_op
from common.portable.engine.dropout import keep_mask
from common.tf_compat import tf


def dropout_mask(shape: list[int], rate: float, seed: Any, kept: float, dropped: float) -> tf.Tensor:
    def draw(seed: np.ndarray) -> np.ndarray:
        return keep_mask(tuple(shape), rate, seed, kept, dropped)

    return host_op(draw, [seed], [(tf.float32, shape)], "dropout_mask")[0]
