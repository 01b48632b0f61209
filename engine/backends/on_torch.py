"""Making the back ends of our own model that hold their weights in torch."""

from collections.abc import Sequence

import torch

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from ..models import build_model
from ..quantization.source import Source
from .base import Capacity, FfnBackend, LayerwiseBackend
from .eager import EagerOps, WrapOps
from .reference import TorchBackend
from .storage import Storage


def device_caches(
    config: ModelConfig, storage: Storage, blocks: Sequence[int], device: torch.device | str
) -> list[DeviceCache]:
    """A context-parallel rank has its own tokens of each block."""
    size = storage.block_tokens // storage.context_ranks
    return [
        DeviceCache(kv, count, size, torch.device(device), storage.dtype)
        for kv, count in zip(storage.kv_formats(config), blocks, strict=False)
    ]


def tensor_backend(
    config: ModelConfig,
    source: Source,
    storage: Storage,
    caches: Sequence[DeviceCache],
    capacity: Capacity,
    threads: int,
    wrap: WrapOps,
) -> LayerwiseBackend:
    if storage.kernels != "cuda":
        return TorchBackend(config, source, caches, capacity, threads, wrap)
    from .cuda.backend import CudaBackend  # It needs Triton.

    return CudaBackend(config, source, caches, capacity, storage.precision, wrap)


def tensor_ffn_backend(
    config: ModelConfig, source: Source, storage: Storage, shards: range, device: str, threads: int
) -> FfnBackend:
    like = torch.empty(0, dtype=getattr(torch, storage.dtype), device=device)
    weights = build_model(config).shard_weights(shards)
    if storage.kernels != "cuda":
        return EagerOps(config, source, weights, like, threads)
    from .cuda.ops import GpuOps

    ops = GpuOps(config, source, weights, like, storage.precision)
    if like.is_cuda:
        ops.compile_ffn(shards)
    return ops
