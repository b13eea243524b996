"""A table's rows, with or without their labels, through a stored encoding."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Iterator, Sequence

from common.data.manifest import Manifest
from common.data.schema import Rows
from data_tools.table.encoder import TableEncoder
from data_tools.table.reader import read_batches
from data_tools.text.bad_rows import BadRows
from data_tools.text.table import Table, open_table


def encode_raw(manifest: Manifest, encoding_dir: Path, paths: Sequence[Path]) -> Iterator[Rows]:
    encoder = TableEncoder.load(encoding_dir)
    return encode_tables(encoder, (_open(path, encoder) for path in paths))


def encode_tables(encoder: TableEncoder, tables: Iterable[Table]) -> Iterator[Rows]:
    for table in tables:
        yield from map(encoder.encode, read_batches(table, encoder.plan, BadRows(advice=""), labelled=False))


def _open(path: Path, encoder: TableEncoder) -> Table:
    """A separator that had to be named for training is used again, unless this file does not hold it."""
    plan = encoder.plan
    table = open_table(path, plan.separator, plan.header)
    return open_table(path, None, plan.header) if plan.separator and table.width == 1 else table
