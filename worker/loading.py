"""From what the router deploys to engines that are ready to step."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..bridge.messages import (
    Deployment,
    FfnShards,
    KvPrecision,
    ModelName,
    Precision,
    Tuning,
    Welcome,
    WorkerInfo,
)
from ..checkpoint.config import ModelConfig
from ..checkpoint.files import Checkpoint, find
from ..checkpoint.progress import progress
from ..costs.model import CostModel, Roofline
from ..engine.backends.base import Running
from ..engine.backends.head import with_stored_head
from ..engine.backends.storage import Storage, ffn_footprint
from ..engine.grammar import GrammarPool
from ..engine.loader import (
    Processor,
    load_backend,
    load_ffn_backend,
    quantization_obstacle,
    storage_for,
)
from ..engine.loop import Engine, capacity_for
from ..engine.offload import Offload
from ..engine.quantization.recipe import DRAFTER_PRECISION, Recipe
from ..engine.slo import SloPolicy
from ..grammar.sandbox import Sandbox
from ..kvcache.disk import Disk, SplittingDisk
from ..kvcache.events import KvEvents
from ..kvcache.layout import block_bytes
from ..kvcache.tiers import HostMemory, Tiers
from .budget import (
    ROLE_NAMES,
    Budget,
    BudgetError,
    Holding,
    Stored,
    fit,
    fit_ffn_shards,
    for_models,
    host_cache,
)
from .machine.devices import free_memory_of
from .models import FfnModel, Models
from .pool import ModelRole, Pool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    models: Models
    info: WorkerInfo  # With no address yet.


@dataclass(frozen=True)
class TierSettings:
    host_bytes: int | None = 0  # None leaves it to what memory there is to spare.
    disk: Path | None = None
    disk_bytes: int = 0


@dataclass(frozen=True)
class LoadSettings:
    """What the user said of how this worker holds its models."""

    precision: Precision | None = None
    block_tokens: int | None = None
    tiers: TierSettings = TierSettings()
    kv_precision: KvPrecision | None = None


def load(
    pool: Pool, welcome: Welcome, budget: Budget, processor: Processor, settings: LoadSettings
) -> Loaded:
    deployment = welcome.deployment
    ffn_only = pool.serves_ffn and deployment.ffn_only
    prefill_only = processor.parallel == "context"
    names: dict[ModelRole, ModelName] = {"target": deployment.target}
    if isinstance(deployment.drafter, ModelName) and not (ffn_only or prefill_only):
        names["drafter"] = deployment.drafter
    checkpoints: dict[ModelRole, Checkpoint] = {
        role: find(m.name, m.revision, m.in_transformers) for role, m in names.items()
    }
    storages = _storages(checkpoints, processor, settings, deployment)
    stored: Stored = {role: (checkpoints[role].config, storages[role]) for role in names}
    threads = processor.own_cores + processor.borrowed_cores
    own = budget = for_models(pool, stored, deployment.max_context, threads, budget)
    if processor.device.startswith("cuda"):
        free = min(free_memory_of(processor.device), budget.gpu_memory or sys.maxsize)
        own = replace(budget, free=free, workers=1, ranks=1, on_gpu=True, limit=None)
    loader = _Loader(pool, checkpoints, storages, own, processor)
    if ffn_only:
        return loader.ffn_only(welcome.first_shard)
    try:
        # Weights are downloaded only once they fit. They may then show a second table to hold.
        for role in fit(pool, stored, deployment.max_context, own).roles:
            stored[role] = with_stored_head(checkpoints[role]).config, storages[role]
        holding = fit(pool, stored, deployment.max_context, own)
    except BudgetError as error:
        if not (pool.serves_ffn and checkpoints["target"].config.is_native):
            raise
        try:
            loaded = loader.ffn_only(welcome.first_shard)
        except BudgetError:
            raise error from None
        log.warning("This worker serves only the attention path: %s.", error)
        return loaded

    if holding.shortfall:
        log.info("Holding only %s: %s.", ROLE_NAMES[holding.roles[0]], holding.shortfall)
    loaded, storage = loader.engines(holding, deployment), storages["target"]
    if (target := loaded.models.target) and deployment.prefix_cache:
        arithmetic = storage.arithmetic(checkpoints["target"].config)
        maker = repr((loaded.info.target, arithmetic, processor.device[:3]))
        tiers = settings.tiers
        if own.on_gpu:  # Its budget is of the GPU's memory.
            host_bytes = host_cache(tiers.host_bytes, 0, replace(budget, chosen=None), True)
        else:
            host_bytes = host_cache(tiers.host_bytes, holding.memory, budget, bool(tiers.disk))
        _add_tiers(target, host_bytes, tiers, maker)
    return loaded


@dataclass(frozen=True)
class _Loader:
    pool: Pool
    checkpoints: dict[ModelRole, Checkpoint]
    storages: dict[ModelRole, Storage]
    budget: Budget
    processor: Processor

    def engines(self, holding: Holding, deployment: Deployment) -> Loaded:
        engines = {role: self._engine(role, holding, deployment.tuning) for role in holding.roles}
        target, ffn_model = engines.get("target"), None
        if self.pool.serves_ffn and target and target.layerwise:
            shards = range(target.config.shards)
            ffn_model = FfnModel(target.config, target.layerwise, shards, target.slo.costs)
        models = Models(
            target,
            engines.get("drafter"),
            ngram=deployment.drafter == "ngram",
            grammars=target and _grammars(self.checkpoints["target"]),
            ffn_model=ffn_model,
        )
        return Loaded(models, self._info(holding, ffn_model))

    def ffn_only(self, first: int) -> Loaded:
        checkpoint, storage = self.checkpoints["target"], self.storages["target"]
        config = checkpoint.config
        count, memory = fit_ffn_shards(self.pool, config, storage, self.budget)
        shards = range(config.shards)[min(first, config.shards - count) :][:count]
        with self._memory_errors():
            backend = load_ffn_backend(checkpoint, storage, shards, self.processor)
        ffn_model = FfnModel(config, backend, shards, self._costs(config, storage, backend))
        info = self._info(Holding((), 0, 0, memory), ffn_model)
        return Loaded(Models(None, None, ffn_model=ffn_model), info)

    def _engine(self, role: ModelRole, holding: Holding, tuning: Tuning) -> Engine:
        checkpoint, storage = self.checkpoints[role], self.storages[role]
        limits = self.pool.limits_of(role, self.budget.on_gpu, storage.context_ranks)
        context = min(holding.context, checkpoint.config.context)
        capacity, blocks = capacity_for(limits, context), holding.counts[role]
        with self._memory_errors(), _progress(checkpoint, storage):
            backend = load_backend(checkpoint, storage, capacity, blocks, self.processor)
        costs = self._costs(checkpoint.config, storage, backend)
        slo = SloPolicy(costs, tuning, chunk_scale=storage.context_ranks)
        return Engine(checkpoint.config, backend, blocks, limits, context, slo)

    def _costs(self, config: ModelConfig, storage: Storage, backend: Running) -> CostModel:
        cores = self.processor.own_cores if storage.is_packed else backend.cores
        return CostModel(guessed_roofline(config, storage), cores)

    def _info(self, holding: Holding, ffn_model: FfnModel | None) -> WorkerInfo:
        target, processor, ffn_shards = self.checkpoints["target"], self.processor, None
        identities = {role: self.checkpoints[role].identity for role in holding.roles}
        storage, config = self.storages[(*holding.roles, "target")[0]], target.config
        if ffn_model:
            shards, row_bytes = ffn_model.shards, config.ffn_row_bytes
            held = shards.start, shards.stop
            layers = len(config.expert_layers)
            ffn_shards = FfnShards(target.identity, held, config.shards, layers, row_bytes)
        formats = self.storages["target"].kv_formats(config)
        return WorkerInfo(
            pool=self.pool.name,
            pid=os.getpid(),
            address="",
            device=processor.device,
            kernels=storage.kernels if config.is_native else "transformers",
            cores=processor.own_cores,
            memory=holding.memory,
            kv_blocks=sum(map(sum, holding.counts.values())),
            context=holding.context,
            precision=storage.precision,
            target=identities.get("target"),
            drafter=identities.get("drafter"),
            kv_tokens=max(1, holding.blocks * storage.block_tokens),
            token_bytes=sum(kv.token_bytes for kv in formats),
            block_tokens=storage.block_tokens,
            ffn_shards=ffn_shards,
            ranks=storage.ranks,
            prefill_only=storage.context_ranks > 1,
            borrowed_cores=processor.borrowed_cores * storage.is_packed,
            kv_dtype=storage.kv_formats(config)[0].dtype,
            quantization=config.quantization.name if config.quantization else None,
            window=formats[-1].window,
            window_token_bytes=sum(kv.token_bytes for kv in formats if kv.window),
            short_context=config.short_context,
        )

    @contextmanager
    def _memory_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # torch's own kind would need torch to be imported.
            if "out of memory" not in str(error):
                raise
            device, option = self.processor.device, self.budget.option
            raise BudgetError(
                f"{device} ran out of memory; give its workers a lower {option}"
            ) from None


def guessed_roofline(config: ModelConfig, storage: Storage) -> Roofline:
    """Steps teach the cost model its two speeds, but not what a context costs beside them."""
    kv = storage.kv_formats(config)[0]
    weight_bytes, kv_bytes = storage.float_bytes, kv.head_bytes / kv.head_size
    if config.is_native:  # One shard stands for all matrices: the embedding is hardly read.
        numbers = config.per_rank(storage.tensor_ranks).expert_size(0) * 3 * config.hidden_size
        weight_bytes = ffn_footprint(config, storage, range(1)).weights / numbers
    elif storage.is_quantized:
        weight_bytes = Recipe(config, storage.precision).bits_per_weight / 8
    return Roofline.guessed(config, weight_bytes, kv_bytes, integer_products=storage.is_packed)


def _storages(
    checkpoints: dict[ModelRole, Checkpoint],
    processor: Processor,
    settings: LoadSettings,
    deployment: Deployment,
) -> dict[ModelRole, Storage]:
    """A drafter follows its target as far as it can, but has its own number of bits."""
    precision = settings.precision or deployment.precision
    kv = settings.kv_precision or deployment.kv_precision
    target = storage_for(checkpoints["target"], processor, precision, settings.block_tokens, kv)
    if target.kernels == "portable":
        log.warning("This CPU has no tuned kernels, so this worker will be slow.")
    if not (drafter := checkpoints.get("drafter")):
        return {"target": target}
    unable = target.is_quantized and quantization_obstacle(drafter.config, processor.device)
    integers = "int8" if drafter.config.quantization else DRAFTER_PRECISION
    precision = None if unable else integers if target.is_quantized else target.precision
    alone = replace(processor, group=None)
    own = storage_for(drafter, alone, precision, target.block_tokens, kv)
    return {"target": target, "drafter": own}


def _progress(checkpoint: Checkpoint, storage: Storage) -> AbstractContextManager[None]:
    if storage.is_packed:  # Packing has a bar, and mapping the result is quick.
        return nullcontext()
    return progress(f"Loading {checkpoint.name} on the {storage.kernels} back end")


def _grammars(checkpoint: Checkpoint) -> GrammarPool:
    """llguidance's tokenizer is slow to build, so it is asked only to guess a missing end token."""
    ends = sorted(checkpoint.config.end_tokens)
    if not ends and (guessing := checkpoint.grammar_tokenizer()):
        ends = guessing.eos_tokens
    sandbox = Sandbox(checkpoint.tokenizer().to_str(), checkpoint.config.vocab_size, ends)
    return GrammarPool(sandbox, time.monotonic)


