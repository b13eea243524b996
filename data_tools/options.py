"""Command-line options that several data sets share."""

from __future__ import annotations

import argparse

from data_tools.criteo.options import positive_integer


def seed(text: str) -> int:
    if not 0 <= int(text) < 1 << 32:
        raise argparse.ArgumentTypeError(f"must be from 0 to {(1 << 32) - 1}, not {text}")
    return int(text)


def add_seed_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="of every random choice (default: 0)")


def add_min_count_argument(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--min-count",
        type=positive_integer,
        default=default,
        metavar="N",
        help="a value seen fewer times in training counts as unknown (default: %(default)s)",
    )
