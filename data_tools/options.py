"""Command-line options that several data sets share."""

from __future__ import annotations

import argparse

DEFAULT_TEST_FRACTION = 0.1


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and less than 1, not {text}")
    return float(text)


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 1 << 32:
        raise argparse.ArgumentTypeError(f"must be from 0 to {(1 << 32) - 1}, not {text}")
    return int(text)


def add_split_arguments(parser: argparse.ArgumentParser, default_test: str = str(DEFAULT_TEST_FRACTION)) -> None:
    parser.add_argument(
        "--test-fraction",
        type=fraction,
        metavar="F",
        help=f"share of the rows, at the end, to test on (default: {default_test})",
    )
    parser.add_argument(
        "--valid-fraction",
        type=fraction,
        default=0.0,
        metavar="F",
        help="share of the rows, just before those, to validate on (default: none)",
    )


def add_skip_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-bad-rows", action="store_true", help="leave out malformed rows, and report them")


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
