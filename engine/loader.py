"""The back end that a device, a precision and a model imply, and loading it.

torch is imported only where it is needed, so that a quantised worker on a CPU does without it.
"""

import hashlib
import logging
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import lcm
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..bridge.messages.base import KvPrecision, Precision
from ..checkpoint.config import CheckpointError, ModelConfig
from ..checkpoint.files import Checkpoint
from ..checkpoint.store import stored
from ..kernels.native import best_isa, cpu
from ..kvcache.prefix import SPAN
from .backends.base import Backend, Capacity, FfnBackend
from .backends.build import BackendBuilder
from .backends.cpu.backend import CpuBackend, host_caches
from .backends.head import with_stored_head
from .backends.storage import RankHolding, Storage, quantization_obstacle, uneven_heads
from .quantization.packing import pack
from .quantization.recipe import QUANTIZED, Recipe
from .quantization.sharding import sharding_obstacle

if TYPE_CHECKING:
    from .executors.ranks.group import Group

log = logging.getLogger(__name__)

_GPU_BLOCK_TOKENS, _LARGEST_BLOCK = 64, 4096


@dataclass(frozen=True)
class Processor:
    """What a worker's models compute on. They take turns."""

    isa: str
    team: cpu.Team
    own_cores: int
    device: str = "cpu"
    borrowed_cores: int = 0
    group: "Group | None" = None  # That it is a rank of.
    parallel: Literal["tensor", "context"] = "tensor"  # What the ranks of a stage divide.

    @classmethod
    def with_threads(
        cls,
        seats: list[tuple[int, int]],
        busy: NDArray[np.uint8] | None = None,
        device: str = "cpu",
    ) -> Self:
        """A thread pool, with this CPU's best kernels. See `cpu.Team` for the arguments."""
        own = sum(owner < 0 for _, owner in seats)
        return cls(best_isa(), cpu.Team(seats, busy), own, device, len(seats) - own)


def storage_for(
    checkpoint: Checkpoint,
    processor: Processor,
    precision: Precision | None,
    block_tokens: int | None,
    kv_precision: KvPrecision | None = None,
    tensor_ranks: int = 1,
) -> Storage:
    """Tuned kernels that have agreed with the reference on this device, or else the reference."""
    config, device = checkpoint.config, processor.device
    devices = processor.group.devices if processor.group else [device]
    size = block_tokens or (cpu.BLOCK if "cpu" in devices else _GPU_BLOCK_TOKENS)
    if config.state:
        if block_tokens not in (None, SPAN):
            raise CheckpointError(
                f"{checkpoint.name} has a recurrent state, whose blocks have {SPAN} tokens; "
                "give no block size"
            )
        size = SPAN
    if kv_precision and (fault := uneven_heads(config, 4)):
        raise CheckpointError(
            f"{checkpoint.name} cannot have {kv_precision} KV: {fault}; give no --kv-precision"
        )
    if config.quantization and precision in ("int6", "int4"):
        log.warning(
            "%s is quantised already, so it is not rounded to %s.", checkpoint.name, precision
        )
        precision = "int8"
    if group := processor.group:
        storage = _group_storage(
            checkpoint, processor, group.stage_size, precision, size, kv_precision
        )
        return replace(storage, stages=group.stages)
    storage_on = partial(
        Storage, block_tokens=size, tensor_ranks=tensor_ranks, kv_precision=kv_precision
    )
    obstacle = quantization_obstacle(config, device)
    if precision in QUANTIZED and obstacle:
        raise CheckpointError(
            f"{checkpoint.name} cannot run in {precision}: {obstacle}; use --precision bfloat16"
        )
    if device != "cpu":
        precision = precision or _gpu_default(config, device)
    precision = precision or ("float32" if obstacle else "int8")
    if not (config.is_native or precision in QUANTIZED):
        return storage_on("transformers", precision)
    floats = sum(each.columns for each in config.tensors if each.use == "vector")
    if floats > config.parameters / 20:
        text = "%s holds %.0f%% of its weights in a way that our kernels cannot, so in floats."
        log.warning(text, checkpoint.name, 100 * floats / config.parameters)

    tuned: list[Storage] = []
    if device.startswith("cuda"):
        tuned = [storage_on("cuda", precision)]
    elif precision in QUANTIZED:
        if size != cpu.BLOCK:
            raise CheckpointError(
                f"{precision} on a CPU has blocks of {cpu.BLOCK} tokens; give no block size"
            )
        known = cpu.instruction_sets()
        tuned = [storage_on(isa, precision) for isa in known[known.index(processor.isa) :]]
    for storage in tuned:
        if not (fault := _fault_of(storage, config, processor)):
            return storage
        log.warning("The %s kernels are not used on %s: %s.", storage.kernels, device, fault)
    return storage_on("torch", "bfloat16" if precision in QUANTIZED else precision)


