"""Small tables in every mode, and ranks that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from common.portable.engine import initializers, optimizers
from common.portable.engine.communicator import Communicator
from common.portable.engine.exchange import DistributedTable
from common.portable.engine.keys import NO_KEY
from common.portable.engine.optimizers import Slot
from common.portable.engine.shard import Limits, Shard

MODES = ("HBM", "DDR", "SSD", "growing")
DIM = 3
SLOTS = (Slot("LazyAdam_momentum", 0.0), Slot("LazyAdam_velocity", 0.25))
ADAM = np.array([0.1, 0.9, 0.99, 1e-8], np.float32)
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def int64(values):
    return np.array(list(values), np.int64)


def limits_for(mode, directory, cache=16, keys=100_000):
    return {
        "HBM": Limits(keys),
        "DDR": Limits(cache, keys),
        "SSD": Limits(cache, cache // 2, keys - cache // 2, str(directory)),
        "growing": Limits(),
    }[mode]


def make_shard(limits=None, name="table", dim=DIM, admission=None, slots=SLOTS, **options):
    shard = Shard(name, dim, _INITIALIZER, limits or Limits(), **options)
    shard.admission = admission
    shard.set_slots(slots)
    return shard


def alone(shard):
    return DistributedTable(shard, Communicator())


def step(shard, keys, timestamp=0):
    """One step, whose gradient depends on the weights so that any stale row shows."""
    keys = int64(keys)
    weights = shard.train(keys, None, timestamp)
    shard.update(optimizers.lazy_adam, keys, weights + np.float32(1), ADAM)
    return weights


def contents(shard):
    """Each key's whole row, as bytes."""
    keys = shard.index.keys[shard.index.keys != NO_KEY]
    rows = shard.read(shard.index.find(keys), shard.width)
    return {key: row.tobytes() for key, row in zip(keys.tolist(), rows)}


def records(shard):
    """Each key's count and last timestamp."""
    keys, values = shard.admission.index.keys.tolist(), shard.admission.records.array.tolist()
    return {key: tuple(value) for key, value in zip(keys, values) if key != NO_KEY}


class ThreadRank(Communicator):
    def __init__(self, rank, board, barrier):
        self.rank, self.size = rank, len(board)
        self._board, self._barrier = board, barrier

    def gather_objects(self, value):
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def all_to_all(self, rows):
        return np.stack([theirs[self.rank] for theirs in self.gather_objects(rows)])

    def exchange(self, values, sent, received):
        parts = [theirs[self.rank] for theirs in self.gather_objects(np.split(values.copy(), np.cumsum(sent)[:-1]))]
        assert [len(part) for part in parts] == received.tolist()
        return np.concatenate(parts)

    def all_gather(self, values, received):
        parts = self.gather_objects(values.copy())
        assert [len(part) for part in parts] == received.tolist()
        return np.concatenate(parts)


def on_ranks(size, work):
    """Each rank's `work(communicator)`."""
    board, barrier = [None] * size, threading.Barrier(size, timeout=120)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [ThreadRank(rank, board, barrier) for rank in range(size)]))


_INITIALIZER = initializers.normal(0.0, 0.5, seed=7)
