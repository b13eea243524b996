"""Ids for tokens, and the one id space in which all of a data set's vocabularies lie."""

from __future__ import annotations

from typing import Iterable, Mapping

import numpy as np

from common.data.schema import Feature, Schema, Vocabulary

MISSING = 0  # no value was given
UNKNOWN = 1  # too rare in the training rows, or absent from them
RESERVED = 2


class TokenIds:
    """Numbers tokens from RESERVED, in the order given."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._ids = {token: number for number, token in enumerate(tokens, RESERVED)}

    @classmethod
    def fit(cls, counts: Mapping[str, int], min_count: int) -> TokenIds:
        """Keep the tokens seen `min_count` times, commonest first. The others train the UNKNOWN id."""
        kept = sorted(token for token, count in counts.items() if token and count >= min_count)
        return cls(sorted(kept, key=counts.__getitem__, reverse=True))

    @property
    def tokens(self) -> list[str]:
        return list(self._ids)

    @property
    def size(self) -> int:
        return RESERVED + len(self._ids)

    def ids(self, tokens: Iterable[str]) -> np.ndarray:
        return np.array([self._ids.get(token, UNKNOWN) if token else MISSING for token in tokens], np.int64)


class SchemaBuilder:
    """Collects features, and lays their vocabularies end to end."""

    def __init__(self) -> None:
        self.features: list[Feature] = []
        self._vocabularies: dict[str, Vocabulary] = {}

    def add(self, feature: Feature, vocabulary_size: int = 0) -> int:
        """Returns the offset of the feature's ids. A vocabulary is placed when it is first named."""
        self.features.append(feature)
        name = feature.vocabulary
        if name is None:
            return 0
        if name not in self._vocabularies:
            offset = sum(vocabulary.size for vocabulary in self._vocabularies.values())
            self._vocabularies[name] = Vocabulary(name, offset, vocabulary_size)
        return self._vocabularies[name].offset

    def schema(self, labels: tuple[str, ...], group: str | None) -> Schema:
        return Schema(tuple(self.features), tuple(self._vocabularies.values()), labels, group)


def bin_feature(name: str) -> Feature:
    """The bucketed twin of a numeric feature."""
    return Feature(f"{name}_bin", "bin", vocabulary=f"{name}_bin")
