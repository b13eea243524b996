"""The distinct tokens of each categorical column, numbered in order of first appearance, with their counts."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from common.base.intrinsics import AHEAD, prefetch
from common.base.jit import inlined, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CACHED_SLOTS = 1 << 16
_MOST = np.iinfo(np.uint32).max
_TOKEN, _RANK, _COUNT = range(3)  # a slot holds all three, so a token costs one cache miss; count 0 marks it free


class TokenTable:
    """A hash table with linear probing. Its memory follows the distinct tokens, not the rows."""

    def __init__(self) -> None:
        self.slots = np.zeros((1024, 3), np.uint32)
        self.size = 0

    def reserve(self, new_tokens: int) -> None:
        most, capacity = self.size + new_tokens, len(self.slots)
        while capacity < most * (4 if capacity < _CACHED_SLOTS else 1.4):  # short probes while they cost little memory
            capacity *= 2
        if capacity > len(self.slots):
            old, self.slots = self.slots, np.zeros((capacity, 3), np.uint32)
            _move(old, self.slots)

    def add_counted(self, tokens: np.ndarray, counts: np.ndarray) -> None:
        """Take in what `counted` gave for later rows."""
        self.reserve(len(tokens))
        self.size = _add_counted(self.slots, self.size, np.array(tokens, np.uint32), np.array(counts, np.uint32))

    def frequent(self, min_count: int) -> np.ndarray:
        """The tokens seen at least `min_count` times, in order of first appearance."""
        kept = self.slots[self.slots[:, _COUNT] >= min(min_count, _MOST)]
        return kept[np.argsort(kept[:, _RANK]), _TOKEN]

    def counted(self) -> tuple[np.ndarray, np.ndarray]:
        """All tokens in order of first appearance, and their counts."""
        used = self.slots[self.slots[:, _COUNT] > 0]
        ordered = np.empty_like(used)
        ordered[used[:, _RANK]] = used
        return ordered[:, _TOKEN], ordered[:, _COUNT]

    def commonest_below(self, min_count: int, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `most` of the tokens that `frequent` leaves out, and their counts. Of equally common, the newest."""
        if min_count == 1:
            return np.empty(0, np.uint64), np.empty(0, np.int64)
        tokens, counts = (column[::-1] for column in self.counted())
        rare = np.flatnonzero(counts < min(min_count, _MOST))
        shortfalls = 0xFFFF - np.minimum(counts[rare], 0xFFFF).astype(np.uint16)  # 16 bits sort in linear time
        kept = rare[np.argsort(shortfalls, kind="stable")[:most]]
        return tokens[kept].astype(np.uint64), counts[kept].astype(np.int64)


def add_tokens(
    tables: Sequence[TokenTable], tokens: np.ndarray, missing: np.ndarray, columns: range | None = None
) -> None:
    """Count column j of `tokens` in table j, except where bit j of `missing` is set.

    Threads may share the tables, if each has `columns` of its own.
    """
    columns = range(len(tables)) if columns is None else columns
    for column in columns:
        tables[column].reserve(len(tokens))
    sizes = np.array([table.size for table in tables])
    _add(tuple(table.slots for table in tables), np.array(columns), sizes, tokens, missing)
    for column in columns:
        tables[column].size = int(sizes[column])


def find_tokens(tables: Sequence[TokenTable], tokens: np.ndarray, missing: np.ndarray, ids: np.ndarray) -> None:
    """Write each token's rank to `ids`: its table's `size` for a missing token, and `size + 1` for an unknown one."""
    _find(tuple(table.slots for table in tables), np.array([table.size for table in tables]), tokens, missing, ids)


@inlined
def _home(slots: np.ndarray, token: int) -> np.uint64:
    return (np.uint64(token) * _GOLDEN >> np.uint64(30)) & np.uint64(len(slots) - 1)


@kernel
def _slot_of(slots: np.ndarray, token: int) -> np.uint64:
    slot = _home(slots, token)
    while slots[slot, _TOKEN] != token and slots[slot, _COUNT]:
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@kernel
def _add(
    tables: tuple[np.ndarray, ...], columns: np.ndarray, sizes: np.ndarray, tokens: np.ndarray, missing: np.ndarray
) -> None:
    """A column at a time, which keeps one table in the cache."""
    for column in columns:
        slots, size = tables[column], sizes[column]
        for i in range(len(tokens)):
            if i + AHEAD < len(tokens):
                prefetch(slots, _home(slots, tokens[i + AHEAD, column]))
            if missing[i] >> column & 1:
                continue
            slot = _slot_of(slots, tokens[i, column])
            count = slots[slot, _COUNT]
            if not count:
                slots[slot, _TOKEN], slots[slot, _RANK] = tokens[i, column], size
                size += 1
            slots[slot, _COUNT] = count + (count < _MOST)
        sizes[column] = size


@kernel
def _add_counted(slots: np.ndarray, size: int, tokens: np.ndarray, counts: np.ndarray) -> int:
    for i in range(len(tokens)):
        if i + AHEAD < len(tokens):
            prefetch(slots, _home(slots, tokens[i + AHEAD]))
        slot = _slot_of(slots, tokens[i])
        if not slots[slot, _COUNT]:
            slots[slot, _TOKEN], slots[slot, _RANK] = tokens[i], size
            size += 1
        slots[slot, _COUNT] = min(np.int64(slots[slot, _COUNT]) + np.int64(counts[i]), _MOST)
    return size


@kernel
def _move(old: np.ndarray, new: np.ndarray) -> None:
    for source in range(len(old)):
        if old[source, _COUNT]:
            slot = _slot_of(new, old[source, _TOKEN])
            for part in range(3):
                new[slot, part] = old[source, part]


@kernel
def _find(
    tables: tuple[np.ndarray, ...], sizes: np.ndarray, tokens: np.ndarray, missing: np.ndarray, ids: np.ndarray
) -> None:
    for column in range(len(sizes)):
        slots, size = tables[column], sizes[column]
        for i in range(len(tokens)):
            if i + AHEAD < len(tokens):
                prefetch(slots, _home(slots, tokens[i + AHEAD, column]))
            slot = _slot_of(slots, tokens[i, column])
            rank = slots[slot, _RANK]
            rank = rank if slots[slot, _COUNT] else size + 1
            ids[i, column] = size if missing[i] >> column & 1 else rank
