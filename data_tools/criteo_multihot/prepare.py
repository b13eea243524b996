"""A multi-hot data set, from MLPerf's arrays or from raw day files."""

from __future__ import annotations

import re
import time
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Sequence

from common.data.manifest import LOG_PLUS_3
from common.data.writer import DatasetWriter
from data_tools.criteo.prepare import identify, prepare_text
from data_tools.criteo_multihot.bags import SCHEMA, MultiHotEncoder
from data_tools.criteo_multihot.mlperf import open_days, read_days
from data_tools.splits import Fractions, describe, write_splits

KIND = "criteo-multihot"
FROM_ARRAYS, FROM_TEXT = "mlperf", "text"


def from_arrays(paths: Sequence[Path], out: Path, fractions: Fractions) -> None:
    started = time.monotonic()
    fractions.check()
    days = open_days(paths)
    splits = fractions.cut(list(accumulate(day.rows for day in days)))
    job = {"inputs": identify([path for day in days for path in day.paths]), "options": list(fractions)}
    with DatasetWriter(out, kind=KIND, job=job) as writer:
        writer.start(SCHEMA, dense_transform=LOG_PLUS_3)
        write_splits(writer, splits, partial(read_days, days))
        manifest = writer.commit({"source": FROM_ARRAYS})
    print(f"Prepared {out} in {time.monotonic() - started:.1f} s: {describe(manifest)}.")


def from_text(paths: Sequence[Path], out: Path, fractions: Fractions, min_count: int, skip_bad_rows: bool) -> None:
    prepare_text(
        _in_day_order(paths),
        out,
        kind=KIND,
        encoding={"source": FROM_TEXT, "min_count": min_count},
        make_encoder=MultiHotEncoder,
        fractions=fractions,
        skip_bad_rows=skip_bad_rows,
        files_are_days=True,
    )


def _in_day_order(paths: Sequence[Path]) -> Sequence[Path]:
    """A shell expands `day_*` with day_9 last, which would make it the test split."""
    matches = {path: re.fullmatch(r"day_([0-9]+)(\..*)?", path.name) for path in paths}
    numbers = {path: int(match[1]) for path, match in matches.items() if match}
    return sorted(paths, key=numbers.__getitem__) if len(numbers) == len(matches) else paths
