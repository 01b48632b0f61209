"""Which reason `serve` gives when its workers fail to start."""

import asyncio
from types import SimpleNamespace

import pytest

from twinpool.cli import children


def worker(pid, looks_until_exit=None):
    statuses = iter([None] * looks_until_exit if looks_until_exit is not None else ())
    last = None if looks_until_exit is None else 1
    process = SimpleNamespace(pid=pid, poll=lambda: next(statuses, last))
    return SimpleNamespace(process=process, exit_reason=lambda: f"worker {pid}")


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
