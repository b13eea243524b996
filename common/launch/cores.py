"""How many cores a process may really use, and each rank's share of them."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Iterator

from common.errors import UserError


def threads_per_rank(local_ranks: int | None = None) -> int:
    """MXZOO_THREADS, or else an equal share of this host's cores. Inside a rank, leave `local_ranks` out."""
    chosen = os.environ.get("MXZOO_THREADS")
    if chosen:
        if not chosen.isdecimal() or int(chosen) < 1:
            raise UserError(f"MXZOO_THREADS must be a whole number of 1 or more, not {chosen!r}")
        return int(chosen)
    return max(1, usable_cores() // (local_ranks or int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in this process's affinity mask, or fewer where a container's CPU quota pays for fewer."""
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota) for quota in _cpu_quotas(root))])


def _cpu_quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of this process's control group and of each group above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            version_1 = _read(folder / "cpu.cfs_quota_us") + " " + _read(folder / "cpu.cfs_period_us")
            fields = (_read(folder / "cpu.max") or version_1).split()
            if len(fields) == 2 and fields[0].isdecimal():  # no limit reads "max" or -1
                yield int(fields[0]) / int(fields[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
