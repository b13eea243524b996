"""Dropout as a pure function of a seed, so that a resumed run draws the same masks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from common.base.intrinsics import intrinsic
from common.base.jit import inlined, kernel
from common.portable.engine.hashing import mix
from common.portable.engine.lanes import WIDE, splat, wide
from common.portable.engine.memory import aligned_empty

NO_DROPOUT = (np.uint32(0),) * 3  # as a key
_MULTIPLIERS = 0x9E3779B1, 0x7FEB352D, 0x846CA68B


def mask_key(rate: float, seed: Any) -> tuple[Any, Any, Any]:
    """What `is_kept` needs to know of a mask. `seed` is a pair of int64."""
    stream = int(_stream(int(seed[0]), int(seed[1])))
    return np.uint32(stream & 0xFFFFFFFF), np.uint32(stream >> 32), np.uint32(rate * 2**32)


@kernel
def _stream(first: int, second: int) -> Any:
    return mix(mix(first) + np.uint64(second))


@inlined
def is_kept(position: int, key: tuple[Any, Any, Any]) -> bool:
    """A 32-bit hash of the position, which vectorises; the stream enters twice so that masks are not shifts."""
    start, salt, threshold = key
    bits = np.uint32(np.uint32(position + start) * np.uint32(_MULTIPLIERS[0]))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16)) ^ salt) * np.uint32(_MULTIPLIERS[1]))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(_MULTIPLIERS[2]))
    return bits >= threshold


@intrinsic
def kept_lanes(_: Any, position: Any, start: Any, salt: Any, threshold: Any, kept: Any) -> Any:
    """`is_kept` for WIDE positions from this one on, as `kept` or 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        position, start, salt, threshold, kept = (splat(builder, arg, WIDE) for arg in args)
        first, second, third = (position.type([factor] * WIDE) for factor in _MULTIPLIERS)
        bits = builder.mul(builder.add(builder.add(position, position.type(list(range(WIDE)))), start), first)
        bits = builder.mul(builder.xor(builder.xor(bits, builder.lshr(bits, bits.type([16] * WIDE))), salt), second)
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, bits.type([15] * WIDE))), third)
        return builder.select(builder.icmp_unsigned(">=", bits, threshold), kept, kept.type(None))

    return wide(*[types.uint32] * 4, types.float32), generate


def keep_mask(shape: tuple[int, ...], rate: float, seed: np.ndarray, kept: float = 1, dropped: float = 0) -> np.ndarray:
    """Float32: `dropped` with probability `rate`, else `kept`."""
    mask = aligned_empty(shape)
    _fill_mask(mask.reshape(-1), mask_key(rate, seed), np.float32(kept), np.float32(dropped))
    return mask


@kernel
def _fill_mask(mask: np.ndarray, key: tuple[Any, Any, Any], kept: float, dropped: float) -> None:
    for n in range(len(mask)):
        mask[n] = kept if is_kept(n, key) else dropped
