"""How fast `mxzoo prepare criteo` is beside `pandas.read_csv`, and how its time and memory grow with the rows.

    python -m benchmarks.prepare [--rows N] [--repeats R] [--raw FILE]

Each measurement is a process of its own, start-up included. The two programs take turns, so that a busy machine slows
both. The longer file is the shorter one ten times over, which keeps the vocabulary the same.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

GROWTH = 10
PREPARE = [sys.executable, "-m", "data_tools.cli"]
LOAD = [sys.executable, "-c", "import sys, pandas; pandas.read_csv(sys.argv[1], sep='\\t', header=None)"]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(command: list[str]) -> Cost:
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)  # this child's own peak memory
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode(errors='replace')}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def prepare(raw: Path, folder: Path) -> Cost:
    cost = measure([*PREPARE, "criteo", str(raw), "--out", str(folder / "prepared")])
    shutil.rmtree(folder / "prepared")
    return cost


def report(name: str, costs: list[Cost]) -> Cost:
    median = Cost(*map(statistics.median, zip(*costs)))
    print(f"| {name} | {median.seconds:.2f} | {median.cpu_seconds:.2f} | {median.megabytes:.0f} |")
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows to generate (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--raw", type=Path, help="use this file of Criteo's own format, plain or gzip, instead")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        short = args.raw or folder / "short.txt"
        if not args.raw:
            measure([*PREPARE, "synthetic", f"--rows={args.rows}", f"--raw-out={short}", f"--out={folder / 'made'}"])
        long = folder / f"long{short.suffix}"
        with long.open("wb") as target:
            for _ in range(GROWTH):
                with short.open("rb") as source:
                    shutil.copyfileobj(source, target)
        prepare(short, folder)  # compiles the kernels, which happens once for each installation
        rounds = [
            [cost for raw in (short, long) for cost in (prepare(raw, folder), measure([*LOAD, str(raw)]))]
            for _ in range(args.repeats)
        ]

    print(f"N: {args.raw or f'{args.rows:,} generated rows'}. Medians of {args.repeats} runs.\n")
    print("| | seconds | CPU seconds | peak MB |\n|---|---|---|---|")
    sizes = ("N", f"{GROWTH} N")
    names = [f"{program}, {size}" for size in sizes for program in ("prepare criteo", "pandas.read_csv")]
    small, _, large, _ = (report(name, list(costs)) for name, costs in zip(names, zip(*rounds)))
    print()
    for size, ours in zip(sizes, (0, 2)):
        ratios = sorted(costs[ours + 1].seconds / costs[ours].seconds for costs in rounds)
        print(
            f"Speed against pandas at {size}: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})."
        )
    print(
        f"At {GROWTH} times the rows: {large.seconds / small.seconds:.1f}x the time, "
        f"{large.megabytes / small.megabytes:.2f}x the memory."
    )


if __name__ == "__main__":
    main()
