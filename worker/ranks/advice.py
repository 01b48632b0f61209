"""The commands that would serve a model which fits in no one worker."""

import shlex

from ...bridge.messages.membership import Deployment
from ...bridge.secret import VARIABLE
from ..budget import Stored, size_text
from ..pool import Pool
from .stages import machines_needed
from .survey import Rank


def pipeline_advice(pool: Pool, models: Stored, deployment: Deployment, ranks: list[Rank]) -> str:
    """For the end of an error. Empty unless more machines like its smallest would do."""
    rank = min(ranks, key=lambda rank: rank.budget.chosen or rank.budget.free)
    count = machines_needed(pool, models, deployment.max_context, rank) or 0
    if count <= len({each.host for each in ranks}):
        return ""
    storage, chosen = rank.storage, rank.budget.chosen
    router = _words(
        f"twinpool router {shlex.quote(deployment.target.name)} --bridge tcp://0.0.0.0:8100",
        precision=storage.precision,
        kv_precision=storage.kv_precision,
        max_context=deployment.max_context,
    )
    worker = _words(
        "twinpool prefill --router tcp://ROUTER:8100",
        pipeline_parallel=count,
        group="big",
        group_address="OWN_ADDRESS",
        memory=chosen and size_text(chosen),
    )
    return (
        f"; or divide it among {count} such machines: with one {VARIABLE} on all, run "
        f"`{router}` on one, and `{worker}` on each"
    )


def _words(command: str, **options: object) -> str:
    given = (f"--{name.replace('_', '-')} {value}" for name, value in options.items() if value)
    return " ".join([command, *given])
