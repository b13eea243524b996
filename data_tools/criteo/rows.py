"""Criteo rows as they are in the log: parsed, and not yet encoded."""

from __future__ import annotations

from typing import Callable, Iterator

import numpy as np

NUM_COUNTS, NUM_CATEGORIES = 13, 26
CHUNK_ROWS = 1 << 14  # rows handled at a time: enough to hide Python
COUNT_NAMES = tuple(f"I{number + 1}" for number in range(NUM_COUNTS))
CATEGORY_NAMES = tuple(f"C{number + 1}" for number in range(NUM_CATEGORIES))

RAW_ROW = np.dtype(
    [
        ("label", np.float32),
        ("counts", np.float32, NUM_COUNTS),  # NaN where missing
        ("tokens", np.uint32, NUM_CATEGORIES),  # the value of each category's hex digits
        ("missing", np.uint32),  # bit j is set where category j is missing, since any 32 bits are a valid token
    ]
)

RawReader = Callable[[int, int], Iterator[np.ndarray]]  # rows `start` to `stop - 1`, in arrays of RAW_ROW
