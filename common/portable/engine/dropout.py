"""Dropout as a pure function of a seed, so that a resumed run draws the same masks."""

from __future__ import annotations

import numpy as np

from common.jit import kernel
from common.portable.engine.intrinsics import mix
from common.portable.engine.memory import aligned_empty


def keep_mask(shape: tuple[int, ...], rate: float, seed: np.ndarray, kept: float = 1, dropped: float = 0) -> np.ndarray:
    """Float32: `dropped` with probability `rate`, else `kept`. `seed` is a pair of int64."""
    mask = aligned_empty(shape)
    _fill_mask(
        mask.reshape(-1), np.uint32(rate * 2**32), int(seed[0]), int(seed[1]), np.float32(kept), np.float32(dropped)
    )
    return mask


@kernel
def _fill_mask(mask: np.ndarray, threshold: int, first: int, second: int, kept: float, dropped: float) -> None:
    """A 32-bit hash of each position, which vectorises; the stream enters twice so that masks are not shifts."""
    stream = mix(mix(first) + np.uint64(second))
    start, salt = np.uint32(stream), np.uint32(stream >> np.uint64(32))
    for n in range(len(mask)):
        bits = np.uint32(np.uint32(n + start) * np.uint32(0x9E3779B1))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16)) ^ salt) * np.uint32(0x7FEB352D))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x846CA68B))
        mask[n] = kept if bits >= threshold else dropped
