"""A table's rows, with or without their labels, through a stored encoding."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Iterator, Sequence

import numpy as np

from common.data.manifest import Manifest
from common.data.schema import PADDING, Rows
from data_tools.summary import warn
from data_tools.table.columns import TOKEN_ROLES
from data_tools.table.encoder import TableEncoder
from data_tools.table.guess import ENOUGH_ROWS
from data_tools.table.reader import read_batches
from data_tools.text.bad_rows import BadRows
from data_tools.text.table import Table, open_table
from data_tools.vocabulary import UNKNOWN


def encode_raw(manifest: Manifest, encoding_dir: Path, paths: Sequence[Path]) -> Iterator[Rows]:
    encoder = TableEncoder.load(encoding_dir)
    return encode_tables(encoder, (_open(path, encoder) for path in paths))


def encode_tables(encoder: TableEncoder, tables: Iterable[Table]) -> Iterator[Rows]:
    """Warns of a column that is mostly unknown: it may be spelled otherwise than in training."""
    schema = encoder.schema
    unknown_ids = [vocabulary.offset + UNKNOWN for vocabulary in schema.vocabularies]
    for table in tables:
        unknown, filled = np.zeros((2, schema.id_width), np.int64)
        for rows in map(encoder.encode, read_batches(table, encoder.plan, BadRows(advice=""), labelled=False)):
            unknown += np.isin(rows.ids, unknown_ids).sum(axis=0)
            filled += (rows.ids != PADDING).sum(axis=0)
            yield rows
        for feature in schema.of_kind(*TOKEN_ROLES):
            count, total = (counts[schema.columns(feature)].sum() for counts in (unknown, filled))
            if count > max(ENOUGH_ROWS, total / 2):
                warn(f"{table.path}: {count / total:.0%} of the values of {feature.name} are unknown to the model.")


def _open(path: Path, encoder: TableEncoder) -> Table:
    """A separator that had to be named for training is used again, unless this file does not hold it."""
    plan = encoder.plan
    table = open_table(path, plan.separator, plan.header)
    return open_table(path, None, plan.header) if plan.separator and table.width == 1 else table
