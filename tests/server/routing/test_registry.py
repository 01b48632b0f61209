import pytest
from msgspec.structs import replace

from twinpool.bridge.messages.membership import Heartbeat, WorkerInfo
from twinpool.server.routing.registry import WorkerRegistry

IDENTITY = {"weights": "w", "tokenizer": "t"}
INFO = WorkerInfo("prefill", 1, "memory", "cpu", "avx2", 1, 1, 1, 1, "int8", IDENTITY, None)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"target": IDENTITY | {"weights": "other"}}, "model differs from the router's in weights"),
        ({"target": IDENTITY | {"tokenizer": "other"}}, "in tokenizer"),
        ({"drafter": IDENTITY}, "draft model"),
    ],
)
def test_a_worker_that_differs_is_turned_away_with_the_field_named(change, named):
    registry = WorkerRegistry(IDENTITY, None)
    assert registry.objection(INFO) is None
    assert named in registry.objection(replace(INFO, **change))


def test_heartbeats_must_come_and_must_show_that_a_step_moves():
    registry = WorkerRegistry(IDENTITY, None)
    for name in "idle", "slow", "stuck", "silent":
        registry.join(name, INFO, 0)
    for now in range(1, 10):
        registry.workers["idle"].beat(Heartbeat(0, False, 0, {}), now)
        registry.workers["slow"].beat(Heartbeat(now, True, 0, {}), now)
        registry.workers["stuck"].beat(Heartbeat(0, True, 0, {}), now)
    assert registry.overdue(9).keys() == {"stuck", "silent"}


def test_a_pause_of_the_routers_own_loses_no_worker():
    registry = WorkerRegistry(IDENTITY, None)
    registry.join("worker", INFO, 0)
    assert not registry.overdue(0.1) and not registry.overdue(60)
