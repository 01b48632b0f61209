from itertools import count

import pytest

from twinpool.bridge.messages.attempts import Sampling
from twinpool.engine.fairness import MOST_OVERTAKES
from twinpool.engine.scheduler import Limits, Scheduler
from twinpool.engine.sequence import Sequence
from twinpool.kvcache.blocks import Blocks

SERIALS = count()


def scheduler_of(slots, blocks=100):
    return Scheduler(
        [Blocks(blocks)], Limits(slots, decode_rows=slots, chunk=40), [lambda *_: None]
    )


def add(scheduler, samples=1, length=20, priority=0):
    request = next(SERIALS)
    sequences = [
        Sequence("", [next(SERIALS)] * length, 999, Sampling(), request=request, priority=priority)
        for _ in range(samples)
    ]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def test_requests_take_turns_at_admission():
    scheduler = scheduler_of(5)
    many, few, (one,) = add(scheduler, 9), add(scheduler, 2), add(scheduler)
    assert scheduler.admit() == [many[0], few[0], one, many[1], few[1]]


@pytest.mark.parametrize(("slots", "blocks"), [(1, 100), (9, 1)], ids=["slots", "blocks"])
def test_a_request_whose_sample_has_ended_goes_to_the_back(slots, blocks):
    scheduler, order = scheduler_of(slots, blocks), []
    first, second = add(scheduler, 3), add(scheduler, 3)
    for step in range(7):
        order += scheduler.admit()
        if step == 1:
            (chat,) = add(scheduler)
        scheduler.remove(order[-1])
    assert order == [first[0], second[0], first[1], chat, second[1], first[2], second[2]]


def test_a_preempted_request_keeps_its_place():
    scheduler = scheduler_of(1)
    (older,), _ = add(scheduler), add(scheduler)
    scheduler.admit()
    scheduler.remove(older)
    scheduler.add(older)
    assert scheduler.admit() == [older]


@pytest.mark.parametrize(
    ("samples", "priority", "follows"), [(1, 0, True), (1, 1, False), (2, 0, False)]
)
def test_a_prefix_is_awaited_only_from_one_that_is_not_behind(samples, priority, follows):
    scheduler = scheduler_of(4)
    leader = add(scheduler, samples, length=70, priority=priority)[-1]
    scheduler.admit()
    (newcomer,) = add(scheduler, length=70)
    newcomer.tokens[:] = leader.tokens
    assert scheduler.admit() == ([] if follows else [newcomer])


@pytest.mark.parametrize(
    ("slots", "blocks", "length", "preempted"),
    [(4, 100, 20, 1), (9, 9, 4 * 32, 2), (9, 9, 7 * 32, 3), (9, 9, 8 * 32, 0)],
    ids=["a slot", "some blocks", "all but the first sample's", "more than would be freed"],
)
def test_extra_samples_make_way_for_a_request_with_nothing_running(
    slots, blocks, length, preempted
):
    scheduler = scheduler_of(slots, blocks)
    samples = add(scheduler, 4)
    scheduler.admit()
    newcomer = add(scheduler, length=length)
    assert not scheduler.admit()
    assert scheduler.to_preempt == samples[::-1][:preempted]
    for sample in scheduler.to_preempt:
        scheduler.remove(sample)
    assert scheduler.admit() == (newcomer if preempted else [])


@pytest.mark.parametrize(("requests", "samples", "priority"), [(4, 1, 9), (1, 4, -1)])
def test_neither_a_lone_sample_nor_a_better_priority_makes_way(requests, samples, priority):
    scheduler = scheduler_of(4)
    for _ in range(requests):
        add(scheduler, samples, priority=priority)
    scheduler.admit()
    add(scheduler)
    assert (scheduler.admit(), scheduler.to_preempt) == ([], [])


def test_the_lowest_priority_goes_first():
    scheduler = scheduler_of(3)
    late, usual, early = (add(scheduler, priority=priority) for priority in (5, 0, -5))
    assert scheduler.admit() == early + usual + late


def test_ever_better_priorities_do_not_starve_a_request():
    scheduler, order = scheduler_of(1), []
    (patient,) = add(scheduler)
    for priority in range(1, 3 * MOST_OVERTAKES):
        add(scheduler, priority=-priority)
        order += scheduler.admit()
        scheduler.remove(order[-1])
    assert order.index(patient) == MOST_OVERTAKES


@pytest.mark.parametrize(("samples", "priority"), [(2, 0), (1, 1)])
def test_when_blocks_run_out_an_extra_sample_or_a_worse_priority_goes(samples, priority):
    scheduler = scheduler_of(4, blocks=2 * samples + 2)
    older = add(scheduler, samples, length=32, priority=priority)
    scheduler.admit()
    youngest = add(scheduler, length=32)
    assert scheduler.admit() == youngest
    for sequence in scheduler.running:
        sequence.computed = 32
    youngest[0].tokens += [0] * 32 * (scheduler.kv.pools[0].free + 1)
    assert scheduler.plan({}, 40).preempted == older[-1:]


def test_a_batch_of_short_prompts_leaves_another_request_its_part_of_a_chunk():
    scheduler = scheduler_of(16)
    add(scheduler, 12, length=10)
    (chat,) = add(scheduler, length=25)
    scheduler.admit()
    assert {work.sequence: work.count for work in scheduler.plan({}, 40).work}[chat] == 25
