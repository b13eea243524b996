"""How fast `mxzoo prepare` is beside `pandas.read_csv`, on one thread and on all cores, and whether its memory is flat.

    python -m benchmarks.prepare [--rows N] [--repeats R] [--raw FILE] [--only criteo|table]

Each measurement is a process of its own, start-up included. The programs take turns, so that a busy machine slows all
of them. `prepare criteo` also reads a file that is the N rows ten times over, which keeps the vocabulary the same.
`prepare table` reads the N rows as a table that it knows nothing about.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Callable

from benchmarks.harness import cpu_model
from benchmarks.processes import MXZOO, Cost, measure, median, print_costs, time_ratio
from common.base.machine import usable_cores

GROWTH = 10
LOAD = [sys.executable, "-c", "import sys, pandas; pandas.read_csv(sys.argv[1], sep='\\t', header=None)"]
FLAGS = {"criteo": [], "table": ["--label=c1"]}


def prepare(kind: str, raw: Path, folder: Path, threads: int) -> Cost:
    command = [*MXZOO, "prepare", kind, str(raw), *FLAGS[kind], f"--out={folder / 'prepared'}"]
    cost = measure(command, {"MXZOO_THREADS": str(threads)})
    shutil.rmtree(folder / "prepared")
    return cost


def compare(kind: str, raw: Path, size: str, folder: Path, repeats: int) -> Cost:
    """Returns the median cost on all cores."""
    cores = usable_cores()
    programs: list[Callable[[], Cost]] = [
        partial(prepare, kind, raw, folder, cores),
        partial(prepare, kind, raw, folder, 1),
        partial(measure, [*LOAD, str(raw)]),
    ]
    ours, one_thread, pandas = zip(*([program() for program in programs] for _ in range(repeats)))
    name = f"prepare {kind}, {size}"
    print_costs({f"{name}, all cores": ours, f"{name}, 1 thread": one_thread, f"pandas.read_csv, {size}": pandas})
    print(f"Speed against pandas: {time_ratio(pandas, ours)}.")
    print(f"Speed of {cores} threads against 1: {time_ratio(one_thread, ours)}.\n", flush=True)
    return median(ours)


def generated(rows: int, folder: Path) -> Path:
    raw = folder / f"{rows}.txt"
    measure([*MXZOO, "prepare", "synthetic", f"--rows={rows}", f"--raw-out={raw}", f"--out={folder / 'made'}"])
    shutil.rmtree(folder / "made")
    return raw


def repeated(short: Path, folder: Path) -> Path:
    long = folder / f"long{short.suffix}"
    with long.open("wb") as target:
        for _ in range(GROWTH):
            with short.open("rb") as source:
                shutil.copyfileobj(source, target)
    return long


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows to generate (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--raw", type=Path, help="use this file of Criteo's own format, plain or gzip, instead")
    parser.add_argument("--only", choices=list(FLAGS))
    args = parser.parse_args()

    print(f"{cpu_model()}. N: {args.raw or f'{args.rows:,} generated rows'}. Medians of {args.repeats} runs.\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny, short = generated(3000, folder), args.raw or generated(args.rows, folder)
        for kind in [args.only] if args.only else FLAGS:
            prepare(kind, tiny, folder, 1)  # compiles the kernels, which happens once for each installation
        if args.only != "table":
            small = prepare("criteo", short, folder, usable_cores())
            large = compare("criteo", repeated(short, folder), f"{GROWTH} N", folder, args.repeats)
            print(
                f"At N it takes {small.seconds:.2f} seconds and {small.megabytes:.0f} MB. {GROWTH} times the rows take "
                f"{large.seconds / small.seconds:.1f}x the time, {large.megabytes / small.megabytes:.2f}x the memory.\n"
            )
        if args.only != "criteo":
            compare("table", short, "N", folder, args.repeats)


if __name__ == "__main__":
    main()
