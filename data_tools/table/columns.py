"""What each column of a table is for, and how its cells are read."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_tools.values import NO_VALUE, token

TOKEN_ROLES = ("categorical", "multi", "sequence")

_BRACKETED = r"(?s)^(?:\[(.*)\]|\{(.*)\}|\((.*,.*|)\))$"
_USUAL_PAIRS = "1/0 1/-1 true/false t/f yes/no y/n positive/negative pos/neg on/off >50k/<=50k 是/否 ja/nein oui/non"
USUAL_POSITIVE, USUAL_NEGATIVE = (sorted({pair.split("/")[side] for pair in _USUAL_PAIRS.split()}) for side in (0, 1))


@dataclass
class Column:
    name: str
    role: str  # label, ignore, or a kind of feature: numeric, vector, categorical, multi, sequence
    reason: str = ""  # shown beside the role
    decimal: str = "."
    separator: str = "|"  # between the values of a list; " " stands for any white space
    size: int = 1  # of a vector
    vocabulary: str | None = None  # the column whose vocabulary this one shares
    target: str | None = None  # of a sequence: the column that it is the history of
    history: str | None = None  # of a sequence: the first column that describes the same events
    positive: list[str] | None = None  # of a label
    negative: list[str] | None = None  # of a label; None means every other value

    def label(self, text: str) -> float | None:
        value = label_token(text)
        if value in (self.positive or ()):
            return 1.0
        return 0.0 if value and (self.negative is None or value in self.negative) else None


@dataclass
class Plan:
    """How to read a table. Without a header, `columns` is also the order of the fields."""

    columns: list[Column]
    labels: list[str]  # in the order of the model's outputs
    group: str | None = None
    header: bool = True
    separator: str | None = None  # only if the user named it
    keep_case: bool = False

    def of_role(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]


def label_token(text: str) -> str:
    return token(re.sub(r"^\+(?=\d)|\s+|\.$|(?<=\d),0{1,2}$", "", text))


class Lists(NamedTuple):
    """A column with any number of values in each cell. Row i has `lengths[i]` of the `values`, in order."""

    values: pa.Array
    lengths: np.ndarray

    @classmethod
    def single(cls, cells: pa.Array) -> Lists:
        return cls(cells, np.ones(len(cells), np.int64))

    @classmethod
    def split(cls, cells: pa.Array, separator: str) -> Lists:
        """Reads `a|b` and `['a', 'b']` alike. `|` always separates, since Parquet's lists arrive joined with it."""
        bracketed = pc.match_substring_regex(cells, _BRACKETED)
        bare = pc.if_else(bracketed, _without_brackets(cells), cells) if pc.any(bracketed).as_py() else cells
        empty = pc.is_in(pc.utf8_lower(bare), value_set=pa.array(sorted(NO_VALUE | {"na", "none"})))
        pattern = r"\s*\|\s*|\s+" if separator == " " else rf"\||{re.escape(separator)}"
        lists = pc.split_pattern_regex(pc.if_else(empty, pa.scalar(None, pa.string()), bare), pattern)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
        return cls(pc.utf8_trim(pc.list_flatten(lists), " \t\n'\""), lengths)

    def take(self, rows: np.ndarray) -> Lists:
        """The rows where a mask is true."""
        return Lists(self.values.filter(pa.array(np.repeat(rows, self.lengths))), self.lengths[rows])

    def tokens(self, keep_case: bool) -> tuple[list[str], np.ndarray]:
        """The tokens of the distinct values, and for each value the place of its token."""
        encoded = self.values.dictionary_encode()
        return [token(text, keep_case) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def _without_brackets(cells: pa.Array) -> pa.Array:
    """Lists as Python, JSON, NumPy and SQL print them, with bars between their values."""
    inner = pc.utf8_trim(pc.replace_substring_regex(cells, _BRACKETED, r"\1\2\3"), " \n,")
    by_quotes = pc.replace_substring_regex(inner, r"""['"](,\s*|\s+)['"]""", "|")
    only_numbers = pc.match_substring_regex(inner, r"^[-+.\deE\s]*$")
    unquoted = pc.if_else(
        only_numbers, pc.replace_substring_regex(inner, r"\s+", "|"), pc.replace_substring(inner, ",", "|")
    )
    return pc.if_else(pc.match_substring_regex(inner, r"""^['"]"""), by_quotes, unquoted)
