"""The distinct tokens of one categorical column, numbered in order of first appearance, with their counts."""

from __future__ import annotations

import numpy as np

from common.jit import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MOST = np.iinfo(np.uint32).max
_TOKEN, _RANK, _COUNT = range(3)  # a slot holds all three, so a token costs one cache miss; count 0 marks it free


class TokenTable:
    """A hash table with linear probing. Its memory follows the distinct tokens, not the rows."""

    def __init__(self) -> None:
        self._slots = np.zeros((1024, 3), np.uint32)
        self.size = 0

    def add(self, tokens: np.ndarray) -> None:
        capacity = len(self._slots)
        while 4 * (self.size + len(tokens)) > 3 * capacity:
            capacity *= 2
        if capacity > len(self._slots):
            old, self._slots = self._slots, np.zeros((capacity, 3), np.uint32)
            _move(old, self._slots)
        self.size = _add(self._slots, self.size, np.ascontiguousarray(tokens))

    def frequent(self, min_count: int) -> np.ndarray:
        """The tokens seen at least `min_count` times, in order of first appearance."""
        kept = self._slots[self._slots[:, _COUNT] >= min(min_count, _MOST)]
        return kept[np.argsort(kept[:, _RANK]), _TOKEN]

    def ranks(self, tokens: np.ndarray, unknown: int) -> np.ndarray:
        ranks = np.empty(len(tokens), np.int64)
        _find(self._slots, np.ascontiguousarray(tokens), unknown, ranks)
        return ranks


@kernel
def _slot_of(slots: np.ndarray, token: int) -> np.uint64:
    mask = np.uint64(len(slots) - 1)
    slot = (np.uint64(token) * _GOLDEN >> np.uint64(30)) & mask
    while slots[slot, _TOKEN] != token and slots[slot, _COUNT]:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def _add(slots: np.ndarray, size: int, tokens: np.ndarray) -> int:
    for token in tokens:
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
def _find(slots: np.ndarray, tokens: np.ndarray, unknown: int, ranks: np.ndarray) -> None:
    for i in range(len(tokens)):
        slot = _slot_of(slots, tokens[i])
        ranks[i] = slots[slot, _RANK] if slots[slot, _COUNT] else unknown
