"""Raw rows as Criteo's own text: tabs, no header, and an empty field for a missing value."""

from __future__ import annotations

from typing import BinaryIO, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.csv

from data_tools.criteo.rows import CATEGORY_NAMES, COUNT_NAMES

_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")


def write_text(chunks: Iterable[np.ndarray], file: BinaryIO) -> None:
    for rows in chunks:
        columns = [pa.array(rows["label"].astype(np.int8))]
        columns += [pa.array(np.nan_to_num(x).astype(np.int64), mask=np.isnan(x)) for x in rows["counts"].T]
        for column, tokens in enumerate(rows["tokens"].T):
            digits = np.frombuffer(tokens.astype(">u4").tobytes().hex().encode(), "S8")
            columns.append(pa.array(digits, pa.string(), mask=rows["missing"] & (1 << column) != 0))
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(columns, ["label", *COUNT_NAMES, *CATEGORY_NAMES]), text, _OPTIONS)
        file.write(text.getvalue())
