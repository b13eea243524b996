"""Raw Criteo rows, encoded as a prepared data set's were."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Iterator

import numpy as np

from common.data.manifest import Manifest
from common.data.records import apply_log_plus_3
from common.data.schema import Rows
from data_tools.criteo.encoder import OneHotEncoder
from data_tools.criteo.fitted import Fitted
from data_tools.criteo.parse import read_rows
from data_tools.text.bad_rows import BadRows
from data_tools.text.table import open_table


def encode_raw(manifest: Manifest, encoding_dir: Path, paths: list[Path]) -> Iterator[Rows]:
    encoder = OneHotEncoder(Fitted.load(encoding_dir), manifest.encoding["recipe"])
    return encode_text(encoder.encode, paths)


def encode_text(encode: Callable[[np.ndarray], Rows], paths: list[Path]) -> Iterator[Rows]:
    for table in [open_table(path) for path in paths]:
        # No row may be skipped: scores are matched to rows by their order.
        for rows, _ in read_rows(table, BadRows(advice=""), labelled=False):
            if len(rows):
                yield as_read(encode(rows))


def as_read(stored: Rows) -> Rows:
    """Rows as the record reader would give them back."""
    apply_log_plus_3(stored.dense)
    return stored
