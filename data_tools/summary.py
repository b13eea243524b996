"""Writing a data set's splits, and telling the user what came of it."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path
from typing import Iterable

import numpy as np

from common.data.schema import Rows, Schema
from common.data.writer import DatasetWriter
from data_tools.progress import Progress


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


class Summary:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._rows: dict[str, int] = defaultdict(int)
        self._positives: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(schema.labels), np.int64))

    def write(self, writer: DatasetWriter, chunks: Iterable[tuple[str, Rows]], total: int) -> None:
        """Write each chunk to the split that it names, and count its rows."""
        writer.start(self._schema)
        with Progress("Writing", total) as progress:
            for split, rows in chunks:
                writer.write(split, rows)
                self._rows[split] += len(rows.labels)
                self._positives[split] += np.count_nonzero(rows.labels, axis=0)
                progress.advance(len(rows.labels))

    def show(self, out: Path, notes: Iterable[str], one_class_advice: str = "") -> None:
        schema, lines = self._schema, [f"Prepared {out}:"]
        for split, rows in self._rows.items():
            positives = dict(zip(schema.labels, self._positives[split]))
            shares = ", ".join(f"{label} {count / rows:.1%}" for label, count in positives.items())
            lines.append(f"  {split:<5} {rows:>12,} rows; positive: {shares}")
            for label in (label for label, count in positives.items() if count in (0, rows)):
                warn(f"{label} has one class in the {split} split, so AUC is undefined. {one_class_advice}".rstrip())
        lines.append(f"  a row: {schema.dense_width} floats, and {schema.id_width} ids out of {schema.id_count:,}")
        print("\n".join([*lines, *filter(None, notes)]))
