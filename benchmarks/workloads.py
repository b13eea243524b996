"""Generated data sets of Criteo's shape, with Zipf-distributed ids."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Sequence

import numpy as np

from common.data.manifest import LOG_PLUS_3
from common.data.schema import Feature, Rows, Schema, Vocabulary
from common.data.upstream import BAG_SIZES, KAGGLE_SIZES, MULTI_HOT_SIZES
from common.data.writer import DatasetWriter

ZIPF_EXPONENT = 1.2
KAGGLE_SLOTS = (1001,) * 13 + tuple(KAGGLE_SIZES[-26:])
MULTI_HOT_CAP = 200_000  # rows a field, so that stock variables fit beside ours
_CHUNK = 1 << 15
_SCATTER = 2_654_435_761  # a prime: spreads the popular ids over their vocabulary


def zipf(random: np.random.RandomState, size: int, count: int) -> np.ndarray:
    power = 1 - ZIPF_EXPONENT
    ranks = (1 + random.random_sample(count) * ((size + 1) ** power - 1)) ** (1 / power)
    return (ranks.astype(np.int64) - 1) * _SCATTER % size


def scaled_slots(keys: int) -> list[int]:
    """Kaggle's slots, with the large ones resized to give about this many keys in all."""
    small = sum(size for size in KAGGLE_SLOTS if size < 10**6)
    factor = (keys - small) / (sum(KAGGLE_SLOTS) - small)
    return [size if size < 10**6 else int(size * factor) for size in KAGGLE_SLOTS]


def one_hot(out: Path, rows: int, slots: Sequence[int] = KAGGLE_SLOTS, draw: Callable[..., np.ndarray] = zipf) -> Path:
    return _write(out, rows, slots, [1] * len(slots), 0, draw)


def multi_hot(out: Path, rows: int) -> Path:
    """As in MLPerf, a bag is its id and others that are a fixed, uniform function of it."""
    return _write(out, rows, [min(size, MULTI_HOT_CAP) for size in MULTI_HOT_SIZES], BAG_SIZES, 13, zipf)


def _labels(random: np.random.RandomState, ids: np.ndarray) -> np.ndarray:
    """Each id has a weight. On pure noise a model would switch its units off, and so make its steps cheaper."""
    logits = np.sin(ids).sum(axis=1, keepdims=True) * np.sqrt(2 / ids.shape[1])
    return (random.logistic(size=logits.shape) < logits - 1).astype(np.float32)


def _write(
    out: Path, rows: int, sizes: Sequence[int], bags: Sequence[int], numeric: int, draw: Callable[..., np.ndarray]
) -> Path:
    offsets = np.cumsum([0, *sizes]).tolist()
    vocabularies = tuple(Vocabulary(f"C{n}", offsets[n], size) for n, size in enumerate(sizes))
    features = [Feature(f"I{n}", "numeric") for n in range(numeric)]
    features += [
        Feature(v.name, "multi" if bag > 1 else "categorical", bag, vocabulary=v.name)
        for v, bag in zip(vocabularies, bags)
    ]
    random = np.random.RandomState(0)
    companions = [random.randint(size, size=(size, bag - 1)) for size, bag in zip(sizes, bags)]
    with DatasetWriter(out, kind="benchmark") as writer:
        writer.start(Schema(tuple(features), vocabularies), LOG_PLUS_3 if numeric else None)
        for split, count in [("train", min(_CHUNK, rows - start)) for start in range(0, rows, _CHUNK)] + [
            ("test", 1024)
        ]:
            first = [draw(random, size, count) for size in sizes]
            ids = np.hstack([np.c_[ids, table[ids]] + offset for ids, table, offset in zip(first, companions, offsets)])
            labels = _labels(random, np.stack(first, axis=1) + offsets[:-1])
            dense = random.poisson(5, (count, numeric)).astype(np.float32)
            writer.write(split, Rows(labels, dense, ids, np.zeros(count, np.int64)))
        writer.commit({}, generated=True)
    return out
