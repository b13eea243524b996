"""A stand-in for the trainer, with its manners towards signals and MPI."""

import json
import os
import sys
import time
from pathlib import Path

from common.checkpoint import suspend

behaviour = sys.argv[sys.argv.index("--behaviour") + 1]
folder = Path(sys.argv[sys.argv.index("--out") + 1])
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])


def announce(**facts):
    facts.update(pid=os.getpid(), arguments=sys.argv[1:], environment=dict(os.environ))
    (folder / f"{rank}.tmp").write_text(json.dumps(facts))
    (folder / f"{rank}.tmp").rename(folder / f"{rank}.json")


def wait_for(name):
    while not (folder / name).exists():
        time.sleep(0.02)


if behaviour == "starting":
    announce()
    wait_for("never")

suspend.listen()

from mpi4py import MPI  # noqa: E402

world = MPI.COMM_WORLD
announce(total=world.allreduce(rank + 1))
world.Barrier()
if behaviour == "finish":
    print(f"rank {rank} is done")
    sys.exit()
if behaviour in ("abort", "crash") and rank == 1:
    print("the cause", file=sys.stderr, flush=True)
    world.Abort(2) if behaviour == "abort" else os._exit(3)

while not world.allreduce(int(suspend.is_requested())):
    time.sleep(0.02)
(folder / f"{rank}.saving").touch()
MPI.Finalize()
if rank == 0:  # still busy after the others have exited
    wait_for("may-finish")
(folder / f"{rank}.saved").touch()
raise suspend.acknowledge()
