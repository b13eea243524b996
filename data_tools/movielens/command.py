"""MovieLens ratings (100k, 1m, 10m, 20m, latest), split by time, with each user's liked and disliked movies.

The label is a rating of 4 or more. The movie, user and genome files are looked for beside the ratings.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from data_tools.events.options import add_event_options
from data_tools.options import add_skip_argument, add_split_arguments, positive_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("raw", type=Path, metavar="RAW", help="the unpacked folder, or its ratings file")
    add_split_arguments(parser)
    add_event_options(parser, tags="genres", max_tags=4, hide_users=0.5)
    parser.add_argument("--genome", action="store_true", help="add the movie's tag genome (20m and later) as a vector")
    parser.add_argument(
        "--genome-components", type=positive_integer, metavar="N", help="add only the genome's N principal components"
    )
    add_skip_argument(parser)


def run(args: argparse.Namespace) -> None:
    from data_tools.movielens.prepare import prepare

    prepare(args)
