"""`make simulate` runs thousands of these schedules."""

import logging
from collections import Counter

import pytest
from msgspec.structs import replace

from simulation import EITHER, POISON, PROMPTS, SAMPLINGS, World, simulate, undisturbed
from twinpool.bridge.messages.membership import Draining
from twinpool.prefill.role import PREFILL
from twinpool.server.routing import dispatcher
from twinpool.server.routing.dispatcher import MAX_STRIKES
from twinpool.server.routing.roles import RoleChange
from twinpool.worker.kv.connector import Incoming


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def test_the_rules_hold_through_delay_duplication_loss_and_death():
    seen = Counter()
    for seed in range(400):
        try:
            seen += simulate(seed)
        except Exception as fault:
            fault.add_note(f"Replay with: make simulate ARGS={seed}")
            raise
    happened = "repeated", "lost", "kill", "freeze", "cut", "Left", "Preempted", "Failed", "cached"
    happened += "remote_ffn_rows", "local_ffn_rows", "pipeline", "no experts", "pulled"
    happened += "drain migration", "crowding migration", "room migration"
    happened += "load role change", "empty role change"
    assert not {name: seen[name] for name in happened if seen[name] <= 10}


def test_a_draining_holder_serves_a_request_that_comes_to_need_its_experts():
    world = World(0, parts=["no experts"])
    while len(decoders := [node for node in world.nodes if node.pool.serves_ffn]) > 1:
        world.remove(decoders[0], noticed=True)
    world.births.clear()
    world.router.hear(decoders[0].name, Draining(), world.now)
    (sample,) = world.submit(PROMPTS[0], 6, SAMPLINGS[:1])
    world.run_until(lambda: sample.spec.listener.ends or world.births)
    assert sample.spec.listener.ends == ["length"]


def test_a_prompt_does_not_wait_for_room_on_a_worker_that_has_left_the_decode_pool():
    world = World(0, [EITHER] * 3)
    (sample,) = world.submit(PROMPTS[0], 6, SAMPLINGS[:1], "split")
    changes = [RoleChange(former := sample.placement.kv_target, "prefill", "")]
    world.router._roles.due = lambda now: changes.pop() if changes else None
    world.router.tick(world.now)
    world.settle()
    assert sample.placement.kv_target is not former and sample.spec.listener.ends == ["length"]


def test_a_schedule_replays_from_its_seed():
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]


def test_the_simulation_notices_wrong_kv(monkeypatch):
    store = Incoming.store

    def spoil(incoming, chunk):
        store(incoming, chunk)
        incoming._caches[0].keys[0, 0, incoming._tables[0][-1], 0, 0] ^= 1

    monkeypatch.setattr(Incoming, "store", spoil)
    with pytest.raises(AssertionError):
        for seed in range(10):
            simulate(seed)


@pytest.mark.parametrize("seed", range(10))
def test_a_request_that_kills_workers_is_given_up_and_those_beside_it_are_not(seed):
    world = World(seed)
    innocents = [world.submit(PROMPTS[i % 2][i:], 30, SAMPLINGS[:1])[0] for i in range(4)]
    (poison,) = world.submit(POISON, 30, SAMPLINGS[:1])
    world.settle()
    assert (poison.spec.listener.ends[0].code, poison.failovers) == ("worker_lost", MAX_STRIKES)
    for request in innocents:
        alone = undisturbed(tuple(request.spec.prompt), 30, 0, 0, False)
        assert request.spec.listener.tokens == alone.tokens


def test_a_request_with_no_worker_left_waits_and_then_ends():
    world = World(0)
    (request,) = world.submit(PROMPTS[0], 30, SAMPLINGS[:1])
    for node in list(world.nodes):
        world.remove(node, noticed=True)
    world.births.clear()
    world.settle()
    assert (request.spec.listener.ends[0].code, world.now > 160) == ("worker_lost", True)


def test_the_last_worker_drains_until_the_samples_that_it_preempted_are_back():
    world = World(0)
    worker, *others = world.nodes
    for node in others:
        world.remove(node, noticed=True)
    world.births.clear()
    (sample,) = world.submit(PROMPTS[0], 30, SAMPLINGS[:1], "local")
    worker.transport.send("router", Draining(), world.now)
    world.run_until(lambda: len(sample.output) > 10)
    worker.worker._preempt(list(worker.worker.sequences.values()), world.now)
    world.run_until(lambda: worker not in world.nodes)
    assert sample.spec.listener.ends == ["length"]


def test_a_draining_worker_stays_for_a_sample_behind_others_that_do_not_fit_it(monkeypatch):
    monkeypatch.setattr(dispatcher, "_AT_ONCE", 1)
    world = World(0, pools=[PREFILL])
    long, short = (world.submit(PROMPTS[0], n, SAMPLINGS[:1], "local")[0] for n in (40, 20))
    for worker in world.router.registry.workers.values():
        worker.draining, worker.info = True, replace(worker.info, context=short.spec.limit)
    for sample in long, short:
        world.router._retry(sample, world.now)
    world.router.pump(world.now)
    world.run_until(lambda: short.spec.listener.ends)
    assert short.spec.listener.ends == ["length"] and not world.seen["Left"]
