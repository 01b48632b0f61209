from collections import deque
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from twinpool.bridge.messages.attempts import Sampling
from twinpool.bridge.messages.membership import Tuning
from twinpool.checkpoint.config import ModelConfig
from twinpool.costs.model import CostModel, Roofline, StepLoad
from twinpool.engine.backends.base import Slice
from twinpool.engine.backends.storage import Storage
from twinpool.engine.executors.local import LocalExecutor
from twinpool.engine.loop import Engine
from twinpool.engine.sequence import Sequence
from twinpool.engine.slo import SloPolicy
from twinpool.engine.step import Step
from twinpool.prefill.role import PREFILL
from twinpool.server.routing.registry import STUCK_SECONDS
from twinpool.worker.loading import guessed_roofline

LLAMA_8B = ModelConfig(32, 4096, 14336, 32, 8, 128, 128_256, 131_072)
SMOL_1_7B = ModelConfig(24, 2048, 8192, 32, 32, 64, 49_152, 8192)
QWEN3_30B_A3B = ModelConfig(48, 2048, 768, 32, 4, 128, 151_936, 40_960, experts=128, top_k=8)
BFLOAT16, PACKED = Storage("cuda", "bfloat16"), Storage("avx2", "int8")


def policy(step, row, config=LLAMA_8B, storage=BFLOAT16):
    roofline = replace(guessed_roofline(config, storage), read=step, row=row)
    return SloPolicy(CostModel(roofline, 1), Tuning())


def next_step(slo, prompts, chats=0):
    """Of a GPU's prefill pool. Each of `prompts` is how many of its tokens are computed."""
    cache = Mock(block_tokens=32, format=Mock(window=0))
    backend = Mock(cores=1, samples_on_device=False, caches=[cache])
    engine = Engine(LLAMA_8B, backend, [20_000], PREFILL.gpu_limits, LLAMA_8B.context, slo)
    engine.executors.append(executor := LocalExecutor(engine, deque()))
    for request, (computed, pending) in enumerate([(n, 5000) for n in prompts] + [(9, 1)] * chats):
        tokens = [request] * (computed + pending)
        engine.add(sequence := Sequence(str(request), tokens, 10**6, Sampling(), request=request))
        assert engine.scheduler.admit() == [sequence]
        sequence.computed = computed
    engine.schedule(0.0)
    return executor.in_flight[0].load


def test_a_chunk_late_in_a_long_prompt_does_not_outlast_the_watchdog():
    slo = policy(step=0.03, row=150e-6)  # A small card.
    assert slo.roofline.seconds(StepLoad().with_sequence(3000, 131_000)) > STUCK_SECONDS
    for prompts in [0], [30_000], [126_000], [0, 126_000]:
        assert slo.roofline.seconds(next_step(slo, prompts)) < 0.6


@pytest.mark.parametrize("chats", [0, 4])
def test_many_half_computed_prompts_get_as_large_a_chunk_as_one(chats):
    slo = policy(step=0.006, row=22e-6)
    assert next_step(slo, [8000] * 20, chats).rows == next_step(slo, [8000], chats).rows > 500


@pytest.mark.parametrize("step", [0.006, 0.0027])
def test_a_fast_device_keeps_gaps_and_chunks_to_a_few_of_its_own_steps(step):
    slo = policy(step, row=22e-6)
    beside, alone = next_step(slo, [0], chats=1), next_step(slo, [0])
    assert slo.roofline.seconds(beside) == pytest.approx(4 * step, rel=0.1)
    assert alone.rows * 22e-6 == pytest.approx(16 * step, rel=0.1)
    assert alone.rows % 128 == 0


@pytest.mark.parametrize(("step", "row", "rows"), [(0.05, 0.004, 120), (0.19, 0.02, 24)])
def test_a_slow_device_keeps_to_what_a_reader_notices(step, row, rows):
    slo = policy(step, row, SMOL_1_7B, PACKED)
    assert slo.bound(StepLoad(1)) == pytest.approx(max(0.1, 1.5 * step), rel=0.01)
    assert slo.chunk_rows(0, 192) == rows


def test_an_moe_has_the_time_to_read_all_its_experts_for_a_chunk():
    slo = policy(0.003, 10e-6, QWEN3_30B_A3B)
    assert next_step(slo, [0], chats=1).rows > 1000
    assert next_step(slo, [0]).rows == 4096


@pytest.mark.parametrize(
    ("storage", "weight_bytes", "kv_bytes", "attention_cost"),
    [
        (PACKED, 1, 2, 3.5),
        (BFLOAT16, 2, 2, 1.5),
        (Storage("cuda", "int8"), 1, 2, 1.5),
        (Storage("cuda", "float32"), 4, 4, 1.5),
        (Storage("cuda", "bfloat16", tensor_ranks=2), 2, 2, 1.5),
    ],
)
def test_a_context_is_priced_by_how_the_worker_holds_the_model(
    storage, weight_bytes, kv_bytes, attention_cost
):
    roofline = guessed_roofline(LLAMA_8B, storage)
    weights = 7.5e9  # Without the embedding.
    assert roofline.kv_share == pytest.approx(65_536 * kv_bytes / weights / weight_bytes, rel=0.07)
    assert roofline.attention_share == pytest.approx(262_144 * attention_cost / weights, rel=0.01)


@pytest.mark.parametrize(("pause", "learned"), [(0.001, [0.008]), (1.0, [])])
def test_a_step_ahead_is_timed_from_the_step_before_unless_the_worker_paused(pause, learned):
    seconds, tasks = [], deque()
    costs = SimpleNamespace(learn=lambda cores, load, taken: seconds.append(round(taken, 6)))
    slo = SimpleNamespace(costs=costs, roofline=Roofline(0.01, 0.001, 0, 0))
    engine = SimpleNamespace(slo=slo, layerwise=None, backend=SimpleNamespace(run=list))
    executor = LocalExecutor(engine, tasks)
    for now, is_ahead in (0.0, False), (0.007 + pause, True):
        executor.submit(Step([], [Slice(0, [1], 1, [[0]])], 1, is_ahead), 0)
        tasks.pop().done([], 0.007, now + 0.007)
    assert seconds == [0.007, *learned]
