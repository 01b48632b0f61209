"""How long a group of two real ranks bears with one that is frozen."""

import os
import signal
import subprocess
import sys
import time

import pytest

RANK = """
import os, sys
import torch.distributed as dist
from twinpool.engine.executors.ranks import group

rank, store, is_loading = int(sys.argv[1]), sys.argv[2], sys.argv[3] == "True"
if is_loading:
    group._SILENCE_WHILE_LOADING = 2 * group.SILENCE
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
own = group.Group("cpu", 1, lambda reason: (print(reason, flush=True), os._exit(1)))
own.is_loading = is_loading
while not (is_loading or own.is_serving):
    os.sched_yield()
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("is_loading", "least_seconds"), [(False, 1), (True, 4.5)])
def test_a_frozen_rank_ends_its_group_and_later_if_that_is_loading(
    tmp_path, is_loading, least_seconds
):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pipes["env"] = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    words = tmp_path / "store", str(is_loading)
    ranks = [subprocess.Popen([sys.executable, "-P", "-c", RANK, n, *words], **pipes) for n in "01"]
    try:
        for rank in ranks:
            assert "ready\n" in rank.stdout
        frozen_at = time.monotonic()
        ranks[1].send_signal(signal.SIGSTOP)
        assert ranks[0].wait(60) == 1 and time.monotonic() - frozen_at > least_seconds
        assert "rank 0 stopped" in ranks[0].stdout.read()
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
