import os
import subprocess
import sys

import pytest

from twinpool.cli.shares import divide, grouped
from twinpool.engine.loader import Processor
from twinpool.worker.budget import BudgetError
from twinpool.worker.machine import cgroups, host
from twinpool.worker.machine.cgroups import MemoryLimit
from twinpool.worker.machine.lending import paired

PREFILL, DECODE = ("model", "prefill"), ("model", "decode")


def test_each_pool_owns_its_cores_and_may_borrow_the_rest():
    prefill, decode = divide([0, 2, 4, 6, 8], [PREFILL, DECODE], "busy")
    assert (prefill.own, decode.own) == ([0, 2, 4], [6, 8])
    assert (prefill.borrowed, decode.borrowed) == ([(6, 1), (8, 1)], [(0, 0), (2, 0), (4, 0)])


def test_no_core_is_lent_to_two_workers():
    shares = divide(list(range(6)), [PREFILL, DECODE, DECODE], "busy")
    assert sorted(cpu for share in shares for cpu, _ in share.borrowed) == list(range(6))


def test_a_group_has_its_ranks_cores_and_lends_them_as_one():
    by_rank = divide(list(range(6)), [PREFILL, PREFILL, DECODE], "busy")
    prefill, decode = grouped(by_rank, [2, 1])
    assert (prefill.own, decode.own, decode.index) == ([0, 1, 2, 3], [4, 5], 2)
    assert {owner for _, owner in decode.borrowed} == {*range(prefill.flag_count)}


def test_one_core_is_shared():
    assert [share.seats for share in divide([3], [PREFILL, DECODE], "")] == [[(3, -1)]] * 2


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def lay(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    return lay


VERSION_1 = "5:memory:/docker/a:b\n3:cpu,cpuacct:/docker/a:b\n0::/"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, [900, 901, 902]),
        ("0::/", {"cpu.max": "250000 100000"}, [-1, -1]),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, [-1]),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, [900, 901, 902]),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": 20, "cpu/cpu.cfs_period_us": 10}, [-1, -1]),
    ],
)
def test_cores_keep_to_the_affinity_mask_and_the_cgroup(
    cgroup, monkeypatch, membership, files, cores
):
    cgroup(membership, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {900, 901, 902}, raising=False)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": 50, "memory.stat": "anon 10\nfile 30\nshmem 2"}, (50, 12)),
        ("0::/a", {"memory.max": 50, "memory.stat": "anon 40", "a/memory.max": 20}, (50, 40)),
        (VERSION_1, {"memory/memory.limit_in_bytes": 9223372036854771712}, None),
        (
            VERSION_1,
            {"memory/memory.limit_in_bytes": 50, "memory/memory.stat": "cache 9\ntotal_rss 7"},
            (50, 7),
        ),
    ],
)
def test_the_tightest_memory_limit_is_found_in_either_version(cgroup, membership, files, limit):
    cgroup(membership, files)
    assert cgroups.memory_limit() == (limit and MemoryLimit(*limit))


class Lender:
    def __init__(self, folder, pool, threads, cores=8):
        share = paired(host.Share([-1] * threads, 0, 2, "--memory"), pool, folder, cores)
        flags = share.map_busy_flags()
        self.team, self.busy = (
            Processor.with_threads(share.seats, flags).team,
            share.own_flags(flags),
        )


def test_workers_started_apart_borrow_just_what_their_partners_leave_idle(tmp_path):
    decode = Lender(tmp_path, "decode", 2)
    assert decode.team.free_seats == 2  # It has no partner yet.
    prefill, second_decode = Lender(tmp_path, "prefill", 3), Lender(tmp_path, "decode", 1)
    workers = prefill, decode, second_decode
    for worker in workers:
        worker.busy.fill(False)
    assert [worker.team.free_seats for worker in workers] == [5, 5, 1]
    prefill.busy.fill(True)
    assert [worker.team.free_seats for worker in workers] == [5, 2, 1]


def test_a_replacement_takes_a_dead_workers_place(tmp_path):
    prefill = Lender(tmp_path, "prefill", 4)
    code = "from twinpool.worker.machine.lending import *; import sys\n"
    code += "share = paired(Share([-1] * 4, 0, 2, ''), 'decode', Path(sys.argv[1]), 8)\n"
    code += "share.own_flags(share.map_busy_flags()).fill(False)"
    subprocess.run([sys.executable, "-P", "-c", code, tmp_path], check=True)
    assert prefill.team.free_seats == 8
    Lender(tmp_path, "decode", 1).busy.fill(False)
    assert prefill.team.free_seats == 5


def test_a_lend_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BudgetError, match="give --lend-folder another folder"):
        Lender(tmp_path / "file", "decode", 1)
