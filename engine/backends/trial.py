"""Trying a tuned back end against the reference, on a small random model of the same build."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from ...kvcache.prefix import blocks_for
from ..models.ops import Weight
from ..quantization.recipe import NARROW_HIDDEN_SIZE
from ..quantization.source import Source
from .base import Backend, Capacity, Sampled, SamplingParams, Slice
from .reference import TorchBackend

CAPACITY = Capacity(rows=320, outputs=40, context=320)

_WINDOW = 45
_FP8_SLACK = 3.5  # A card may run int4's long prompt in FP8, whose error is 0.17.
# Each step's (sequence, tokens): a long prompt, short ones beside it, drafts, and plain decoding.
_STEPS = [(0, 270)], [(0, 1), (1, 70)], [(0, 4), (1, 1), (2, 33)], [(0, 1), (1, 3)], [(2, 1)]


class RandomWeights:
    """The same for the same names, and scaled so that every layer matters."""

    def read(self, weight: Weight, dtype: torch.dtype | None) -> torch.Tensor:
        seeded = torch.Generator().manual_seed(zlib.crc32(repr(weight.parts).encode()))
        noise = torch.randn(weight.rows, weight.columns, generator=seeded)
        return self.scaled(weight, noise).to(dtype=dtype)

    @staticmethod
    def scaled(weight: Weight, noise: torch.Tensor) -> torch.Tensor:
        # A router is held as a vector. With those sizes, rounding would tip its softmax.
        multiplies = weight.use != "vector" or weight.is_router
        scaled = noise * weight.columns**-0.5 if multiplies else 1 + 0.2 * noise
        if weight.parts[0][0].endswith("A_log"):  # A state must last, or its faults would not show.
            scaled[0] -= 6
        return scaled

    def slabs(self, weight: Weight) -> Iterator[torch.Tensor]:
        yield self.read(weight, None)


def miniature(config: ModelConfig, on_gpu: bool = False) -> ModelConfig:
    """Kernels are specialised for a model's heads, and for which of its sizes 16 divides.

    A GPU's are also specialised for each matrix's format, so there a wide model stays wide.
    """

    def like(size: int, usual: int) -> int:
        return min(size, usual + size % 16)

    if config.encoder or not config.is_native:  # It uses hardly a kernel that Llama does not.
        config = replace(config, family="llama", parameters=0, norm_epsilon=1e-6, rope_theta=1e4)
    plain_scale = min(group.spec.head_size**-0.5 for group in config.kv_groups)
    latent = config.latent
    shared_kv = 2 * bool(config.shared_kv_layers)
    layers, dense = 2 + shared_kv, (0,) if config.dense_layers else ()
    widths = (max(config.shared_sizes),) * layers if config.shared_sizes else ()
    return replace(
        config,
        layers=layers,
        shared_kv_layers=shared_kv,
        wide_layers=min(shared_kv, config.wide_layers),
        dense_layers=dense,
        shared_sizes=tuple(like(width, 128) for width in widths),
        # Rounding would tip a softmax that is any sharper.
        attention_scale=config.attention_scale and min(config.attention_scale, plain_scale),
        hidden_size=like(config.hidden_size, NARROW_HIDDEN_SIZE if on_gpu else 256),
        intermediate_size=like(config.intermediate_size, 192),
        vocab_size=like(config.vocab_size, 9216 if on_gpu else 288),
        context=CAPACITY.context,
        windows=(_WINDOW, 0) * (layers // 2) if any(config.windows) else (),
        state_layers=(0,) if config.state else (),
        latent=latent and replace(latent, query_rank=like(latent.query_rank, 128)),
        nope_layers=(1,) if config.nope_layers else (),
        # Beside large embeddings, a layer's fault would hardly show.
        embedding_multiplier=min(2, config.embedding_multiplier),
        tied_head=False,
        encoder=None,
        pooling=None,
        quantization=None,
        tensor_ranks=1,
        # All are picked, or rounding would choose between two that are almost tied.
        experts=min(2, config.experts),
        top_k=min(2, config.experts),
        expert_groups=1,
        top_groups=1,
    )


def tolerance(precision: str) -> float:
    """Of a row's length. A fault gives about 1, and bfloat16 0.03."""
    return 1e-3 if precision == "float32" else 0.1


