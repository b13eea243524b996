"""Raw rows to the rows that are stored: 13 counts as they are, then 13 bin ids and 26 category ids."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from common.data.schema import Feature, Rows, Schema, Vocabulary
from data_tools.criteo.bins import EQUAL_BINS, LOG_BINS, equal_bins, log_bins
from data_tools.criteo.fitted import Fitted
from data_tools.criteo.rows import CATEGORY_NAMES, COUNT_NAMES, NUM_COUNTS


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
        bins = [Feature(f"{name}_bin", "bin", vocabulary=f"{name}_bin") for name in COUNT_NAMES]
        categories = [Feature(name, "categorical", vocabulary=name) for name in CATEGORY_NAMES]
        sizes = [EQUAL_BINS if self._reference else LOG_BINS] * NUM_COUNTS + fitted.sizes.tolist()
        self.schema = criteo_schema(bins + categories, sizes)
        self._offsets = np.array([vocabulary.offset for vocabulary in self.schema.vocabularies])

    def encode(self, raw: np.ndarray) -> Rows:
        fitted, counts = self._fitted, raw["counts"].copy()
        ids = np.empty((len(raw), len(self._offsets)), np.int64)
        ids[:, :NUM_COUNTS] = equal_bins(counts, fitted.lowest, fitted.highest) if self._reference else log_bins(counts)
        ids[:, NUM_COUNTS:] = fitted.category_ids(raw)
        ids += self._offsets
        return stored_rows(raw, ids)
