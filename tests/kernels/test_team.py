import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import tiny
from processes import running, wait_for
from twinpool.checkpoint.files import find
from twinpool.engine.backends.base import Capacity, Slice
from twinpool.engine.loader import Processor, Storage, load_backend
from twinpool.kernels.native import best_isa, cpu


def backend_of(target, team):
    storage, processor = Storage(best_isa(), "int8"), Processor(best_isa(), team, 1)
    return load_backend(target, storage, Capacity(200, 1, 256), [8], processor)


@pytest.mark.skipif(not psutil.LINUX, reason="reads each thread's time from /proc")
def test_a_borrowed_core_is_used_only_while_its_owner_is_idle(target):
    def threads():
        return {thread.id: thread.user_time for thread in psutil.Process().threads()}

    def work_for(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            backend.run([Slice(0, tiny.random_tokens(200), 1, [list(range(8))])])

    busy, before = np.array([0, 1], np.uint8), threads()
    team = cpu.Team([(-1, -1), (-1, 1)], busy)
    (helper,) = threads().keys() - before
    backend = backend_of(target, team)

    work_for(0.3)
    assert threads()[helper] == 0
    busy[1] = 0
    work_for(0.3)
    assert threads()[helper] > 0
    assert team.progress > 0


@pytest.mark.skipif(not psutil.LINUX or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_borrowed_core_is_left_to_a_process_that_keeps_taking_it(tmp_path):
    def free_seats_after_a_step():
        backend.run([Slice(0, tiny.random_tokens(200), 1, [list(range(8))])])
        return team.free_seats

    own, borrowed = sorted(os.sched_getaffinity(0))[:2]
    team = cpu.Team([(own, -1), (borrowed, 0)], np.zeros(1, np.uint8))
    # A step must outlast a few time slices, or the helper may never be preempted in one.
    wide = tiny.save_model(tmp_path, hidden_size=1024, intermediate_size=8192)
    backend = backend_of(find(str(wide)), team)
    with ThreadPoolExecutor(1) as leader:  # The team pins it.
        with running("-c", "while True: pass", command=[sys.executable]) as rival:
            os.sched_setaffinity(rival.pid, [borrowed])
            leader.submit(wait_for, lambda: free_seats_after_a_step() == 1).result()
        wait_for(lambda: team.free_seats == 2)
