"""Criteo click logs (Kaggle or 1TB), one id for each field.

Reads text, gzip or Parquet. Run the same command again to continue an interrupted job.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from data_tools.options import add_skip_argument, add_split_arguments, positive_integer

KIND = "criteo"
MIN_COUNTS = {"log": 10, "reference": 1}  # by recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("raw", nargs="+", type=Path, metavar="RAW", help="files of labelled rows, in order")
    parser.add_argument(
        "--recipe",
        choices=list(MIN_COUNTS),
        default="log",
        help="log: logarithmic bins (default); reference: upstream's 1000 equal-width bins and full vocabulary",
    )
    parser.add_argument(
        "--min-count",
        type=positive_integer,
        metavar="N",
        help="a category seen fewer times in training counts as unknown (default: 10; 1 with --recipe reference)",
    )
    add_split_arguments(parser)
    add_skip_argument(parser)


def run(args: argparse.Namespace) -> None:
    from data_tools.criteo.encoder import OneHotEncoder
    from data_tools.criteo.prepare import prepare_text
    from data_tools.splits import Fractions

    prepare_text(
        args.raw,
        args.out,
        kind=KIND,
        encoding={"recipe": args.recipe, "min_count": args.min_count or MIN_COUNTS[args.recipe]},
        make_encoder=lambda fitted: OneHotEncoder(fitted, args.recipe),
        fractions=Fractions(args.test_fraction, args.valid_fraction),
        skip_bad_rows=args.skip_bad_rows,
    )
