"""Items that a user never reviewed."""

from __future__ import annotations

import numpy as np

from data_tools.events.encoder import Events


def with_negatives(positives: Events, reviews: Events, pool: np.ndarray, random: np.random.RandomState) -> Events:
    """Follow each positive with an item drawn uniformly from those of the sorted pool that its user never reviewed.

    A user who reviewed the whole pool gets none. The draw is exact, with no retries: if the user's items stand at
    places p[0] < p[1] < ... of the pool, free item r stands at r + (the number of j with p[j] - j <= r).
    """
    size = len(pool)
    reviews = reviews.take(np.isin(reviews.items, pool))
    taken = np.unique(reviews.users.astype(np.int64) * size + np.searchsorted(pool, reviews.items))
    place_in_user = np.arange(len(taken)) - np.searchsorted(taken, taken // size * size)

    base = positives.users.astype(np.int64) * size
    first = np.searchsorted(taken, base)
    free = size - (np.searchsorted(taken, base + size) - first)
    draws = (random.random_sample(len(base)) * free).astype(np.int64)
    places = draws + np.searchsorted(taken - place_in_user, base + draws, side="right") - first

    pairs = positives.take(np.repeat(np.arange(len(base)), 2))
    pairs.items[1::2] = pool.take(places, mode="clip")
    pairs.labels[1::2] = False
    return pairs.take(pairs.labels | np.repeat(free > 0, 2))
