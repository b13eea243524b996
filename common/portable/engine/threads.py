"""Shares a kernel's rows among this rank's threads. No result may depend on how they are shared."""

from __future__ import annotations

import ctypes
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Callable, Sequence

from common.portable.engine.denormals import flush_denormals

_WORTH_A_THREAD = 1 << 19  # floats

_count = 1
_libc = ctypes.PyDLL(None)


def use_threads(count: int) -> None:
    global _count
    _count = count


def thread_count() -> int:
    return _count


def for_each_block(work: Callable[[slice], None], rows: int, block_rows: int) -> None:
    """Each thread, the caller's too, takes the next block until none is left."""
    starts = iter(range(0, rows, block_rows))

    def take_blocks() -> None:
        for start in starts:
            work(slice(start, start + block_rows))

    wanted = min(_count - 1, (rows - 1) // block_rows)
    helpers = _helpers(_count - 1).start([take_blocks] * wanted) if wanted > 0 else []
    take_blocks()
    for helper in helpers:
        if not helper.cancel():  # one that is still queued, behind another op's work, has nothing left to do
            helper.result()


def alongside(work: Callable[[int], None], helpers: int) -> None:
    """`work(0)` here, and `work(n)` on helpers that nobody waits for: the first must return only when all is done."""
    if helpers:
        _helpers(max(_count - 1, helpers)).start([partial(work, number + 1) for number in range(helpers)])
    work(0)


def share_out(work: Callable[[slice], None], rows: int, floats: int) -> None:
    """One block for each thread, or fewer where `work` touches few `floats` in all."""
    parts = min(_count, floats // _WORTH_A_THREAD)
    if parts > 1:
        for_each_block(work, rows, max(1, -(-rows // parts)))
    elif rows:
        work(slice(0, rows))


class _Helpers:
    """Linux tends to wake a thread on the core of the one that woke it, where the two would only take turns."""

    def __init__(self, threads: int) -> None:
        self._ids: list[int] = []
        self._avoided: tuple[int, int] | None = None  # a core, and by how many of the threads
        self._pool = ThreadPoolExecutor(threads, initializer=self._begin)

    def _begin(self) -> None:
        self._ids.append(threading.get_ident())
        flush_denormals()

    def start(self, all_work: Sequence[Callable[[], None]]) -> list[Future[None]]:
        avoided = _libc.sched_getcpu(), len(self._ids)
        if avoided != self._avoided:
            self._avoided = avoided
            for thread in self._ids:
                _confine(thread, os.sched_getaffinity(0) - {avoided[0]})
        return [self._pool.submit(work) for work in all_work]


def _confine(thread: int, cores: set[int]) -> None:
    """A refusal, as when there are no cores, is ignored: only speed depends on it."""
    mask = sum(1 << core for core in cores).to_bytes(max(cores, default=0) // 64 * 8 + 8, "little")
    _libc.pthread_setaffinity_np(ctypes.c_ulong(thread), ctypes.c_size_t(len(mask)), mask)


@lru_cache(maxsize=None)
def _helpers(threads: int) -> _Helpers:
    return _Helpers(threads)
