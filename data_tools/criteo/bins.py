"""Counts to bin numbers."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from common.base.jit import kernel

LOG_BINS = 512  # enough for any 32-bit count
EQUAL_BINS = 1001

_SMALL = 1 << 14  # below this, a table spares the logarithm
_SMALL_BINS = np.concatenate([np.arange(6), 5 + np.log(np.arange(3, _SMALL)) ** 2]).astype(np.uint8)


def log_bins(counts: np.ndarray) -> np.ndarray:
    """Bin 0 for a missing count; 1 for -2 and less; 2 to 5 for -1 to 2; above that, 5 + floor(ln(x)^2).

    Nothing is fitted, so a count has the same bin in every file.
    """
    bins = np.empty(counts.shape, np.int64)
    _log_bins(counts.reshape(-1), _SMALL_BINS, bins.reshape(-1))
    return bins


@kernel
def _log_bins(counts: np.ndarray, small_bins: np.ndarray, bins: np.ndarray) -> None:
    for i, count in enumerate(counts):
        if count >= _SMALL:
            bins[i] = min(5 + int(math.log(np.float64(count)) ** 2), LOG_BINS - 1)
        else:
            bins[i] = small_bins[np.uint64(np.int64(max(np.float32(-2), count)) + 3)] * (count == count)  # 0 for NaN


def equal_bins(counts: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Upstream's bins, 0 to 1000: equal widths over each column's range, with a missing count taken for 0."""
    values = np.where(np.isnan(counts), 0, counts).astype(np.float64)
    values += 1e-8 + 1e-5 * np.abs(values)  # scikit-learn's allowance for rounding, which upstream inherits
    columns = [
        _equal_edges(low, high).searchsorted(column, side="right")
        for column, low, high in zip(values.T, lowest, highest)
    ]
    return np.array(columns).T


@lru_cache(maxsize=256)
def _equal_edges(low: float, high: float) -> np.ndarray:
    return np.linspace(low, high, EQUAL_BINS)[1:]
