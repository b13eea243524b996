"""Starting a job's ranks under Open MPI. Imports neither TensorFlow nor mpi4py."""

from common.launch.machine import threads_per_rank, usable_cores
from common.launch.supervisor import start_ranks

__all__ = ["start_ranks", "threads_per_rank", "usable_cores"]
