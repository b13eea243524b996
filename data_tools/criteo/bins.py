"""Counts to bin numbers."""

from __future__ import annotations

import numpy as np

LOG_BINS = 512  # enough for any 32-bit count
EQUAL_BINS = 1001


def log_bins(counts: np.ndarray) -> np.ndarray:
    """Bin 0 for a missing count; 1 for -2 and less; 2 to 5 for -1 to 2; above that, 5 + floor(ln(x)^2).

    Nothing is fitted, so a count has the same bin in every file.
    """
    large = np.log(np.fmax(counts, 1), dtype=np.float64) ** 2
    small = np.fmax(np.clip(counts, -2, 2) + 3, 0)  # fmax turns NaN into 0
    return np.minimum(large, LOG_BINS - 6).astype(np.int64) + small.astype(np.int64)


def equal_bins(counts: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Upstream's bins, 0 to 1000: equal widths over each column's range, with a missing count taken for 0."""
    values = np.where(np.isnan(counts), 0, counts).astype(np.float64)
    values += 1e-8 + 1e-5 * np.abs(values)  # scikit-learn's allowance for rounding, which upstream inherits
    columns = [
        np.searchsorted(np.linspace(low, high, EQUAL_BINS)[1:], column, side="right")
        for column, low, high in zip(values.T, lowest, highest)
    ]
    return np.stack(columns, axis=1)
