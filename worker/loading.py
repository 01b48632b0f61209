"""From what the router deploys to engines that are ready to step."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..bridge.messages import Deployment, ModelName, Offer, Precision
from ..checkpoint.config import ModelConfig
from ..checkpoint.files import Checkpoint, find
from ..engine.backends.base import Slice
from ..engine.backends.choose import Processor, Storage, int8_obstacle, load_backend, storage_for
from ..engine.costs import Costs
from ..engine.grammar import Grammars
from ..engine.loop import Engine, Step, capacity_for
from ..engine.pace import Pace
from ..kvcache.disk import Disk
from ..kvcache.layout import block_bytes
from ..kvcache.tiers import HostMemory, Tiers
from .base import Models, Turn
from .budget import Budget, BudgetError, fit, host_cache, limits_of
from .compute import Compute
from .devices import free_memory_of
from .pool import Pool, Role

_TRIAL_ROWS = 24  # Enough on a CPU for arithmetic to set the pace. A card takes a whole chunk.


@dataclass(frozen=True)
class Loaded:
    models: Models
    offer: Offer  # With no address yet.


@dataclass(frozen=True)
class TierSettings:
    host_bytes: int | None = 0  # None leaves it to what memory there is to spare.
    disk: Path | None = None
    disk_bytes: int = 0


@dataclass(frozen=True)
class Choices:
    """What the user said of how this worker holds its models."""

    precision: Precision | None = None
    block_tokens: int | None = None
    tiers: TierSettings = TierSettings()


def load(
    pool: Pool, deployment: Deployment, budget: Budget, processor: Processor, choices: Choices
) -> Loaded:
    names: dict[Role, ModelName] = {"target": deployment.target}
    if isinstance(deployment.drafter, ModelName):
        names["drafter"] = deployment.drafter
    checkpoints: dict[Role, Checkpoint] = {
        role: find(m.name, m.revision) for role, m in names.items()
    }
    storages = _storages(checkpoints, processor, choices.precision or deployment.precision, choices)
    own = budget
    if processor.device.startswith("cuda"):
        free = min(free_memory_of(processor.device), budget.card_memory or sys.maxsize)
        own = replace(budget, free=free, workers=1, on_card=True)
    configs: dict[Role, ModelConfig] = {role: checkpoints[role].config for role in names}
    holding = fit(pool, {r: (configs[r], storages[r]) for r in names}, deployment.max_context, own)

    engines: dict[Role, Engine] = {}
    for role in holding.roles:
        limits = limits_of(pool, role, own.on_card)
        context = min(holding.context, configs[role].context)
        capacity = capacity_for(limits, context)
        try:
            backend = load_backend(
                checkpoints[role], storages[role], capacity, holding.blocks, processor
            )
        except RuntimeError as error:  # torch's own kind would need torch to be imported.
            if "out of memory" not in str(error):
                raise
            raise BudgetError(
                f"{processor.device} ran out of memory; give its workers a lower {budget.option}"
            ) from None
        cores = processor.own_cores if storages[role].is_packed else backend.cores
        pace = Pace(Costs(configs[role], cores), deployment.tuning)
        engines[role] = Engine(configs[role], backend, holding.blocks, limits, context, pace)

    identities = {role: checkpoints[role].identity for role in holding.roles}
    storage, tiers = storages[holding.roles[0]], choices.tiers
    if "target" in engines and deployment.prefix_cache:
        maker = repr((identities["target"], storage.arithmetic, processor.device[:3]))
        held, wanted = holding.memory * (not own.on_card), bool(tiers.disk or own.on_card)
        _add_tiers(
            engines["target"], host_cache(tiers.host_bytes, held, budget, wanted), tiers, maker
        )
    offer = Offer(
        pool=pool.name,
        pid=os.getpid(),
        address="",
        device=processor.device,
        kernels=storage.kernels,
        cores=processor.own_cores,
        memory=holding.memory,
        kv_blocks=holding.blocks * len(engines),
        context=holding.context,
        precision=storage.precision,
        target=identities.get("target"),
        drafter=identities.get("drafter"),
        kv_tokens=holding.blocks * storage.block_tokens,
        token_bytes=storages["target"].kv_format(configs["target"]).token_bytes,
        block_tokens=storage.block_tokens,
    )
    tokenizer = checkpoints["target"].grammar_tokenizer() if "target" in engines else None
    models = Models(
        engines.get("target"),
        engines.get("drafter"),
        ngram=deployment.drafter == "ngram",
        grammars=tokenizer and Grammars(tokenizer),
    )
    return Loaded(models, offer)


def _storages(
    checkpoints: dict[Role, Checkpoint],
    processor: Processor,
    precision: Precision | None,
    choices: Choices,
) -> dict[Role, Storage]:
    """A drafter follows its target as far as it can."""
    target = storage_for(checkpoints["target"], processor, precision, choices.block_tokens)
    if not (drafter := checkpoints.get("drafter")):
        return {"target": target}
    unable = target.precision == "int8" and int8_obstacle(drafter.config, processor.device)
    precision = None if unable else target.precision
    return {
        "target": target,
        "drafter": storage_for(drafter, processor, precision, target.block_tokens),
    }


def time_steps(models: Models, compute: Compute) -> None:
    """The router sends nothing to a worker that looks slow, so it must not join on a guess."""
    for engine in models.engines:
        cores, seconds = engine.backend.cores, []
        chunk = engine.scheduler.limits.chunk
        rows = min(max(_TRIAL_ROWS, chunk * engine.backend.picks), engine.context)
        blocks = list(range(engine.scheduler.blocks.needed_for(rows)))  # Nothing labels them.
        for count in 1, 1, 1, rows:
            compute.launch(Turn(engine, Step([], [Slice(0, [0] * count, 1, blocks)], cores)))
            seconds.append(compute.collect()[-1])
        engine.pace.costs.begin(cores, min(seconds[:-1]), rows, seconds[-1])


def _add_tiers(engine: Engine, host_bytes: int, settings: TierSettings, maker: str) -> None:
    cache, blocks = engine.backend.cache, engine.scheduler.blocks
    census, slots = blocks.index.census, host_bytes // block_bytes(cache)
    host = HostMemory(np.empty((slots, block_bytes(cache)), np.uint8), census) if slots else None
    try:
        disk = settings.disk and Disk(settings.disk, settings.disk_bytes, maker, census)
    except OSError as error:
        message = f"cannot use {settings.disk} ({error.strerror}); give --disk-cache another folder"
        raise BudgetError(message) from None
    if slots or disk:
        engine.tiers = Tiers(cache, blocks, host, disk)
