"""How a pipeline's layers are divided among ranks of unlike memory and speed."""

import random
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from twinpool.bridge.messages.membership import Deployment, ModelName
from twinpool.checkpoint.config import ModelConfig
from twinpool.costs.stages import balanced
from twinpool.decode.role import DECODE
from twinpool.engine.backends.storage import Storage
from twinpool.prefill.role import PREFILL
from twinpool.worker.budget import Budget, BudgetError
from twinpool.worker.ranks.advice import pipeline_advice
from twinpool.worker.ranks.stages import divide, machines_needed
from twinpool.worker.ranks.survey import Rank

GIB = 2**30
MODEL = ModelConfig(24, 2048, 8192, 32, 32, 64, 49152, 8192, 1e-5, 1e5, True)
DRAFTER = ModelConfig(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e-5, 1e5, True)


def rank(gib, stages, seconds=1.0, device="cpu", width=1):
    storage = Storage("avx2" if device == "cpu" else "cuda", "int8", 32, width, stages=stages)
    budget = Budget(int(gib * GIB), 64 * GIB, 1, "--memory", on_gpu=device != "cpu")
    return Rank(f"host-{gib}", device, 1, storage, budget, budget, seconds_per_weight=seconds)


def divided(*ranks, pool=PREFILL, max_context=None, drafter=False, config=MODEL):
    models = {"target": (config, ranks[0].storage)}
    models |= {"drafter": (DRAFTER, Storage("avx2", "int6"))} if drafter else {}
    return divide(pool, models, max_context, list(ranks))


def counts(division):
    return [end - first for _, (first, end) in division.ranks]


def test_the_slowest_stage_is_as_quick_as_in_any_division():
    chance = random.Random(0)
    for _ in range(200):
        costs = [chance.randint(1, 9) for _ in range(8)]
        seconds = [chance.choice([1, 2, 7]) for _ in range(chance.randint(2, 4))]
        most, edges = (
            [chance.randint(1, 8) for _ in seconds],
            sorted({0, 8, *chance.sample(range(8), 6)}),
        )

        def slowest(division, costs=costs, seconds=seconds):
            return max(
                s * sum(costs[n] for n in own) for s, own in zip(seconds, division, strict=True)
            )

        cuts = combinations(edges[1:-1], len(seconds) - 1)
        every = [[range(*pair) for pair in pairwise([0, *cut, 8])] for cut in cuts]
        allowed = [d for d in every if all(len(own) <= n for own, n in zip(d, most, strict=True))]
        found = balanced(costs, seconds, edges, most)
        assert (found in allowed and slowest(found) == min(map(slowest, allowed))) or not allowed
        assert bool(found) == bool(allowed)


def test_layers_follow_speed_where_memory_is_ample_and_the_leader_has_the_last():
    division = divided(rank(8, 2), rank(8, 2, seconds=1.1))
    assert [layers for _, layers in division.ranks] == [(12, 24), (0, 12)]
    assert counts(divided(rank(8, 2), rank(8, 2, seconds=3))) == [18, 6]
    assert counts(divided(rank(8, 2), rank(8, 2), pool=DECODE, drafter=True))[0] < 10


def test_a_small_fast_card_takes_what_it_has_room_for_and_the_limits_of_a_cpu():
    division = divided(rank(32, 2, seconds=30), rank(1.5, 2, device="cuda:0"))
    assert 6 <= counts(division)[1] <= 10 and division.holding.context == 8192
    assert division.pool.limits_of("target", on_gpu=True).chunk == PREFILL.limits.chunk


@pytest.mark.parametrize("sizes", [(1.3, 1.3), (1.5, 0.8, 0.6), (0.6, 3, 0.5), (1, 1, 1, 1)])
def test_no_rank_passes_its_budget(sizes):
    division = divided(*(rank(size, len(sizes)) for size in sizes))
    memories = [each.memory for each in division.holdings]
    assert all(held <= size * GIB for held, size in zip(memories, sizes, strict=True))
    assert sum(counts(division)) == 24 and division.holding.context >= 1024
    assert sum(memories) > 1.7e9 + division.holding.context * 196_608


def test_the_ranks_of_a_stage_have_the_same_layers_and_the_smallest_decides():
    division = divided(*(rank(size, 2, width=2) for size in (4, 4, 4, 0.5)))
    first, second, third, fourth = counts(division)
    assert first == second > third == fourth


def test_a_layer_stays_with_the_one_whose_kv_it_reads():
    config = replace(MODEL, windows=(512, 512, 0) * 8, shared_kv_layers=15)
    division = divided(rank(8, 2), rank(8, 2), config=config)
    assert [layers for _, layers in division.ranks] == [(7, 24), (0, 7)]


def test_the_drafter_is_left_out_before_the_model_is_refused():
    assert divided(rank(2, 2), rank(2, 2), drafter=True).holding.roles == ("target", "drafter")
    assert divided(rank(0.4, 2), rank(3, 2), drafter=True).holding.roles == ("target",)


def test_too_little_memory_and_too_many_stages_are_named():
    with pytest.raises(BudgetError, match=r"have 1GiB, 512MiB of memory.* more than \d\.\dGiB"):
        divided(rank(1, 2), rank(0.5, 2))
    with pytest.raises(BudgetError, match="layers for 2 stages"):
        divided(*[rank(8, 3)] * 3, config=replace(MODEL, layers=2))


@pytest.mark.parametrize("gib", [1.5, 0.6])
def test_the_machines_that_an_error_names_are_just_enough(gib):
    alone = rank(gib, 1)
    count = machines_needed(PREFILL, {"target": (MODEL, alone.storage)}, None, alone)
    assert divided(*[rank(gib, count)] * count)
    with pytest.raises(BudgetError):
        divided(*[rank(gib, count - 1)] * (count - 1))


@pytest.mark.parametrize("shape", [{"stages": 2}, {"stages": 1, "width": 2}])
def test_a_group_that_is_too_small_is_told_how_many_of_its_smallest_machine_would_do(shape):
    ranks = [rank(0.9, **shape), rank(0.7, **shape)]
    deployment = Deployment(ModelName("model", None), "none", None, None)
    advice = pipeline_advice(PREFILL, {"target": (MODEL, ranks[0].storage)}, deployment, ranks)
    count = int(advice.partition("--pipeline-parallel ")[2].split()[0])
    assert "--memory 717MiB" in advice and divided(*[rank(0.7, count)] * count)
    with pytest.raises(BudgetError):
        divided(*[rank(0.7, count - 1)] * (count - 1))


def test_ranks_that_share_one_machine_are_told_of_as_many_machines():
    ranks = [rank(1.5, stages=1, width=2)] * 2
    deployment = Deployment(ModelName("model", None), "none", None, None)
    advice = pipeline_advice(PREFILL, {"target": (MODEL, ranks[0].storage)}, deployment, ranks)
    assert "among 2 such machines" in advice
