"""Wide & Deep at batch 4096 over the Kaggle vocabulary, reading from files: mxzoo beside its peers.

    python -m benchmarks.training [--tf1 PYTHON] [--tf2 PYTHON] [--fbgemm PYTHON] [--tfra PYTHON]

Each option is the interpreter of an environment that has that stack or peer. With none, it times this one.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.harness import Contender, race, time_ratio
from common.data.dataset import open_dataset

BATCH = 4096
WARM_UP, STEPS = 10, 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("tf1", "tf2", "fbgemm", "tfra"):
        parser.add_argument(f"--{name}", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the result")
    args = parser.parse_args()
    stacks = {name: python for name, python in (("TF 1.15", args.tf1), ("TF 2", args.tf2)) if python}
    stacks = stacks or {"TF 1.15" if sys.version_info < (3, 8) else "TF 2": sys.executable}

    with tempfile.TemporaryDirectory() as folder:
        rows = BATCH * (WARM_UP + STEPS * args.rounds)  # no row comes twice, so new keys keep arriving
        data = workloads.one_hot(Path(folder, "data"), rows)
        ours, theirs = {"model": "wide_deep", "data": data}, {"data": data, "batch_size": BATCH}
        field = {}
        for stack, python in stacks.items():
            field[f"mxzoo, {stack}"] = Contender("zoo:training", ours, python)
            for optimizer in ("adagrad", "lazy_adam") if stack == "TF 1.15" else ("adagrad",):
                field[f"stock {optimizer}, {stack}"] = Contender(
                    "stock:wide_deep", {**theirs, "optimizer": optimizer}, python
                )
            field[f"matrix products, {stack}"] = Contender("zoo:matrix_products", ours, python)
        peers = {}
        if args.fbgemm:
            np.save(Path(folder, "ids.npy"), open_dataset(data).split("train").read(0, rows).ids)
            options = {"ids_file": Path(folder, "ids.npy"), "slots": workloads.KAGGLE_SLOTS, "batch_size": BATCH}
            peers["FBGEMM"] = Contender("fbgemm:wide_deep", options, args.fbgemm)
        if args.tfra:
            peers["TFRA"] = Contender("stock:wide_deep_tfra", theirs, args.tfra)
        race({**field, **peers}, WARM_UP, STEPS, args.rounds)

    for stack in stacks:
        mxzoo = field[f"mxzoo, {stack}"]
        stock = [contender for name, contender in field.items() if name.startswith("stock") and name.endswith(stack)]
        print(f"{stack}: {BATCH * 1000 / mxzoo.milliseconds:,.0f} samples/s")
        print(f"  speed against the fastest stock: {time_ratio(min(stock, key=lambda c: c.milliseconds), mxzoo)}")
        print(f"  memory against the leanest stock: {mxzoo.peak_megabytes / min(c.peak_megabytes for c in stock):.2f}x")
        print(f"  time against the matrix products: {time_ratio(mxzoo, field[f'matrix products, {stack}'])}")
        for name, peer in peers.items():
            print(f"  speed against {name}: {time_ratio(peer, mxzoo)}")
    if args.chart:
        _draw({**field, **peers}, args.chart)


def _draw(contenders: dict[str, Contender], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    times = dict(sorted(((name, c.milliseconds) for name, c in contenders.items()), key=lambda pair: -pair[1]))
    axes = Figure(figsize=(7, 0.8 + 0.32 * len(times)), tight_layout=True).subplots()
    colours = [
        "#1f6feb" if name.startswith("mxzoo") else "#ccc" if name.startswith("matrix") else "#888" for name in times
    ]
    axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), fmt="%.0f", padding=3)
    axes.set_xlabel("milliseconds for a Wide & Deep step of 4,096 rows; less is better")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxzoo"}):
        axes.figure.savefig(path, metadata={"Date": None})  # type: ignore[union-attr]


if __name__ == "__main__":
    main()
