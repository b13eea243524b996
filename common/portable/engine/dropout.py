"""Dropout as a pure function of a seed, so that a resumed run draws the same masks."""

from __future__ import annotations

from typing import Any

import numpy as np

from common.base.jit import inlined, kernel
from common.portable.engine.hashing import mix
from common.portable.engine.memory import aligned_empty

MULTIPLIERS = 0x9E3779B1, 0x7FEB352D, 0x846CA68B


def mask_key(rate: float, seed: Any) -> tuple[Any, Any, Any]:
    """What `is_kept` needs to know of a mask. `seed` is a pair of int64."""
    stream = int(_stream(int(seed[0]), int(seed[1])))
    return np.uint32(stream & 0xFFFFFFFF), np.uint32(stream >> 32), threshold_of(rate)


def threshold_of(rate: float) -> np.uint32:
    return np.uint32(rate * 2**32)


@kernel
def _stream(first: int, second: int) -> Any:
    return mix(mix(first) + np.uint64(second))


@inlined
def is_kept(position: int, key: tuple[Any, Any, Any]) -> bool:
    """A 32-bit hash of the position, which vectorises; the stream enters twice so that masks are not shifts."""
    start, salt, threshold = key
    bits = np.uint32(np.uint32(position + start) * np.uint32(MULTIPLIERS[0]))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16)) ^ salt) * np.uint32(MULTIPLIERS[1]))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(MULTIPLIERS[2]))
    return bits >= threshold


def keep_mask(shape: tuple[int, ...], rate: float, seed: np.ndarray, kept: float = 1, dropped: float = 0) -> np.ndarray:
    """Float32: `dropped` with probability `rate`, else `kept`."""
    mask = aligned_empty(shape)
    _fill_mask(mask.reshape(-1), mask_key(rate, seed), np.float32(kept), np.float32(dropped))
    return mask


@kernel
def _fill_mask(mask: np.ndarray, key: tuple[Any, Any, Any], kept: float, dropped: float) -> None:
    for n in range(len(mask)):
        mask[n] = kept if is_kept(n, key) else dropped
