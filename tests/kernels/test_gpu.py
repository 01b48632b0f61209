"""Triton's kernels, in its interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from twinpool.engine.backends.attention import PagedAttention, Scoring
from twinpool.engine.backends.base import CHOICES, Capacity, SamplingParams, Slice
from twinpool.engine.backends.eager import EagerOps
from twinpool.engine.backends.trial import RandomWeights
from twinpool.engine.models import build_model
from twinpool.engine.models.ops import Weight
from twinpool.engine.sampling import Sampler
from twinpool.kvcache.device import DeviceCache
from twinpool.kvcache.layout import KvFormat

pytest.importorskip("triton", reason="Triton runs only on Linux")
from twinpool.checkpoint.config import ModelConfig
from twinpool.engine.backends.cuda.inputs import Layout, Shape
from twinpool.engine.backends.cuda.ops import GpuOps
from twinpool.engine.backends.cuda.paged import KernelAttention
from twinpool.kernels.gpu import matmul, routing, sampling, tiling
from twinpool.kernels.gpu.launch import Card

CPU, H100 = torch.device("cpu"), Card(90, 132, 227 << 10)
TILING = tiling.Tiling.of(32, 8, 256, H100)
MOE = ModelConfig(1, 64, 64, 2, 1, 16, 64, 64, 1e-5, 1e4, family="qwen3_moe", experts=18, top_k=4)


def ranked_on_device(logits, all_params):
    rows, vocabulary = len(all_params), len(logits)
    layout = Layout(Capacity(rows, rows, 64), 64, [TILING])
    inputs, slices = (
        np.zeros(layout.size, np.int32),
        [Slice(0, [0], 1, [[0]], (p,)) for p in all_params],
    )
    layout.write(slices, Shape(rows, rows, False), inputs)
    inputs, sampler = torch.from_numpy(inputs), sampling.Sampler(rows, vocabulary, CHOICES, CPU)
    sections = (inputs[layout.starts[name] :] for name in ("outputs", "sampling"))
    sampler.run(torch.tensor(logits).repeat(rows, 1), *sections, inputs)
    pairs = (zip(*row, strict=True) for row in sampler.ranked.tolist())
    return [[(int(token), score) for token, score in row if score > -np.inf] for row in pairs]


@pytest.mark.parametrize("spread", [0.2, 3])
def test_the_device_ranks_as_the_cpu_does(spread):
    """Rounded as a card's logits are, so that many are tied."""
    noise = torch.randn(9000, generator=torch.Generator().manual_seed(0))
    logits = (spread * noise).bfloat16().float().numpy()
    cuts = (0, 1, 0), (40, 1, 0), (0, 0.8, 0), (200, 0.9, 0.02), (1, 1, 0), (0, 0, 0), (0, 1, 0.5)
    all_params = [SamplingParams(0.7, *cut, seed) for seed, cut in enumerate(cuts)]
    all_params += SamplingParams(0, 3, 0.5, 0), SamplingParams(2, 0, 1, 0, seed=9)
    for ours, params in zip(ranked_on_device(logits, all_params), all_params, strict=True):
        ours, expected = np.array(ours), np.array(Sampler(len(logits)).rank(logits, params))
        assert ours[:, 0].tolist() == expected[:, 0].tolist(), params
        np.testing.assert_allclose(np.diff(ours[:, 1]), np.diff(expected[:, 1]), atol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_numbers_rank_no_token(value):
    all_params = [SamplingParams(0, 0, 1, 0), SamplingParams(1, 0, 0.9, 0)]
    assert ranked_on_device(np.full(100, value, np.float32), all_params) == [[], []]


@pytest.mark.parametrize("cuts", [(20, 0.8), (0, 0.9)])
def test_top_k_and_top_p_search_only_a_part_of_the_vocabulary(monkeypatch, cuts):
    counts, worth_above = set(), sampling._worth_above

    def counted(listed, count, *others):
        counts.add(count.handle.data.item())
        return worth_above(listed, count, *others)

    monkeypatch.setattr(sampling, "_worth_above", counted)
    logits = np.random.default_rng(0).normal(size=32768).astype(np.float32)
    logits[:10] += 15  # The likeliest tokens are often neighbours.
    ranked_on_device(logits, [SamplingParams(1, *cuts, 0)])
    assert 0 < max(counts) <= 40  # Tokens.


@pytest.mark.parametrize("columns", [1024, 4096, 28672])
def test_a_decode_steps_product_has_a_program_for_nearly_every_processor(columns):
    tile = matmul.Tile.of(1, columns, 32, H100)
    assert columns // tile.columns * tile.splits >= 128


@pytest.mark.parametrize(("sequences", "rows"), [(1, 1), (4, 5), (40, 1), (1, 64)])
def test_attention_at_a_long_context_fills_the_card(sequences, rows):
    plan = TILING.plan(tiling.Queries(i * rows, rows, 32000, 0) for i in range(sequences))
    tiles = plan[tiling.MERGE] - plan[tiling.DECODE]
    assert tiles * 8 >= 0.95 * H100.processors * (1 if rows > 16 else 2)
    assert len(plan) <= TILING.most_numbers(sequences * rows)


def test_a_long_context_among_short_ones_is_divided_the_most():
    contexts = [32000] + [100] * 60
    plan = TILING.plan(tiling.Queries(i, 1, context, 0) for i, context in enumerate(contexts))
    records = np.reshape(plan, (-1, tiling.FIELDS))[plan[tiling.DECODE] : plan[tiling.PREFILL]]
    assert max(records[:, 2] / records[:, 5]) < 1200  # Keys for one program.


@pytest.mark.parametrize(
    ("block", "window", "cap"), [(64, 0, None), (32, 150, None), (128, 0, 2.0)]
)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_attention_agrees_with_torchs(block, window, cap, dtype):
    config = ModelConfig(1, 64, 64, 3, 1, 24, 64, 2048, 1e-5, 1e4, windows=(window,))
    cache = DeviceCache(KvFormat(dtype, 1, 1, 24), 64, block, CPU, "float32")
    seeded = torch.Generator().manual_seed(0)
    cache.kv[:] = cache.encoded(torch.randn(*cache.kv.shape[:-1], 24, generator=seeded))
    blocks = torch.randperm(64, generator=seeded).tolist()
    spans = (700, 1), (0, 3), (600, 50), (63, 9)
    tables = blocks[:24], blocks[24:25], blocks[25:50], blocks[50:]
    slices = [Slice(at, [0] * n, 1, [table]) for (at, n), table in zip(spans, tables, strict=True)]
    query, *kv = (torch.randn(63, heads, 24, generator=seeded) for heads in (3, 1, 1))
    scoring = Scoring(0.3, cap, torch.tensor([6.0, -1.0, 3.0]) if block == 64 else None)
    ours, expected = (
        step(config, [cache], slices)(0, query, kv, scoring)
        for step in (KernelAttention, PagedAttention)
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("is_sigmoid", "groups", "has_vectors"), [(False, 1, False), (False, 3, True), (True, 3, True)]
)
def test_experts_are_picked_as_torch_picks_them(is_sigmoid, groups, has_vectors):
    config = replace(
        MOE, expert_groups=groups, top_groups=min(2, groups), norm_topk_prob=is_sigmoid
    )
    vectors = [Weight.vector(config.experts, name) for name in "abc" if has_vectors]
    router = replace(
        build_model(config).ffns[0].router,
        **dict(zip(["bias", "correction", "expert_scales"], vectors, strict=False)),
        is_sigmoid=is_sigmoid,
        input_scale=0.7,
        output_scale=2.5,
    )
    held = config, RandomWeights(), [router.gate, *vectors], torch.empty(0)
    h = torch.randn(30, config.hidden_size, generator=torch.manual_seed(0))
    ids, weights = GpuOps(*held, "float32")._route(torch.cat([h, h[:1] * np.nan]), router)
    expected_ids, expected_weights = EagerOps(*held)._route(h, router)
    assert ids[:-1].tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights[:-1], expected_weights)
    assert len({*ids[-1].tolist()} & {*range(config.experts)}) == config.top_k


def test_each_row_gets_back_the_outputs_of_its_own_experts_and_padding_gets_none():
    seeded, rows = torch.manual_seed(0), 400
    ids = torch.rand(rows, 6, generator=seeded).topk(3).indices.int()
    x, weights = torch.randn(rows, 5, generator=seeded), torch.rand(rows, 3, generator=seeded)
    live, counts = torch.arange(rows - 8, -8, -1).int(), torch.ones(6, dtype=torch.int64)
    choices = routing.sort(ids, live, counts)
    outputs = x[choices.rows] * (1 + choices.experts[:, None])
    outputs[choices.edges[-1] :] = np.nan
    expected = x * (weights * (1 + ids)).sum(1, keepdim=True) * (live[:, None] >= 0)
    torch.testing.assert_close(routing.mix(outputs, weights, choices), expected)
    assert (counts - 1).tolist() == choices.edges.diff().tolist()
    assert (counts - 1).tolist() == ids[live >= 0].flatten().bincount().tolist()
