"""The distinct tokens of one categorical column, numbered in order of first appearance, with their counts."""

from __future__ import annotations

import numpy as np

from common.jit import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CACHED_SLOTS = 1 << 16
_MOST = np.iinfo(np.uint32).max
_TOKEN, _RANK, _COUNT = range(3)  # a slot holds all three, so a token costs one cache miss; count 0 marks it free


class TokenTable:
    """A hash table with linear probing. Its memory follows the distinct tokens, not the rows."""

    def __init__(self) -> None:
        self._slots = np.zeros((1024, 3), np.uint32)
        self.size = 0

    def add(self, tokens: np.ndarray, missing: np.ndarray, bit: int) -> None:
        """Count each token, except where `bit` is set in `missing`."""
        most = self.size + len(tokens)
        capacity = len(self._slots)
        while capacity < most * (4 if capacity < _CACHED_SLOTS else 1.4):  # short probes while they cost little memory
            capacity *= 2
        if capacity > len(self._slots):
            old, self._slots = self._slots, np.zeros((capacity, 3), np.uint32)
            _move(old, self._slots)
        self.size = _add(self._slots, self.size, tokens, missing, bit)

    def frequent(self, min_count: int) -> np.ndarray:
        """The tokens seen at least `min_count` times, in order of first appearance."""
        kept = self._slots[self._slots[:, _COUNT] >= min(min_count, _MOST)]
        return kept[np.argsort(kept[:, _RANK]), _TOKEN]

    def find(self, tokens: np.ndarray, missing: np.ndarray, bit: int, ids: np.ndarray) -> None:
        """Write each token's rank to `ids`: `size` for a missing token, and `size + 1` for an unknown one."""
        _find(self._slots, self.size, tokens, missing, bit, ids)


@kernel
def _slot_of(slots: np.ndarray, token: int) -> np.uint64:
    mask = np.uint64(len(slots) - 1)
    slot = (np.uint64(token) * _GOLDEN >> np.uint64(30)) & mask
    while slots[slot, _TOKEN] != token and slots[slot, _COUNT]:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def _add(slots: np.ndarray, size: int, tokens: np.ndarray, missing: np.ndarray, bit: int) -> int:
    for i, token in enumerate(tokens):
        if missing[i] >> bit & 1:
            continue
        slot = _slot_of(slots, token)
        count = slots[slot, _COUNT]
        if not count:
            slots[slot, _TOKEN], slots[slot, _RANK] = token, size
            size += 1
        slots[slot, _COUNT] = count + (count < _MOST)
    return size


@kernel
def _move(old: np.ndarray, new: np.ndarray) -> None:
    for source in range(len(old)):
        if old[source, _COUNT]:
            slot = _slot_of(new, old[source, _TOKEN])
            for part in range(3):
                new[slot, part] = old[source, part]


@kernel
def _find(slots: np.ndarray, size: int, tokens: np.ndarray, missing: np.ndarray, bit: int, ids: np.ndarray) -> None:
    for i, token in enumerate(tokens):
        slot = _slot_of(slots, token)
        rank = slots[slot, _RANK]
        rank = rank if slots[slot, _COUNT] else size + 1
        ids[i] = size if missing[i] >> bit & 1 else rank
