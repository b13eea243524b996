"""Rows of user, movie and, if present, rating and time, through a stored encoding."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Sequence

from common.data.manifest import Manifest
from common.data.schema import Rows
from data_tools.events.encoder import EventEncoder
from data_tools.movielens.files import read_ratings
from data_tools.text.bad_rows import BadRows


def encode_raw(manifest: Manifest, encoding_dir: Path, paths: Sequence[Path]) -> Iterator[Rows]:
    encoder = EventEncoder.load(manifest.schema, encoding_dir)
    for path in paths:
        for events in read_ratings(path, BadRows(advice=""), labelled=False):
            yield from encoder.encode_raw(events)
