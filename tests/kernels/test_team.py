import time

import numpy as np
import psutil
import pytest

import tiny
from twinpool.engine.backends.base import Capacity, Slice
from twinpool.engine.backends.choose import Processor, Storage, load_backend
from twinpool.kernels.native import best_isa, cpu


@pytest.mark.skipif(not psutil.LINUX, reason="reads each thread's time from /proc")
def test_a_borrowed_core_is_used_only_while_its_owner_is_idle(target):
    def threads():
        return {thread.id: thread.user_time for thread in psutil.Process().threads()}

    def work_for(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            backend.run([Slice(0, tiny.random_tokens(200), 1, list(range(8)))])

    busy, before = np.array([0, 1], np.uint8), threads()
    team = cpu.Team([(-1, -1), (-1, 1)], busy)
    (helper,) = threads().keys() - before
    backend = load_backend(
        target,
        Storage(best_isa(), "int8"),
        Capacity(200, 1, 256),
        8,
        Processor(best_isa(), team, 1),
    )

    work_for(0.3)
    assert threads()[helper] == 0
    busy[1] = 0
    work_for(0.3)
    assert threads()[helper] > 0
    assert team.progress > 0