def pooled_storage(
    checkpoint: Checkpoint, processor: Processor, precision: Precision | None
) -> Storage:
    """Fewer than 8 bits would gain it nothing, since arithmetic bounds it."""
    if processor.device != "cpu":  # The `cuda` back end's steps end in sampling.
        log.warning("%s runs on %s in plain torch.", checkpoint.name, processor.device)
        return Storage("torch", "float32" if precision == "float32" else "bfloat16")
    return storage_for(checkpoint, processor, "int8" if precision in QUANTIZED else precision, None)


def _gpu_default(config: ModelConfig, device: str) -> Precision:
    """As the checkpoint has its weights: in `int8`, those of fewer bits keep their format."""
    keeps_format = config.quantization and not quantization_obstacle(config, device)
    return "int8" if keeps_format else "bfloat16"


def _group_storage(
    checkpoint: Checkpoint,
    processor: Processor,
    ranks: int,
    precision: Precision | None,
    size: int,
    kv_precision: KvPrecision | None,
) -> Storage:
    config, name, is_tensor = checkpoint.config, checkpoint.name, processor.parallel == "tensor"
    if not config.is_native:
        raise CheckpointError(
            f"{name} runs through transformers, which takes only 1 rank; use that"
        )
    if is_tensor and ranks not in config.tensor_sizes:
        raise CheckpointError(
            f"{ranks} tensor-parallel ranks do not divide {name}, with its {config.heads} heads "
            f"and {config.kv_heads} KV heads; use {' or '.join(map(str, config.tensor_sizes))}"
        )
    on_cpu, alone = processor.device == "cpu", replace(processor, group=None)
    if not is_tensor:
        if config.state:
            raise CheckpointError(
                f"{name} has a recurrent state, which takes its tokens in order, so it cannot be "
                "context-parallel; use tensor or pipeline ranks"
            )
        if precision in QUANTIZED:
            raise CheckpointError(
                f"the {precision} back end on {processor.device} cannot be context-parallel; "
                "give this pool the precision float32 or bfloat16, or 1 rank"
            )
        if (size := lcm(size, ranks)) > _LARGEST_BLOCK:
            raise CheckpointError(f"{ranks} ranks cannot divide such blocks; give no block size")
        precision = precision or ("float32" if on_cpu else "bfloat16")
        return Storage("torch", precision, size, context_ranks=ranks, kv_precision=kv_precision)
    wanted = precision or ("int8" if on_cpu else _gpu_default(config, processor.device))
    obstacle = wanted in QUANTIZED and sharding_obstacle(Recipe(config, wanted), ranks)
    drawback = obstacle or _drawback_of_int8_ranks(config, size)
    if on_cpu and not precision and drawback:
        log.warning("The ranks use float32: %s.", drawback)
        precision = "float32"
    elif obstacle:
        raise CheckpointError(
            f"{ranks} tensor-parallel ranks cannot divide {name}: {obstacle}; "
            "give this pool the precision bfloat16, or fewer ranks"
        )
    return storage_for(checkpoint, alone, precision, size, kv_precision, tensor_ranks=ranks)


def _drawback_of_int8_ranks(config: ModelConfig, block_tokens: int) -> str | None:
    if block_tokens != cpu.BLOCK:
        return f"blocks have {block_tokens} tokens"
    if config.experts > 1:
        return (
            "--precision int8 is far faster, but keeps an MoE off the attention path unless forced"
        )
    return None