def blocks_needed(config: ModelConfig, block_tokens: int) -> list[int]:
    return [3 * blocks_for(CAPACITY.context, block_tokens)] * len(config.kv_groups)


def disagreement(
    backend: Backend, config: ModelConfig, source: Source, device: torch.device, precision: str
) -> float:
    """The worst row's relative error, for a back end that holds `config` with these weights."""
    counts = blocks_needed(config, size := backend.caches[0].block_tokens)
    caches = [
        DeviceCache(replace(cache.format, dtype="float32"), count, size, device)
        for cache, count in zip(backend.caches, counts, strict=True)
    ]
    reference = TorchBackend(config, source, caches, CAPACITY, 1)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(3, CAPACITY.context))
    starts, errors = [0, 0, 0], []
    for step in _STEPS:
        slices: list[Slice] = []
        slacks: list[float] = []
        for which, count in step:
            start, starts[which] = starts[which], starts[which] + count
            own = list(range(counts[0]))[which::3]
            tables = [own[::-1], own][: len(counts)]
            slices.append(
                Slice(start, tokens[which, start : start + count].tolist(), min(4, count), tables)
            )
            in_fp8 = precision == "int4" and device.type == "cuda" and which == 0
            slacks += [_FP8_SLACK if in_fp8 else 1] * slices[-1].outputs
        outputs = backend.run(slices), reference.run(slices)
        for ours, expected, slack in zip(*outputs, slacks, strict=True):
            error = np.linalg.norm(np.asarray(ours) - expected) / np.linalg.norm(expected)
            errors.append(error / slack)
    if backend.samples_on_device and not _picks_well(backend):
        return float("inf")
    return float(np.max(np.nan_to_num(errors, nan=np.inf)))


def _picks_well(backend: Backend) -> bool:
    """Over enough steps of plain decoding for it to run ahead."""
    for params in SamplingParams(0, 0, 1, 0), SamplingParams(1.3, 40, 0.9, 0.05, seed=4):
        ours, others = ([[block]] * len(backend.caches) for block in range(2))
        tokens, sampling_params = [1], [replace(params, position=i) for i in range(3)]
        for i, each in enumerate(sampling_params):
            (output,) = backend.run([Slice(i, tokens[-1:], 1, ours, (each,), runs_ahead=True)])
            tokens.append(
                output.ranked[0][0] if isinstance(output, Sampled) and output.ranked else 0
            )
        for i, each in enumerate(sampling_params):
            (logits,) = backend.run([Slice(i, [tokens[i]], 1, others)])
            if tokens[i + 1] != expected_pick(np.asarray(logits), each):
                return False
    return True


def expected_pick(logits: np.ndarray, params: SamplingParams) -> int:
    """The definition of sampling, written to be read."""
    if not params.temperature:
        return int(logits.argmax())

    def scramble(x: np.ndarray) -> np.ndarray:
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    weights = np.exp((logits.astype(np.float64) - logits.max()) / params.temperature)
    falling = np.sort(weights)[::-1]  # Equal weights are kept or cut together.
    falling = falling[falling >= falling[: params.top_k or None][-1]]
    enough = min(
        len(falling) - 1, int(np.searchsorted(falling.cumsum(), params.top_p * falling.sum()))
    )
    (kept,) = np.nonzero(weights >= max(falling[enough], params.min_p))
    noise = scramble(
        (scramble(kept.astype(np.uint64) ^ params.key % 2**32) + (params.key >> 32)) % 2**32
    )
    return int(kept[np.argmax(weights[kept] / -np.log1p(-(noise + 0.5) / 2**32))])
