"""Triton's kernels, in its interpreter."""

import numpy as np
import pytest
import torch

from twinpool.engine.backends.attention import PagedAttention, Scoring
from twinpool.engine.backends.base import CHOICES, Capacity, SamplingParams, Slice
from twinpool.engine.sampling import Sampler
from twinpool.kvcache.device import DeviceCache
from twinpool.kvcache.layout import KvFormat

pytest.importorskip("triton", reason="Triton runs only on Linux")
from twinpool.checkpoint.config import ModelConfig
from twinpool.engine.backends.cuda.inputs import Layout, Shape
from twinpool.engine.backends.cuda.paged import KernelAttention
from twinpool.kernels.gpu import matmul, sampling, tiling
from twinpool.kernels.gpu.launch import Card

CPU, H100 = torch.device("cpu"), Card(90, 132, 227 << 10)
TILING = tiling.Tiling.of(32, 8, 256, H100)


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
    counts, candidates = set(), sampling._candidates

    def counted(scores, kept, first, count, *others):
        counts.add(count.handle.data.item())
        return candidates(scores, kept, first, count, *others)

    monkeypatch.setattr(sampling, "_candidates", counted)
    logits = np.random.default_rng(0).normal(size=32768).astype(np.float32)
    logits[:10] += 15  # The likeliest tokens are often neighbours.
    ranked_on_device(logits, [SamplingParams(1, *cuts, 0)])
    assert 0 < max(counts) <= 24  # Of 512 buckets.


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
