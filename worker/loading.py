"""From what the router deploys to engines that are ready to step."""

import os
from dataclasses import dataclass

from ..bridge.messages import Deployment, ModelName, Offer
from ..checkpoint.config import ModelConfig
from ..checkpoint.files import find
from ..engine.backends.choose import Processor, load_backend
from ..engine.costs import Costs
from ..engine.grammar import Grammars
from ..engine.loop import Engine, capacity_for
from ..engine.pace import Pace
from .base import Models
from .budget import Budget, fit, limits_of
from .pool import Pool, Role


@dataclass(frozen=True)
class Loaded:
    models: Models
    offer: Offer  # With no address yet.


def load(pool: Pool, deployment: Deployment, budget: Budget, processor: Processor) -> Loaded:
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
    offer = Offer(
        pool=pool.name,
        pid=os.getpid(),
        address="",
        device="cpu",
        kernels=processor.isa if deployment.precision == "int8" else "torch",
        cores=processor.own_cores,
        memory=holding.memory,
        kv_blocks=holding.blocks * len(engines),
        context=holding.context,
        precision=deployment.precision,
        target=identities.get("target"),
        drafter=identities.get("drafter"),
    )
    tokenizer = checkpoints["target"].grammar_tokenizer() if "target" in engines else None
    models = Models(
        engines.get("target"),
        engines.get("drafter"),
        ngram=deployment.drafter == "ngram",
        grammars=tokenizer and Grammars(tokenizer),
    )
    return Loaded(models, offer)
