"""Amazon reviews (2014 and 2018), with each user's earlier items and one sampled negative for each review.

As in the DIN paper, a user's first review is only history and the last is the test. --test-fraction splits by time.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from data_tools.events.options import add_event_options
from data_tools.options import add_skip_argument, add_split_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "raw", type=Path, nargs="+", metavar="RAW", help="review files and their meta files, or a folder of them"
    )
    add_split_arguments(parser, default_test="each user's last review")
    add_event_options(parser, tags="categories", max_tags=3, hide_users=0.0)
    add_skip_argument(parser)


def run(args: argparse.Namespace) -> None:
    from data_tools.amazon.prepare import prepare

    prepare(args)
