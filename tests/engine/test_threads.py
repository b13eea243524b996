"""Sharing blocks among a rank's threads."""

import os
import threading

import pytest

from common.portable.engine import threads


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_helper_keeps_off_one_core_and_the_caller_keeps_them_all(monkeypatch):
    monkeypatch.setattr(threads, "_count", 2)
    cores, both, seen = os.sched_getaffinity(0), threading.Barrier(2), {}

    def work(rows):
        both.wait(60)
        seen[threading.get_ident()] = os.sched_getaffinity(0)

    for _ in range(2):  # the first call starts the helper
        threads.for_each_block(work, 2, 1)
    assert seen.pop(threading.get_ident()) == cores
    (helper,) = seen.values()
    assert helper < cores and len(helper) == len(cores) - 1
