"""The hash behind the key index, first values and dropout."""

from __future__ import annotations

from typing import Any

import numpy as np

from common.base.jit import kernel

MIX_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@kernel
def mix(value: Any) -> Any:
    """SplitMix64's finaliser: a bijection on 64 bits in which every input bit affects every output bit."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * MIX_MULTIPLIERS[0]
    bits = (bits ^ (bits >> np.uint64(27))) * MIX_MULTIPLIERS[1]
    return bits ^ (bits >> np.uint64(31))
