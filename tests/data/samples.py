"""Small data sets whose rows can be told apart: the first id of a row is its number."""

import numpy as np

from common.data.dataset import open_dataset
from common.data.schema import PADDING, Feature, Rows, Schema, Vocabulary
from common.data.writer import DatasetWriter

VOCABULARIES = (Vocabulary("item", 0, 1 << 62),)
PLAIN = Schema(
    (
        Feature("price", "numeric"),
        Feature("position", "vector", size=2),
        *(Feature(name, "categorical", vocabulary="item") for name in ("number", "seen", "bought")),
    ),
    VOCABULARIES,
)
PADDED = Schema(
    (Feature("number", "categorical", vocabulary="item"), Feature("history", "sequence", length=4, vocabulary="item")),
    VOCABULARIES,
    labels=("click", "buy"),
    group="user",
)


def make_rows(schema, count, seed=0):
    random = np.random.RandomState(seed)
    shape = (count, schema.id_width)
    ids = random.randint(0, 1 << 62, shape) >> random.randint(0, 63, shape)  # varints of every length
    if schema.of_kind("sequence"):
        ids[random.rand(*shape) < 0.5] = PADDING
    ids[:, 0] = np.arange(count)
    return Rows(
        random.randint(0, 2, (count, len(schema.labels))).astype(np.float32),
        random.randn(count, schema.dense_width).astype(np.float32),
        ids,
        random.randint(-(1 << 63), (1 << 63) - 1, count) if schema.group else np.zeros(count, np.int64),
    )


def take(rows, index):
    return Rows(*(values[index] for values in rows[:4]))


def write_dataset(path, schema, rows, dense_transform=None, encoding=None, **options):
    with DatasetWriter(path, kind="sample", **options) as writer:
        writer.start(schema, dense_transform)
        writer.write("train", rows)
        writer.write("test", take(rows, slice(3)))
        writer.commit(encoding or {})
    return open_dataset(path)


def read_all(split):
    return split.read(0, split.rows)


def assert_rows_equal(actual, expected):
    for name, found, wanted in zip(Rows._fields, actual, expected):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
        np.testing.assert_array_equal(found, wanted, name)
