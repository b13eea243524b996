"""Finds columns that give the label away, as one does that was filled in after the click."""

from __future__ import annotations

from typing import Iterable, Iterator

import numpy as np

from common.base.console import warn
from common.data.schema import Rows
from data_tools.table.encoder import TableEncoder
from data_tools.text.bad_rows import quoted

SAMPLE_ROWS = 100_000
SAMPLE_VALUES = 4_000_000
FEW_VALUES = 12  # an id with more may determine the label only because each value has few rows
ENOUGH_ROWS = 10  # of the rarer class
ERRORS_ALLOWED = 0.02  # as a share of the rarer class


class LabelCopies:
    """Keeps a random sample of the training rows as they pass, since a file's first rows may be all of one class."""

    def __init__(self, encoder: TableEncoder, training_rows: int) -> None:
        schema = encoder.schema
        self._encoder = encoder
        self._numbers, self._ids = schema.of_kind("numeric"), schema.of_kind("categorical", "bin")
        self._places = [[encoder.starts[feature.name] for feature in kind] for kind in (self._numbers, self._ids)]
        rows = min(SAMPLE_ROWS, SAMPLE_VALUES / max(1, len(self._numbers) + len(self._ids)))
        self._share, self._random = rows / training_rows, np.random.RandomState(0)
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def watch(self, chunks: Iterable[tuple[str, Rows]]) -> Iterator[tuple[str, Rows]]:
        for split, rows in chunks:
            if split == "train":
                chosen = self._random.random_sample(len(rows.labels)) < self._share
                numbers, ids = rows.dense[chosen][:, self._places[0]], rows.ids[chosen][:, self._places[1]]
                self._parts.append((rows.labels[chosen], numbers, ids))
            yield split, rows

    def warn(self) -> None:
        labels, numbers, ids = map(np.concatenate, zip(*self._parts))
        for name, label in zip(self._encoder.plan.labels, labels.T):
            if self._encoder.targets:
                copies = [feature for feature, values in zip(self._numbers, numbers.T) if _ranks_alike(values, label)]
                copies += [feature for feature, values in zip(self._ids, ids.T) if _fixes_number(values, label)]
            elif min(label.sum(), len(label) - label.sum()) >= ENOUGH_ROWS:
                copies = [feature for feature, values in zip(self._numbers, numbers.T) if _separates(values, label)]
                copies += [feature for feature, values in zip(self._ids, ids.T) if _fixes_class(values, label)]
            else:
                continue
            for column in dict.fromkeys(self._encoder.column_of(feature.name) for feature in copies):
                warn(
                    f"column {quoted(column)} gives away {quoted(name)} in nearly every training row. "
                    f"If it is known only after the event, leave it out: --ignore {column}."
                )


def _errors_allowed(label: np.ndarray) -> float:
    return ERRORS_ALLOWED * min(label.sum(), len(label) - label.sum())


def _by_value(values: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each distinct value, in rising order, its rows and the sum of their labels."""
    places = np.unique(values, return_inverse=True)[1]
    return np.bincount(places), np.bincount(places, label)


def _separates(values: np.ndarray, label: np.ndarray) -> bool:
    """Whether a threshold parts the classes."""
    rows, positives = _by_value(values, label)
    errors = np.cumsum(positives) + (rows - positives).sum() - np.cumsum(rows - positives)
    return min(errors.min(), len(label) - errors.max()) <= _errors_allowed(label)


def _fixes_class(ids: np.ndarray, label: np.ndarray) -> bool:
    """Whether a few values tell the class, or one does by its presence alone, as a missing order number does."""
    rows, positives = _by_value(ids, label)
    if len(rows) > FEW_VALUES:
        rows, positives = (np.array([counts[0], counts[1:].sum()]) for counts in (rows, positives))
    return np.minimum(positives, rows - positives).sum() <= _errors_allowed(label)


def _ranks_alike(values: np.ndarray, target: np.ndarray) -> bool:
    if len(target) < 2 * ENOUGH_ROWS or not np.ptp(values) or not np.ptp(target):
        return False
    ranks = [
        np.searchsorted(np.sort(column), column) + np.searchsorted(np.sort(column), column, "right")
        for column in (values, target)
    ]
    return abs(np.corrcoef(ranks)[0, 1]) > 0.999


def _fixes_number(ids: np.ndarray, target: np.ndarray) -> bool:
    target = target - target.mean(dtype=np.float64)
    rows, sums = _by_value(ids, target)
    explained = np.sum(sums**2 / rows)
    return len(rows) <= min(FEW_VALUES, len(target) / ENOUGH_ROWS) and explained > 0.999 * np.sum(target**2) > 0
