"""Raw rows to the rows that are stored: 13 counts as they are, then 13 bin ids and 26 category ids."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from common.base.jit import kernel
from common.data.schema import Feature, Rows, Schema, Vocabulary
from data_tools.criteo.bins import EQUAL_BINS, LOG_BINS, equal_bins, log_bins
from data_tools.criteo.fitted import Fitted
from data_tools.criteo.rows import CATEGORY_NAMES, COUNT_NAMES, NUM_CATEGORIES, NUM_COUNTS
from data_tools.vocabulary import extend_schema, listed_ids


def criteo_schema(id_features: Sequence[Feature], sizes: Sequence[int]) -> Schema:
    """The 13 counts, then id features whose vocabularies lie end to end."""
    offsets = np.cumsum([0, *sizes]).tolist()
    return Schema(
        features=(*(Feature(name, "numeric") for name in COUNT_NAMES), *id_features),
        vocabularies=tuple(Vocabulary(f.name, offset, size) for f, offset, size in zip(id_features, offsets, sizes)),
    )


def stored_rows(raw: np.ndarray, ids: np.ndarray) -> Rows:
    counts = raw["counts"].copy()
    counts.view(np.int32)[:] *= ~np.isnan(counts)  # 0 for NaN, without a branch for each value
    return Rows(raw["label"].reshape(-1, 1).copy(), counts, ids, np.zeros(len(raw), np.int64))


class OneHotEncoder:
    def __init__(self, fitted: Fitted, recipe: str) -> None:
        self._fitted, self._reference = fitted, recipe == "reference"
        self._first_sizes = fitted.sizes - np.sum([[0] * NUM_CATEGORIES, *fitted.added], axis=0)
        bins = [Feature(f"{name}_bin", "bin", vocabulary=f"{name}_bin") for name in COUNT_NAMES]
        categories = [Feature(name, "categorical", vocabulary=name) for name in CATEGORY_NAMES]
        sizes = [EQUAL_BINS if self._reference else LOG_BINS] * NUM_COUNTS + self._first_sizes.tolist()
        first = criteo_schema(bins + categories, sizes)
        self.schema = extend_schema(first, (pair for counts in fitted.added for pair in zip(CATEGORY_NAMES, counts)))
        self._offsets = np.array([vocabulary.offset for vocabulary in first.vocabularies])
        if fitted.added:  # a column's ids are then no longer in one stretch, so they are looked up
            self._ids = np.concatenate([self.column_ids(column) for column in range(NUM_CATEGORIES)])
            self._starts = np.cumsum(fitted.sizes) - fitted.sizes

    def column_ids(self, column: int) -> np.ndarray:
        """The ids of a category's tokens, then those of missing and unknown."""
        ids, end = listed_ids(self.schema, CATEGORY_NAMES[column]), self._first_sizes[column]
        return np.concatenate([ids[: end - 2], ids[end:], ids[end - 2 : end]])

    def encode(self, raw: np.ndarray) -> Rows:
        fitted, counts = self._fitted, raw["counts"].copy()
        bins = equal_bins(counts, fitted.lowest, fitted.highest) if self._reference else log_bins(counts)
        numbers = fitted.category_ids(raw)
        ids = np.empty((len(raw), len(self._offsets)), np.int64)
        _place(np.ascontiguousarray(bins, np.int64), numbers, self._offsets, ids)
        if fitted.added:
            ids[:, NUM_COUNTS:] = self._ids[numbers + self._starts]
        return stored_rows(raw, ids)


@kernel
def _place(bins: np.ndarray, numbers: np.ndarray, offsets: np.ndarray, ids: np.ndarray) -> None:
    """NumPy is slow on rows this short."""
    for row in range(len(ids)):
        for j in range(NUM_COUNTS):
            ids[row, j] = offsets[j] + bins[row, j]
        for j in range(NUM_CATEGORIES):
            ids[row, NUM_COUNTS + j] = offsets[NUM_COUNTS + j] + numbers[row, j]
