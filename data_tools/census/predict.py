"""Census rows, of 42 fields or of the 40 without the labels, through a stored encoding."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Sequence

from common.data.manifest import Manifest
from common.data.schema import Rows
from data_tools.census.fields import open_census
from data_tools.table.encoder import TableEncoder
from data_tools.table.predict import encode_tables


def encode_raw(manifest: Manifest, encoding_dir: Path, paths: Sequence[Path]) -> Iterator[Rows]:
    return encode_tables(TableEncoder.load(encoding_dir), map(open_census, paths))
