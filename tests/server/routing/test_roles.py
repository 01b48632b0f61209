"""Workers with free roles, on a machine whose times are round numbers."""

import random

import pytest
from msgspec.structs import replace

from twinpool.bridge.messages.membership import Speed, WorkerInfo
from twinpool.server.routing.forecast import Job
from twinpool.server.routing.registry import WorkerRegistry
from twinpool.server.routing.roles import RolePolicy

# A worker prefills 1,000 tokens a second, and decodes about as many, 32 at a time.
INFO = WorkerInfo("prefill", 0, "", "", "", 1, 0, 1, 9999, "int8", {}, None, 10**6)
INFO = replace(INFO, target={"weights": ""}, speed=Speed(0.01, 0.001), has_free_role=True)
PROMPTS, ANSWERS = (3000, 1000), (1000, 3000)


class Deployment:
    def __init__(self, free, fixed=(), uses_decode_pool=True):
        self.registry, self.now, self.changes = WorkerRegistry({}, None), 0.0, []
        self.policy, self.chance = RolePolicy(self.registry, uses_decode_pool), random.Random(0)
        for number, pool in enumerate(fixed):
            self.registry.join(f"f{number}", replace(INFO, pool=pool, has_free_role=False), 0)
        for number in range(free):
            self.registry.join(str(number), INFO, 0)
            self._apply(self.policy.first_role(self.registry.workers[str(number)]))

    @property
    def sizes(self):
        return [len(self.registry.pool(pool)) for pool in ("prefill", "decode")]

    def _apply(self, change):
        change.worker.info = replace(change.worker.info, pool=change.pool)

    def run(self, seconds, rate, shape):
        """Lengths vary by half either way."""
        end = self.now + seconds
        while self.now < end:
            self.now += self.chance.expovariate(rate)
            length, output = (int(n * self.chance.uniform(0.5, 1.5)) for n in shape)
            self.policy.count([Job(length, length + output, output)], 1, self.now)
            if change := self.policy.due(self.now):
                self._apply(change)
                self.changes.append(change)


def test_the_division_follows_the_traffic_and_then_stays():
    deployment = Deployment(8)
    assert deployment.sizes == [4, 4]
    for shape, sizes in (PROMPTS, [6, 2]), (ANSWERS, [2, 6]):
        deployment.run(100, 1.9, shape)
        assert deployment.sizes == sizes
        settled = len(deployment.changes)
        deployment.run(3000, 1.9, shape)
        assert len(deployment.changes) == settled
    assert settled == 6 and "requests a second" in deployment.changes[0].reason


def test_a_few_seconds_of_long_prompts_amid_light_traffic_change_nothing():
    deployment = Deployment(8)
    for seconds, rate, shape in (300, 0.5, ANSWERS), (4, 4, (3000, 10)), (300, 0.5, ANSWERS):
        deployment.run(seconds, rate, shape)
    assert not deployment.changes


@pytest.mark.parametrize("rate", [0.8, 0.85, 0.9, 0.95, 1.0])
def test_traffic_near_what_makes_a_pool_short_changes_no_role_once_settled(rate):
    deployment = Deployment(8)
    deployment.run(400, rate, PROMPTS)
    settled = len(deployment.changes)
    deployment.run(3000, rate, PROMPTS)
    assert len(deployment.changes) == settled


@pytest.mark.parametrize(("seconds", "rate"), [(1000, 0.5), (1, 60)])
def test_light_traffic_and_a_brief_burst_change_nothing(seconds, rate):
    deployment = Deployment(8)
    deployment.run(seconds, rate, PROMPTS)
    for worker in deployment.registry.pool("prefill"):
        worker.load.prompts = round(rate / 4)
    assert not any(deployment.policy.due(deployment.now + tick / 10) for tick in range(600))
    deployment.now += 60
    deployment.run(60, 0.2, PROMPTS)
    assert not deployment.changes


def test_a_pool_with_queues_gets_a_worker_though_its_load_looks_light():
    deployment = Deployment(8)
    deployment.run(1000, 0.5, ANSWERS)
    for worker in deployment.registry.pool("decode"):
        worker.heartbeat = replace(worker.heartbeat, waiting=1)
    deployment.run(1000, 0.5, ANSWERS)
    assert deployment.sizes == [3, 5] and "had a queue" in deployment.changes[0].reason


def test_steady_traffic_that_fills_both_pools_settles_and_stays():
    deployment = Deployment(8)
    for worker in deployment.registry.workers.values():
        worker.load.prompts, worker.heartbeat = 2, replace(worker.heartbeat, waiting=1)
    deployment.run(4000, 1, ANSWERS)
    assert [change.pool for change in deployment.changes] == ["decode"] * 2


def test_fixed_workers_stay_and_no_pool_is_emptied():
    deployment = Deployment(2, fixed=["decode"] * 3)
    deployment.run(300, 5, (10, 3000))
    assert deployment.sizes == [1, 4]
    deployment.run(300, 5, (3000, 10))
    assert deployment.sizes == [2, 3]


def test_on_the_local_path_every_worker_prefills():
    deployment = Deployment(3, uses_decode_pool=False)
    assert deployment.sizes == [3, 0] and not deployment.policy.due(0)


def test_a_pool_that_has_lost_its_last_worker_gets_another_at_once():
    deployment = Deployment(3)
    (only,) = deployment.registry.pool("decode")
    only.draining = True
    change = deployment.policy.due(0)
    assert (change.pool, change.cause) == ("decode", "empty") and change.worker is not only
