"""Trial steps. The router sends nothing to a worker that looks slow, so none joins on a guess."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..engine.backends.base import Slice, max_ffn_rows
from ..engine.executors.base import Task
from ..engine.loop import Engine
from .compute import Compute
from .models import FfnModel, Models

_TRIAL_ROWS = 24  # Enough on a CPU for arithmetic to set the pace. A GPU takes a whole chunk.


def time_steps(models: Models, compute: Compute) -> None:
    for engine in models.engines:
        _time_engine(engine, compute)
    if models.ffn_model and not models.target:
        _time_ffn(models.ffn_model, compute)


def _time_engine(engine: Engine, compute: Compute) -> None:
    cores, chunk = engine.backend.cores, engine.scheduler.limits.chunk
    rows = min(max(_TRIAL_ROWS, chunk * engine.backend.samples_on_device), engine.context)
    # No prefix is filed under these blocks yet.
    tables = [list(range(pool.needed_for(rows))) for pool in engine.scheduler.kv.pools]

    def step(count: int) -> None:
        engine.backend.run([Slice(0, [0] * count, 1, tables)])

    one, many = _seconds(step, rows, compute)
    share = 1 if engine.config.holds_experts else 1 - engine.slo.costs.assured().ffn_share
    engine.slo.costs.begin(cores, one / share, rows, many / share)  # As if it held them.


def _time_ffn(ffn_model: FfnModel, compute: Compute) -> None:
    config, cores = ffn_model.config, ffn_model.backend.cores
    rows = min(_TRIAL_ROWS, max_ffn_rows(config))
    used = len(config.expert_layers) * config.top_k
    shards = ffn_model.shards[:used]

    def step(count: int) -> None:
        inputs = np.ones((count, config.hidden_size), np.float32)
        for layer, expert in map(config.layer_and_expert, shards):
            ffn_model.backend.run_ffn(layer, [(expert, count)], inputs)

    to_whole = used / len(shards) / ffn_model.costs.assured().ffn_share
    one, many = _seconds(step, rows, compute)
    ffn_model.costs.begin(cores, one * to_whole, rows, many * to_whole)


def _seconds(step: Callable[[int], None], rows: int, compute: Compute) -> tuple[float, float]:
    """Of one row, and of `rows`."""
    seconds: list[float] = []
    for count in 1, 1, 1, rows:
        compute.launch(Task("trial", count, partial(step, count), lambda *_: None))
        seconds.append(compute.collect()[-1])
    return min(seconds[:-1]), seconds[-1]
