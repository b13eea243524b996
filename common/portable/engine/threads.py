"""Shares a kernel's rows among this rank's threads. No result may depend on how they are shared."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Callable

_WORTH_A_THREAD = 1 << 20  # floats

_count = 1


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

    helpers = [_pool(_count - 1).submit(take_blocks) for _ in range(min(_count - 1, (rows - 1) // block_rows))]
    take_blocks()
    for helper in helpers:
        if not helper.cancel():  # one that is still queued, behind another op's work, has nothing left to do
            helper.result()


def share_out(work: Callable[[slice], None], rows: int, floats: int) -> None:
    """One block for each thread, or fewer where `work` touches few `floats` in all."""
    parts = min(_count, floats // _WORTH_A_THREAD)
    if parts > 1:
        for_each_block(work, rows, max(1, -(-rows // parts)))
    elif rows:
        work(slice(0, rows))


@lru_cache(maxsize=None)
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)
