"""A uniform shuffle of more rows than fit in memory: deal them onto piles on disk, then shuffle each pile."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sized

import numpy as np

from common.data.records import allocate_rows
from common.data.schema import Rows, Schema

PILE_BYTES = 128 << 20


def shuffled(
    chunks: Iterable[tuple[str, Rows]],
    schema: Schema,
    splits: Mapping[str, Sized],
    scratch_dir: Path,
    random: np.random.RandomState,
) -> Iterator[tuple[str, Rows]]:
    fields = zip(Rows._fields, allocate_rows(schema, 0))
    record = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in fields])
    piles = {
        split: [scratch_dir / f"{split}-{pile}" for pile in range(len(rows) * record.itemsize // PILE_BYTES + 1)]
        for split, rows in splits.items()
    }
    for split, rows in chunks:
        records = np.empty(len(rows.labels), record)
        for name, values in zip(Rows._fields, rows):
            records[name] = values
        choices = random.randint(len(piles[split]), size=len(records))
        for choice in np.unique(choices):
            with piles[split][choice].open("ab") as file:
                file.write(records[choices == choice].tobytes())

    for split, paths in piles.items():
        for path in filter(Path.exists, paths):
            records = np.fromfile(path, record)
            path.unlink()
            records = records[random.permutation(len(records))]
            yield split, Rows(*(records[name] for name in Rows._fields))