def _add_tiers(engine: Engine, host_bytes: int, settings: TierSettings, maker: str) -> None:
    """The KV groups divide the host's memory as they do the device's."""
    caches, pools = engine.backend.caches, engine.scheduler.kv.pools
    held = sum(pool.total * block_bytes(cache) for cache, pool in zip(caches, pools, strict=True))
    slots = [pool.total * host_bytes // held for pool in pools]
    if not (all(slots) or settings.disk):
        return
    tiers: list[Tiers] = []
    for group, (cache, pool, count) in enumerate(zip(caches, pools, slots, strict=True)):
        memory, events = np.empty((count, block_bytes(cache)), np.uint8), pool.index.events
        host = HostMemory(memory, events) if count else None
        disk = _disk(settings, maker, engine.config, group, events)
        tiers.append(Tiers(cache, pool, host, disk, time.monotonic))
    engine.offload = Offload(engine.scheduler, tiers)


def _disk(
    settings: TierSettings, maker: str, config: ModelConfig, group: int, events: KvEvents
) -> Disk | None:
    if not settings.disk:
        return None
    try:
        whole = Disk(settings.disk, settings.disk_bytes, maker, events)
        if len(config.kv_groups) == 1:
            return whole
        return SplittingDisk(whole, config.kv_groups[group].layers, config.layers, events)
    except OSError as error:
        message = f"cannot use {settings.disk} ({error.strerror}); give --disk-cache another folder"
        raise BudgetError(message) from None