def load_backend(
    checkpoint: Checkpoint,
    storage: Storage,
    capacity: Capacity,
    blocks: Sequence[int],
    processor: Processor,
    ranks: Sequence[RankHolding] = (),
) -> Backend:
    """`blocks` has a count for each KV group. With `ranks`, the processor's group holds it."""
    if processor.group and ranks:
        from .executors.ranks.backend import lead

        own = with_stored_head(replace(checkpoint, config=ranks[0].of(checkpoint.config)))
        whole = replace(own, config=replace(own.config, stage=None))
        return lead(processor.group, processor.team, whole, ranks, capacity, blocks)
    return _builder(with_stored_head(checkpoint), storage, processor).backend(capacity, blocks)


def load_ffn_backend(
    checkpoint: Checkpoint,
    storage: Storage,
    shards: range,
    processor: Processor,
    ranks: Sequence[RankHolding] = (),
) -> FfnBackend:
    checkpoint = with_stored_head(checkpoint)  # It shares the packed file with other workers.
    if processor.group and ranks:
        from .executors.ranks.backend import lead

        return lead(processor.group, processor.team, checkpoint, ranks, shards=shards)
    return _builder(checkpoint, storage, processor).ffn_backend(shards)


def _builder(checkpoint: Checkpoint, storage: Storage, processor: Processor) -> BackendBuilder:
    device, team, threads = processor.device, processor.team, processor.own_cores
    return BackendBuilder(checkpoint, checkpoint.config, storage, device, team, threads)


def _fault_of(storage: Storage, config: ModelConfig, processor: Processor) -> str | None:
    """A CPU's success is remembered, for that build of the kernels and that kind of processor."""
    try:
        if storage.is_packed:
            build = os.stat(cpu.__file__)
            shape = replace(config, end_tokens=frozenset(), quantization=None)
            tried = storage, shape, build.st_size, build.st_mtime_ns
            digest = hashlib.sha256(repr((tried, platform.uname())).encode()).hexdigest()[:32]
            stored(f"{digest}.trial-v1", lambda _: True, lambda _: _try(storage, config, processor))
        else:
            _try(storage, config, processor)
    except CheckpointError:
        raise
    except Exception as error:  # Also no Triton, no C compiler for it, or too old a GPU.
        if "torch" not in sys.modules:  # It could not be loaded, so nothing else will run either.
            raise
        return " ".join(str(error).split())[:300] or type(error).__name__
    return None


def _try(storage: Storage, config: ModelConfig, processor: Processor) -> None:
    import torch

    from .backends import trial
    from .backends.on_torch import device_caches
    from .quantization.unpacked import Unpacked

    config = config.per_rank(storage.tensor_ranks)
    small, isa = trial.miniature(config, processor.device != "cpu"), storage.kernels
    source, device = trial.RandomWeights(), torch.device(processor.device)
    blocks = trial.blocks_needed(small, storage.block_tokens)
    if storage.is_packed:
        recipe = Recipe(small, storage.precision)
        weights = {weight: pack(source, recipe, weight, isa) for weight in recipe.model.weights()}
        team = cpu.Team([(-1, -1)] * 2)  # The worker's own would pin this thread.
        caches = host_caches(small, storage, blocks)
        backend = CpuBackend(recipe, weights, caches, trial.CAPACITY, team, isa)
        if storage.precision != "int8":  # Or the rounding of weights would hide a fault.
            source = Unpacked(source, recipe, weights, isa)
    else:
        from .backends.cuda.backend import CudaBackend
        from .backends.cuda.weights import try_formats
        from .quantization.rounding import Rounded

        caches = device_caches(small, storage, blocks, device)
        backend = CudaBackend(small, source, caches, trial.CAPACITY, storage.precision)
        source = Rounded(source, Recipe(small, storage.precision))
        if storage.is_quantized:
            try_formats(Recipe(config, storage.precision), caches[0].like)
    error = trial.disagreement(backend, small, source, device, storage.precision)
    if not error < trial.tolerance(storage.kv_precision or storage.precision):
        raise ArithmeticError(f"their logits differ from the torch back end's by {error:.0%}")
