"""The back end that a precision implies: what it costs in memory, and loading it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.messages import Precision
from ...checkpoint.config import CheckpointError, ModelConfig
from ...checkpoint.files import Checkpoint
from ...kernels import best_isa, cpu, zeros
from ...kvcache.paged import PagedCache
from ...kvcache.portable import KvFormat
from ...kvcache.prefix import BLOCK_TOKENS
from ..model import weights_of
from .base import Backend, Capacity
from .native import CpuBackend
from .packed import packed_bytes


@dataclass(frozen=True)
class Processor:
    """What a worker's models compute on. They take turns."""

    isa: str
    team: cpu.Team
    own_cores: int

    @classmethod
    def seated(cls, seats: list[tuple[int, int]], busy: NDArray[np.uint8] | None = None) -> Self:
        """With this CPU's best kernels. See `cpu.Team` for the arguments."""
        return cls(best_isa(), cpu.Team(seats, busy), sum(owner < 0 for _, owner in seats))

    @property
    def tuned(self) -> bool:
        return self.isa != "portable"

    def kernels(self, precision: Precision) -> str:
        return self.isa if precision == "int8" else "torch"

    def arithmetic(self, precision: Precision) -> str:
        """Differs wherever the same tokens could give other KV."""
        return f"{precision} {self.kernels(precision)} {cpu.WEIGHT_FORMAT}"


@dataclass(frozen=True)
class Footprint:
    """Bytes."""

    weights: int
    workspace: int
    block: int


def kv_format(config: ModelConfig, precision: Precision) -> KvFormat:
    dtype = "float16" if precision == "int8" else precision
    return KvFormat(dtype, config.layers, config.kv_heads, config.head_size)


def footprint(config: ModelConfig, precision: Precision, capacity: Capacity) -> Footprint:
    kv = kv_format(config, precision)
    if precision == "int8":
        weights = packed_bytes(config)
    else:
        tensors = {weight.parts: weight.rows * weight.width for weight in weights_of(config)}
        weights = sum(tensors.values()) * kv.storage.itemsize
    # A generous count of the floats in every buffer that a row passes through.
    row = 2 * config.width + 4 * config.heads * config.head_size + 3 * config.inner_width
    floats = (
        capacity.rows * row
        + capacity.outputs * (row + config.vocabulary)
        + capacity.context * config.head_size
    )
    return Footprint(weights, 4 * floats, kv.token_bytes * BLOCK_TOKENS)


def load_backend(
    checkpoint: Checkpoint,
    precision: Precision,
    capacity: Capacity,
    blocks: int,
    processor: Processor,
) -> Backend:
    config = checkpoint.config
    cache = PagedCache(kv_format(config, precision), blocks, zeros)
    if precision != "int8":
        from .reference import TorchBackend  # int8 workers never pay for importing torch.

        return TorchBackend(checkpoint, cache, capacity, processor.own_cores)
    if config.head_size % 16:
        raise CheckpointError(
            f"{checkpoint.name} has heads of {config.head_size} numbers, and int8 needs a "
            "multiple of 16; use --precision bfloat16"
        )
    return CpuBackend(checkpoint, cache, capacity, processor.team, processor.isa)
