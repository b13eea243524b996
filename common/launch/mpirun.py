"""Finding Open MPI, and the command line and environment that start a job with it."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
from typing import Iterable, Mapping, NamedTuple

from common.errors import UserError
from common.launch import keeper
from common.launch.cores import threads_per_rank

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_HOW_TO_INSTALL = 'run `pip install ".[mpi]"` in the mxzoo checkout' + (
    "" if sys.version_info >= (3, 10) else ", after `apt-get install openmpi-bin libopenmpi-dev` or its equivalent"
)


class OpenMpi(NamedTuple):
    mpirun: str
    version: str


class Launch(NamedTuple):
    """A job, ready to start. `environment` is laid over the caller's."""

    command: list[str]
    environment: dict[str, str]
    ranks: int


def find_open_mpi() -> OpenMpi:
    """The Open MPI that mpi4py loads: this Python environment's own, activated or not, or else the system's."""
    if importlib.util.find_spec("mpi4py") is None:
        raise UserError(f"several ranks need mpi4py, which is not installed: {_HOW_TO_INSTALL}")
    prefixes = [sys.prefix, *([site.getuserbase()] if site.ENABLE_USER_SITE else [])]
    candidates = [os.path.join(prefix, "bin", "mpirun") for prefix in prefixes]
    candidates += ["mpirun", "mpirun.openmpi", "/usr/local/openmpi/bin/mpirun", "/usr/lib64/openmpi/bin/mpirun"]
    for path in filter(None, map(shutil.which, candidates)):
        answer = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
        version = re.search(rb"\((?:Open MPI|OpenRTE)\) (\S+)", answer)
        if version:
            folder, name = os.path.split(path)  # Open MPI 4 refuses to run as /bin/mpirun
            return OpenMpi(os.path.join(os.path.realpath(folder), name), version.group(1).decode())
    raise UserError(f"several ranks need Open MPI, and its mpirun was not found: {_HOW_TO_INSTALL}")


def plan_launch(command: list[str], ranks: int, environment: Mapping[str, str] | None = None) -> Launch:
    """How to run `command` as `ranks` ranks that all see `environment`. The caller's own MPI settings win."""
    if ranks < 1:
        raise UserError(f"the number of ranks must be 1 or more, not {ranks}")
    mpi = find_open_mpi()
    defaults = {
        "OMPI_MCA_pml": "ob1",  # UCX and libfabric would probe, and listen on, every network device
        "OMPI_MCA_btl": "self,vader",  # shared memory
        "OMPI_MCA_mpi_yield_when_idle": "1",  # a waiting rank gives its core to input threads and other ranks
        **dict.fromkeys(_THREAD_VARIABLES, str(threads_per_rank(ranks))),
    }
    if sys.stderr.isatty():
        defaults["MXZOO_TERMINAL"] = "1"
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    variables.update(environment or {})

    options = ["-np", str(ranks), "--oversubscribe", "--bind-to", "none"]
    if os.geteuid() == 0:
        options.append("--allow-run-as-root")
    # As one word, since mpirun would take a ":" or "--mca" among the command's arguments for its own.
    rank = [sys.executable, "-I", "-S", keeper.__file__, shell_line(command)]
    return Launch([mpi.mpirun, *options, *rank], variables, ranks)


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, words))
