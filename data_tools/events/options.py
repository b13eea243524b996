"""The options that MovieLens and Amazon share."""

from __future__ import annotations

import argparse

from data_tools.options import add_min_count_argument, add_seed_argument, fraction, positive_integer


def add_event_options(parser: argparse.ArgumentParser, tags: str, max_tags: int, hide_users: float) -> None:
    parser.add_argument(
        "--history-length",
        type=positive_integer,
        default=50,
        metavar="N",
        help="keep the newest N events (default: 50)",
    )
    parser.add_argument(
        f"--max-{tags}",
        type=positive_integer,
        default=max_tags,
        metavar="N",
        help=f"keep the N rarest {tags} of an item (default: %(default)s)",
    )
    parser.add_argument(
        "--hide-users",
        type=fraction,
        default=hide_users,
        metavar="F",
        help="share of training rows given the unknown user's id, to prepare for new users (default: %(default)s)",
    )
    add_min_count_argument(parser, default=5)
    add_seed_argument(parser)
