"""From what the router deploys to engines that are ready to step."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec

from ..bridge.messages.base import KvPrecision, Precision
from ..bridge.messages.membership import (
    Deployment,
    FfnShards,
    ModelName,
    StageInfo,
    Welcome,
    WorkerInfo,
)
from ..checkpoint.config import ModelConfig
from ..checkpoint.files import Checkpoint, find
from ..checkpoint.progress import progress
from ..costs.model import CostModel, Roofline
from ..engine.backends.base import Running
from ..engine.backends.head import with_stored_head
from ..engine.backends.storage import (
    RankHolding,
    Storage,
    ffn_footprint,
    group_kv_formats,
    quantization_obstacle,
)
from ..engine.grammar import GrammarPool
from ..engine.loader import (
    Processor,
    load_backend,
    load_ffn_backend,
    storage_for,
)
from ..engine.loop import Engine, capacity_for
from ..engine.quantization.recipe import DRAFTER_PRECISION, Recipe
from ..engine.slo import SloPolicy
from ..engine.speculation.suffixes import CPU_TOKENS, GPU_TOKENS, SuffixIndex
from ..grammar.sandbox import Sandbox
from ..kvcache.prefix import SPAN
from .budget import (
    ROLE_NAMES,
    Budget,
    BudgetError,
    Holding,
    Stored,
    fit_ffn_shards,
    for_models,
)
from .learned.staging import stage
from .learned.updater import DrafterUpdater
from .models import FfnModel, Models
from .pool import ModelRole, Pool
from .ranks.advice import pipeline_advice
from .ranks.stages import Division, divide
from .ranks.survey import Rank, RankSettings, Survey, survey
from .tiers import TierSettings, add_tiers

log = logging.getLogger(__name__)

_USUAL_ROWS = {"prefill": 48, "decode": 4}  # In a step, for comparing the speeds of ranks.


@dataclass(frozen=True)
class Loaded:
    models: Models
    info: WorkerInfo  # With no address yet.
    updater: DrafterUpdater | None = None


@dataclass(frozen=True)
class LoadSettings:
    """What the user said of how this worker holds its models."""

    precision: Precision | None = None
    block_tokens: int | None = None
    tiers: TierSettings = field(default_factory=TierSettings)
    kv_precision: KvPrecision | None = None


def load(
    pool: Pool, welcome: Welcome, budget: Budget, processor: Processor, settings: LoadSettings
) -> Loaded:
    deployment = welcome.deployment
    if deployment.ffn_only and processor.group and processor.group.stages > 1:
        raise BudgetError(
            "a pipeline does not serve the attention path; choose another --path, or give no "
            "--pipeline-parallel: decode workers divide the feed-forward layers by themselves"
        )
    loader = _Loader.surveyed(pool, deployment, budget, processor, settings)
    if deployment.ffn_only and not pool.needs_target:
        return loader.ffn_only(welcome.first_shard)
    config, storage = loader.stored["target"]
    if deployment.ffn_only and config.is_native and not storage.runs_layerwise(config):
        log.info("This worker holds no experts: its ranks would sum them in another order.")
        loader = loader.without_experts()
    try:
        division = loader.division()
    except BudgetError as error:
        if not config.is_native:
            raise
        if not pool.needs_target and storage.stages == 1:
            return loader.ffn_instead(error, welcome.first_shard)
        loader, division = loader.attention_instead(error)
    loaded = loader.engines(division)
    if (target := loaded.models.target) and deployment.prefix_cache:
        maker = loader.kv_maker(loaded.info)
        add_tiers(target, loader.ranks, division.holdings, settings.tiers, maker)
    return loaded


@dataclass(frozen=True)
class _Loader:
    pool: Pool
    deployment: Deployment
    checkpoints: dict[ModelRole, Checkpoint]
    storages: dict[ModelRole, Storage]
    ranks: list[Rank]
    processor: Processor

    @classmethod
    def surveyed(
        cls,
        pool: Pool,
        deployment: Deployment,
        budget: Budget,
        processor: Processor,
        settings: LoadSettings,
    ) -> "_Loader":
        checkpoints = _checkpoints(pool, deployment, processor)
        kv, rows = settings.kv_precision or deployment.kv_precision, _USUAL_ROWS[pool.name]
        question = Survey(deployment.target, deployment.precision, kv, settings.block_tokens, rows)
        own = RankSettings(budget, settings.precision)
        ranks = survey(question, checkpoints["target"], own, processor)
        storages = _storages(checkpoints, processor, ranks[0].storage)
        loader = cls(pool, deployment, checkpoints, storages, ranks, processor)
        return replace(loader, ranks=[*map(loader._with_overhead, ranks)])

    @property
    def stored(self) -> Stored:
        return {role: (each.config, self.storages[role]) for role, each in self.checkpoints.items()}

    def division(self) -> Division:
        """Weights are downloaded only once they fit. They may then show a second table to hold."""
        stored, max_context = dict(self.stored), self.deployment.max_context
        first = divide(self.pool, stored, max_context, self.ranks)
        for role in first.holding.roles:
            if self.storages[role].stages == 1:  # A pipeline has a table at each end anyway.
                stored[role] = with_stored_head(self.checkpoints[role]).config, self.storages[role]
        return (
            first if stored == self.stored else divide(self.pool, stored, max_context, self.ranks)
        )

    def ffn_instead(self, error: BudgetError, first_shard: int) -> Loaded:
        try:
            loaded = self.ffn_only(first_shard)
        except BudgetError:
            raise error from None
        log.warning("This worker serves only the attention path: %s.", error)
        return loaded

    def without_experts(self) -> "_Loader":
        target = self.checkpoints["target"]
        target = replace(target, config=replace(target.config, holds_experts=False))
        return replace(self, checkpoints={**self.checkpoints, "target": target})

    def attention_instead(self, error: BudgetError) -> tuple["_Loader", Division]:
        """On that path, the experts can be left to others. Else the error says what would work."""
        loader, max_context, ways = self.without_experts(), self.deployment.max_context, ""
        if self.storages["target"].stages == 1 and self.processor.parallel == "tensor":
            with suppress(BudgetError):
                if self.deployment.ffn_only:
                    division = loader.division()
                    log.warning("This worker holds no feed-forward weights: %s.", error)
                    return loader, division
                divide(self.pool, loader.stored, max_context, self.ranks)
                ways = "; or use --path attention, where decode workers hold most of the weights"
        ways += pipeline_advice(self.pool, self.stored, self.deployment, self.ranks)
        raise BudgetError(f"{error}{ways}") from None

    def engines(self, division: Division) -> Loaded:
        holding = division.holding
        if holding.shortfall:
            log.info("Holding only %s: %s.", ROLE_NAMES[holding.roles[0]], holding.shortfall)
        # The drafter goes first: packing it beside the target would pass the budget.
        engines = {role: self._engine(role, division) for role in holding.roles[::-1]}
        target, ffn_model = engines.get("target"), None
        if self.pool.serves_ffn and target and target.layerwise and target.config.holds_experts:
            shards = range(target.config.shards)
            ffn_model = FfnModel(target.config, target.layerwise, shards, target.slo.costs)
        models = Models(
            target,
            engines.get("drafter"),
            suffixes=self._suffix_index([*engines.values()]),
            grammars=target and _grammars(self.checkpoints["target"]),
            ffn_model=ffn_model,
        )
        info = msgspec.structs.replace(self._info(holding, models), stages=self._stages(division))
        return Loaded(models, info, models.drafter and self._updater(models.drafter))

    def ffn_only(self, first: int) -> Loaded:
        checkpoint, storage = self.checkpoints["target"], self.storages["target"]
        config = checkpoint.config
        count, memory = min(
            fit_ffn_shards(self.pool, config, r.storage, r.budget) for r in self.ranks
        )
        shards = range(config.shards)[min(first, config.shards - count) :][:count]
        ranks = [RankHolding(rank.storage) for rank in self.ranks]
        with self._memory_errors():
            backend = load_ffn_backend(checkpoint, storage, shards, self.processor, ranks)
        ffn_model = FfnModel(config, backend, shards, self._costs(config, storage, backend))
        models = Models(None, None, ffn_model=ffn_model)
        return Loaded(models, self._info(Holding((), 0, 0, memory), models))

    def kv_maker(self, info: WorkerInfo) -> str:
        """Differs wherever the same tokens could give another block of KV."""
        config = self.checkpoints["target"].config
        kinds = [(rank.storage.arithmetic(config), rank.device[:3]) for rank in self.ranks]
        unlike = (kinds, [stage.layers for stage in info.stages]) if len(set(kinds)) > 1 else ()
        return repr((info.target, *kinds[0], *unlike))

    def _with_overhead(self, rank: Rank) -> Rank:
        threads, leads = rank.cores + self.processor.borrowed_cores, rank is self.ranks[0]
        models = self.pool, self.stored, self.deployment.max_context
        own = for_models(*models, threads, rank.budget, leads)
        host = for_models(*models, threads, rank.host_budget, leads)
        return msgspec.structs.replace(rank, budget=own, host_budget=host)

    def _engine(self, role: ModelRole, division: Division) -> Engine:
        checkpoint, storage, holding = self.checkpoints[role], self.storages[role], division.holding
        config, ranks = checkpoint.config, division.ranks if role == "target" else ()
        limits = division.pool.limits_of(role, self.ranks[0].budget.on_gpu, storage.context_ranks)
        context = min(holding.context, config.context)
        capacity, blocks = capacity_for(limits, context), holding.counts[role]
        with self._memory_errors(), _progress(checkpoint, storage):
            backend = load_backend(checkpoint, storage, capacity, blocks, self.processor, ranks)
        costs = self._costs(config, storage, backend)
        slo = SloPolicy(costs, self.deployment.tuning, storage.context_ranks, storage.stages)
        return Engine(config, backend, blocks, limits, context, slo, storage.runs_layerwise(config))

    def _updater(self, drafter: Engine) -> DrafterUpdater:
        held = drafter, self.checkpoints["drafter"], self.storages["drafter"], self.processor
        return DrafterUpdater(drafter, self.deployment.target.name, partial(stage, *held))

    def _suffix_index(self, engines: list[Engine]) -> SuffixIndex | None:
        if not engines or self.deployment.drafter == "none":
            return None
        tokens = GPU_TOKENS if self.ranks[0].budget.on_gpu else CPU_TOKENS
        vocabulary = min(engine.config.vocab_size for engine in engines)
        runs_ahead = any(engine.backend.samples_on_device for engine in engines)
        return SuffixIndex(tokens, vocabulary, runs_ahead)

    def _stages(self, division: Division) -> list[StageInfo]:
        stages: dict[tuple[int, int], StageInfo] = {}
        for rank, (own, layers), holding in zip(
            self.ranks, division.ranks, division.holdings, strict=False
        ):
            if layers and layers not in stages:
                device = rank.device, own.kernels, own.precision, rank.cores
                stages[layers] = StageInfo(layers, rank.host, *device, holding.memory)
        return [stages[layers] for layers in sorted(stages)]

    def _costs(self, config: ModelConfig, storage: Storage, backend: Running) -> CostModel:
        cores = self.processor.own_cores if storage.is_packed else backend.cores
        return CostModel(guessed_roofline(config, storage), cores)

    def _info(self, holding: Holding, models: Models) -> WorkerInfo:
        target, processor, ffn_shards = self.checkpoints["target"], self.processor, None
        identities = {role: self.checkpoints[role].identity for role in holding.roles}
        storage, config = self.storages[(*holding.roles, "target")[0]], target.config
        if ffn_model := models.ffn_model:
            shards, row_bytes = ffn_model.shards, config.ffn_row_bytes
            held = shards.start, shards.stop
            layers = len(config.expert_layers)
            ffn_shards = FfnShards(target.identity, held, config.shards, layers, row_bytes)
        formats = group_kv_formats(config, [rank.storage for rank in self.ranks])
        return WorkerInfo(
            pool=self.pool.name,
            pid=os.getpid(),
            address="",
            device=processor.device,
            kernels=storage.kernels if config.is_native else "transformers",
            cores=processor.own_cores,
            memory=holding.memory,
            kv_blocks=sum(map(sum, holding.counts.values())),
            max_chunk=models.target.scheduler.limits.chunk if models.target else 1,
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
            kv_dtype=formats[0].dtype,
            quantization=config.quantization.name if config.quantization else None,
            window=formats[-1].window,
            window_token_bytes=sum(kv.token_bytes for kv in formats if kv.window),
            state_bytes=sum(kv.block_bytes(SPAN) for kv in formats if kv.is_recurrent),
            short_context=config.short_context,
            runs_layerwise=storage.runs_layerwise(config),
            holds_experts=config.holds_experts,
            has_free_role=self.pool.has_free_role and config.holds_experts,
        )

    @contextmanager
    def _memory_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # torch's own kind would need torch to be imported.
            if "out of memory" not in str(error):
                raise
            device, option = self.processor.device, self.ranks[0].budget.option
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


def _checkpoints(
    pool: Pool, deployment: Deployment, processor: Processor
) -> dict[ModelRole, Checkpoint]:
    ffn_only = deployment.ffn_only and not pool.needs_target
    never_drafts = ffn_only or processor.parallel == "context"
    names: dict[ModelRole, ModelName] = {"target": deployment.target}
    if isinstance(deployment.drafter, ModelName) and not never_drafts:
        names["drafter"] = deployment.drafter
    return {role: find(m.name, m.revision, m.in_transformers) for role, m in names.items()}


def _storages(
    checkpoints: dict[ModelRole, Checkpoint], processor: Processor, target: Storage
) -> dict[ModelRole, Storage]:
    """A drafter follows its target as far as it can, but has its own number of bits."""
    if target.kernels == "portable":
        log.warning("This CPU has no tuned kernels, so this worker will be slow.")
    if not (drafter := checkpoints.get("drafter")):
        return {"target": target}
    unable = target.is_quantized and quantization_obstacle(drafter.config, processor.device)
    integers = "int8" if drafter.config.quantization else DRAFTER_PRECISION
    precision = None if unable else integers if target.is_quantized else target.precision
    alone = replace(processor, group=None)
    own = storage_for(drafter, alone, precision, target.block_tokens, target.kv_precision)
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
