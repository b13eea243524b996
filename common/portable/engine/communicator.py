"""Collectives on NumPy arrays. One rank needs no MPI."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from common.portable.engine.memory import aligned_empty


class Communicator:
    """A lone rank."""

    rank = 0
    size = 1

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value]

    def all_to_all(self, rows: np.ndarray) -> np.ndarray:
        """Row r goes to rank r."""
        return rows

    def exchange(self, values: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        """The first `sent[0]` rows go to rank 0, and so on; `received[r]` rows come from rank r."""
        return values

    def all_gather(self, values: np.ndarray, received: np.ndarray) -> np.ndarray:
        return values

    def all_reduce(self, values: np.ndarray, reduction: str) -> np.ndarray:
        return values

    def broadcast(self, values: np.ndarray, root: int) -> np.ndarray:
        return values


class MpiCommunicator(Communicator):
    def __init__(self) -> None:
        from mpi4py import MPI

        self._reductions = {"sum": MPI.SUM, "max": MPI.MAX, "min": MPI.MIN, "prod": MPI.PROD}
        self._world = MPI.COMM_WORLD.Dup()  # scripts use COMM_WORLD themselves
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()

    def gather_objects(self, value: Any) -> list[Any]:
        return self._world.allgather(value)

    def all_to_all(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty_like(rows)
        self._world.Alltoall(rows, out)
        return out

    def exchange(self, values: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        out, width = _buffer_for(values, received)
        self._world.Alltoallv([values, (sent * width).tolist()], [out, (received * width).tolist()])
        return out

    def all_gather(self, values: np.ndarray, received: np.ndarray) -> np.ndarray:
        out, width = _buffer_for(values, received)
        self._world.Allgatherv(values, [out, (received * width).tolist()])
        return out

    def all_reduce(self, values: np.ndarray, reduction: str) -> np.ndarray:
        out = aligned_empty(values.shape, values.dtype)
        self._world.Allreduce(values, out, self._reductions[reduction])
        return out

    def broadcast(self, values: np.ndarray, root: int) -> np.ndarray:
        out = np.array(values)
        self._world.Bcast(out.reshape(-1).view(np.uint8), root)
        return out


def _buffer_for(values: np.ndarray, received: np.ndarray) -> tuple[np.ndarray, int]:
    width = values.shape[1] if values.ndim == 2 else 1
    return aligned_empty((int(received.sum()), *values.shape[1:]), values.dtype), width


@functools.lru_cache(maxsize=None)
def world() -> Communicator:
    """The ranks that Open MPI started this process among."""
    return MpiCommunicator() if int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) > 1 else Communicator()
