"""What each of a worker's ranks holds. A pipeline's layers go by each stage's memory and speed."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import msgspec

from ...costs.stages import WANTED_KV_TOKENS, balanced
from ...engine.backends.base import steps_in_flight
from ...engine.backends.storage import Footprint, RankHolding
from ...kvcache.prefix import blocks_for
from ..budget import BudgetError, Holding, Stored, contexts, fit, size_text, sizes
from ..pool import ModelRole, Pool
from .survey import Rank

_SAME_SPEED = 1.25  # Closer than this may be noise, and another division means packing again.
_DRAFT_STEPS = 3  # For each of the target's.
_MOST_MACHINES = 64


@dataclass(frozen=True)
class Division:
    pool: Pool  # With the limits that suit every rank.
    holdings: list[Holding]  # Of each rank, with as many blocks as the fullest has.
    ranks: list[RankHolding]  # Empty if the leader holds its models alone.

    @property
    def holding(self) -> Holding:
        return self.holdings[0]


def divide(pool: Pool, models: Stored, max_context: int | None, ranks: list[Rank]) -> Division:
    """Raises BudgetError."""
    config, stages = models["target"][0], ranks[0].storage.stages
    if not (all(rank.budget.on_gpu for rank in ranks) and config.holds_experts):
        pool = replace(pool, gpu_limits=pool.limits)  # A CPU sets the pace.
    shares = [RankHolding(rank.storage) for rank in ranks]
    if stages > 1:
        pool = pool.with_prompt_steps(steps_in_flight(stages))
        roles, layers = _Pipeline(pool, models, max_context, ranks).layers()
        pool, width = replace(pool, holdings=(roles,)), len(ranks) // stages
        owns = (layers[-1 - number // width] for number in range(len(ranks)))
        shares = [
            RankHolding(r.storage, (n.start, n.stop)) for r, n in zip(ranks, owns, strict=True)
        ]

    def holding_of(number: int, *most_blocks: int) -> Holding:
        own = replace(pool, holdings=(("target",),)) if number else pool
        stored: Stored = {**models, "target": (shares[number].of(config), shares[number].storage)}
        with _naming(ranks[number], is_known=not number):
            return fit(own, stored, max_context, ranks[number].budget, *most_blocks)

    holding = holding_of(0)
    if len(ranks) == 1 or "target" not in holding.roles:
        return Division(pool, [holding], [])
    blocks = min(holding.blocks, *(holding_of(n).blocks for n in range(1, len(ranks))))
    holdings = [holding_of(number, blocks) for number in range(len(ranks))]
    fewest = [*map(min, *(each.counts["target"] for each in holdings))]
    holding = replace(holdings[0], counts={**holdings[0].counts, "target": fewest})
    return Division(pool, [holding, *holdings[1:]], shares)


def machines_needed(pool: Pool, models: Stored, max_context: int | None, rank: Rank) -> int | None:
    """For a pipeline whose ranks are each like this one, and have its machine to themselves."""
    config, limit = models["target"][0], rank.budget.limit
    limit = limit and msgspec.structs.replace(limit, neighbours=())
    budget = replace(rank.budget, workers=1, ranks=1, limit=limit)

    def suffice(count: int) -> bool:
        storage = replace(rank.storage, tensor_ranks=1, context_ranks=1, stages=count)
        ranks = [msgspec.structs.replace(rank, storage=storage, budget=budget)] * count
        pipeline = _Pipeline(pool, models, max_context, ranks)
        return bool(pipeline.fitting(("target",), pipeline.shortest))

    counts = range(2, 1 + min(_MOST_MACHINES, len(config.stage_edges) - 1))
    try:
        return next(iter(counts[bisect_left(counts, True, key=suffice) :]), None)
    except BudgetError:  # Its budget is more than it has.
        return None


class _Pipeline:
    def __init__(
        self, pool: Pool, models: Stored, max_context: int | None, ranks: list[Rank]
    ) -> None:
        self._pool, self._models, self._config = pool, models, models["target"][0]
        self.shortest, self._longest = contexts(self._config, max_context)
        width = len(ranks) // ranks[0].storage.stages
        self._stages = [ranks[first : first + width] for first in range(0, len(ranks), width)][::-1]
        self._sizes = cache(self._sizes_of)

    def layers(self) -> tuple[tuple[ModelRole, ...], list[range]]:
        """The leader's models, and each stage's layers."""
        if len(self._stages) >= len(edges := self._config.stage_edges):
            raise BudgetError(
                f"the model has layers for {len(edges) - 1} stages; lower --pipeline-parallel"
            )
        for roles in self._pool.holdings:
            if "target" in roles and all(role in self._models for role in roles):
                for tokens in self._kv_sizes():
                    if layers := self.fitting(roles, tokens):
                        return roles, layers
        raise BudgetError(self._shortfall())

    def fitting(self, roles: tuple[ModelRole, ...], tokens: int) -> list[range] | None:
        """The most even division. A stage that cannot hold its part gets fewer layers."""
        blocks = blocks_for(tokens, self._stages[0][0].storage.block_tokens)
        costs, seconds = self._costs(roles), self._seconds()
        most = [self._config.layers] * len(self._stages)

        def is_over(stage: int, layers: range) -> bool:
            each_rank = self._sizes(stage, layers, roles)
            return any(sum(f.with_blocks(blocks) for f in held) > has for held, has in each_rank)

        while division := balanced(costs, seconds, self._config.stage_edges, most):
            if not (over := [n for n, layers in enumerate(division) if is_over(n, layers)]):
                return division
            for stage in over:
                most[stage] = _most_layers(stage, division, is_over)
        return None

    def _kv_sizes(self) -> Iterator[int]:
        tokens = min(WANTED_KV_TOKENS, 2 * self._longest)
        while tokens > self.shortest:
            yield tokens
            tokens //= 2
        yield self.shortest

    def _costs(self, roles: tuple[ModelRole, ...]) -> list[int]:
        """Of each layer. A decode step also reads the head and drafts, which a chunk does not."""
        config = self._config
        costs = [config.layer_parameters(layer) for layer in range(config.layers)]
        if self._pool.name == "decode":
            drafter = self._models["drafter"][0].active_parameters if "drafter" in roles else 0
            costs[-1] += config.vocab_size * config.hidden_size + _DRAFT_STEPS * drafter
        return costs

    def _seconds(self) -> list[float]:
        slowest = [max(rank.seconds_per_weight for rank in stage) for stage in self._stages]
        return [min(other for other in slowest if own < _SAME_SPEED * other) for own in slowest]

    def _sizes_of(
        self, stage: int, layers: range, roles: tuple[ModelRole, ...]
    ) -> list[tuple[list[Footprint], int]]:
        """For each of a stage's ranks: what its models take, and the memory that it has."""
        config, found = replace(self._config, stage=layers), []
        for place, rank in enumerate(self._stages[stage]):
            leads = place == 0 and stage == len(self._stages) - 1
            models: Stored = {**self._models, "target": (config, rank.storage)}
            with _naming(rank, is_known=leads):
                own = roles if leads else ("target",)
                found.append(sizes(self._pool, models, own, self._longest, rank.budget))
        return found

    def _shortfall(self) -> str:
        every = range(self._config.layers)
        by_stage = [self._sizes(n, every, ("target",)) for n in range(len(self._stages))]
        memories = [max(0, memory) for stage in by_stage[::-1] for _, memory in stage]
        blocks = blocks_for(self.shortest, self._stages[0][0].storage.block_tokens)
        needed = sum(held[0].with_blocks(blocks) for held, _ in by_stage[-1])
        return (
            f"the ranks have {', '.join(map(size_text, memories))} of memory, and the model and "
            f"{self.shortest} tokens need more than {size_text(needed)}, in whole layers; "
            "add ranks or memory, or lower --precision or --max-context"
        )


@contextmanager
def _naming(rank: Rank, is_known: bool) -> Iterator[None]:
    """An error is the leader's own, unless it says otherwise."""
    try:
        yield
    except BudgetError as error:
        raise error if is_known else BudgetError(f"on {rank.host}, {error}") from None


def _most_layers(stage: int, division: list[range], is_over: Callable[[int, range], bool]) -> int:
    """Of those that a stage was offered. The last stage keeps its end, which has the head."""
    own, is_last = division[stage], stage == len(division) - 1
    counts = range(1, len(own))
    return bisect_left(counts, True, key=lambda n: is_over(stage, own[-n:] if is_last else own[:n]))
