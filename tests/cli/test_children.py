"""Which reason `serve` gives when its workers fail to start."""

import asyncio
from types import SimpleNamespace

import pytest

from twinpool.cli import children
from twinpool.prefill.role import PREFILL
from twinpool.worker.budget import BudgetError, check_limit
from twinpool.worker.machine.cgroups import MemoryLimit


def worker(pid, looks_until_exit=None, reason=None):
    statuses = iter([None] * looks_until_exit if looks_until_exit is not None else ())
    last = None if looks_until_exit is None else 1
    process = SimpleNamespace(pid=pid, poll=lambda: next(statuses, last))
    return SimpleNamespace(process=process, exit_reason=lambda: reason or f"worker {pid}")


@pytest.mark.parametrize(
    ("prefill", "decode", "joined", "reason"),
    [(None, None, [], None), (3, 0, [], "worker 1"), (3, 0, [1], "worker 2")],
)
def test_the_prefill_workers_reason_is_awaited_until_it_joins(prefill, decode, joined, reason):
    workers = [worker(1, prefill), worker(2, decode)]
    assert asyncio.run(children.start_failure(workers, lambda: joined)) == reason


def test_a_slow_start_does_not_hide_another_workers_failure(monkeypatch):
    monkeypatch.setattr(children, "_STRAGGLER_SECONDS", 0.1)
    assert asyncio.run(children.start_failure([worker(1), worker(2, 0)], list)) == "worker 2"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("looks", [(0, 3), (3, 0)])
def test_the_largest_memory_limit_is_named_whichever_worker_fails_first(order, looks):
    def too_low(ranks):
        with pytest.raises(BudgetError) as error:
            check_limit(PREFILL, MemoryLimit(2**20, 0, ()), ranks)
        return str(error.value)

    small, large = too_low(2), too_low(3)  # 944 and 1,392 MiB, which sort wrongly as text.
    workers = list(map(worker, (1, 2), looks, (small, large)[::order]))
    assert asyncio.run(children.start_failure(workers, list)) == large
