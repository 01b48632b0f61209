"""From what the router deploys to engines that are ready to step."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..bridge.messages import Deployment, ModelName, Offer
from ..checkpoint.config import ModelConfig
from ..checkpoint.files import find
from ..engine.backends.base import Slice
from ..engine.backends.choose import Processor, kv_format, load_backend
from ..engine.costs import Costs
from ..engine.grammar import Grammars
from ..engine.loop import Engine, Step, capacity_for
from ..engine.pace import Pace
from ..kvcache.disk import Disk
from ..kvcache.prefix import BLOCK_TOKENS
from ..kvcache.tiers import HostMemory, Tiers
from .base import Models, Turn
from .budget import Budget, BudgetError, fit, host_cache, limits_of
from .compute import Compute
from .pool import Pool, Role

_TRIAL_ROWS = 24


@dataclass(frozen=True)
class Loaded:
    models: Models
    offer: Offer  # With no address yet.


@dataclass(frozen=True)
class TierSettings:
    host_bytes: int | None = 0  # None leaves it to what memory there is to spare.
    disk: Path | None = None
    disk_bytes: int = 0


def load(
    pool: Pool, deployment: Deployment, budget: Budget, processor: Processor, tiers: TierSettings
) -> Loaded:
    names: dict[Role, ModelName] = {"target": deployment.target}
    if isinstance(deployment.drafter, ModelName):
        names["drafter"] = deployment.drafter
    checkpoints = {role: find(model.name, model.revision) for role, model in names.items()}
    configs: dict[Role, ModelConfig] = {role: checkpoints[role].config for role in names}
    holding = fit(pool, configs, deployment.precision, deployment.max_context, budget)

    engines: dict[Role, Engine] = {}
    for role in holding.roles:
        limits, context = limits_of(pool, role), min(holding.context, configs[role].context)
        capacity = capacity_for(limits, context)
        backend = load_backend(
            checkpoints[role], deployment.precision, capacity, holding.blocks, processor
        )
        pace = Pace(Costs(configs[role], processor.own_cores), deployment.tuning)
        engines[role] = Engine(configs[role], backend, holding.blocks, limits, context, pace)

    identities = {role: checkpoints[role].identity for role in holding.roles}
    kernels = processor.kernels(deployment.precision)
    if "target" in engines and deployment.prefix_cache:
        maker = (
            f"{sorted(identities['target'].items())} {processor.arithmetic(deployment.precision)}"
        )
        host_bytes = host_cache(tiers.host_bytes, holding, budget, wanted=bool(tiers.disk))
        _add_tiers(engines["target"], host_bytes, tiers, maker)
    offer = Offer(
        pool=pool.name,
        pid=os.getpid(),
        address="",
        device="cpu",
        kernels=kernels,
        cores=processor.own_cores,
        memory=holding.memory,
        kv_blocks=holding.blocks * len(engines),
        context=holding.context,
        precision=deployment.precision,
        target=identities.get("target"),
        drafter=identities.get("drafter"),
        kv_tokens=holding.blocks * BLOCK_TOKENS,
        token_bytes=kv_format(configs["target"], deployment.precision).token_bytes,
    )
    tokenizer = checkpoints["target"].grammar_tokenizer() if "target" in engines else None
    models = Models(
        engines.get("target"),
        engines.get("drafter"),
        ngram=deployment.drafter == "ngram",
        grammars=tokenizer and Grammars(tokenizer),
    )
    return Loaded(models, offer)


def time_steps(models: Models, compute: Compute) -> None:
    """The router sends nothing to a worker that looks slow, so it must not join on a guess."""
    for engine in models.engines:
        cores, seconds = engine.backend.cores, []
        rows = min(_TRIAL_ROWS, engine.context)
        for count in 1, 1, 1, rows:
            # Block 0 is empty, and stays so: nothing labels it.
            compute.launch(Turn(engine, Step([], [Slice(0, [0] * count, 1, [0])], cores)))
            seconds.append(compute.collect()[-1])
        engine.pace.costs.begin(cores, min(seconds[:-1]), rows, seconds[-1])


def _add_tiers(engine: Engine, host_bytes: int, settings: TierSettings, maker: str) -> None:
    cache, blocks = engine.backend.cache, engine.scheduler.blocks
    census, slots = blocks.index.census, host_bytes // cache.block_bytes
    host = HostMemory(np.empty((slots, cache.block_bytes), np.uint8), census) if slots else None
    try:
        disk = settings.disk and Disk(settings.disk, settings.disk_bytes, maker, census)
    except OSError as error:
        message = f"cannot use {settings.disk} ({error.strerror}); give --disk-cache another folder"
        raise BudgetError(message) from None
    if slots or disk:
        engine.tiers = Tiers(cache, blocks, host, disk)
