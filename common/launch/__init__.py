"""Starting a job's ranks under Open MPI. Imports neither TensorFlow nor mpi4py."""

from common.launch.supervisor import start_ranks

__all__ = ["start_ranks"]
