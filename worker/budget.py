"""What fits in a worker's memory: which models, how many blocks, and how long a context."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..checkpoint.config import ModelConfig
from ..engine.backends.packed import packing_bytes
from ..engine.backends.storage import Storage, feed_footprint, footprint
from ..engine.loop import capacity_for
from ..engine.scheduler import Limits
from ..kvcache.prefix import blocks_for
from .cgroups import MemoryLimit
from .drafter import DRAFTER_LIMITS, GPU_DRAFTER_LIMITS
from .pool import Pool, Role

_SMALLEST_CONTEXT = 1024  # Unless --max-context asks for less, a smaller one is of no use.
_SPARE_TOKENS = 4096  # With no budget given, KV for one whole context and some chats beside it.
_USUAL_HOST_CACHE = 1 << 30
_USABLE = 0.8  # Of free memory.
_USABLE_CARD = 0.92
_CARD_RESERVE = 512 << 20  # For CUDA's own context, its graphs and its libraries.
# What a worker takes beside its budget, which a memory limit must also cover.
PROCESS_BYTES = 448 << 20  # Python 45 MB, torch's CUDA build 225; the rest is code and messages.
_TRANSFORMERS_BYTES = 192 << 20
_TOKENIZER_BYTES = 2048  # For each token of the vocabulary.
_SCORES_BYTES = 48  # For each thread and token of context: attention's, for two models.

ROLE_NAMES = {"target": "the model", "drafter": "the draft model"}


class BudgetError(Exception):
    """Nothing fits. The message is one line that says what to change."""


@dataclass(frozen=True)
class Budget:
    chosen: int | None  # Bytes, if the user said.
    free: int  # Bytes free before the workers started.
    workers: int  # That share them.
    option: str  # That sets `chosen`.
    card_memory: int | None = None  # Its part of a card that it shares.
    ranks: int = 1  # That each take `chosen` of `free`.
    on_card: bool = False  # Then it is the card's memory, and the cache fills it.
    limit: MemoryLimit | None = None
    overhead: int = PROCESS_BYTES  # Of each process under the limit.

    @property
    def processes(self) -> int:
        return self.ranks + len(self.limit.neighbours if self.limit else ())

    def room(self, shared: int) -> int:
        """The largest budget that the limit allows. `shared` bytes are mapped once, for all."""
        if not self.limit:
            return sys.maxsize
        fixed, parts = self._division(shared)
        return shared + (self.limit.size - fixed) // parts

    def over_limit(self, pool: Pool, needed: int, shared: int, what: str) -> str:
        """Begins an error, with a limit that has room for `needed`."""
        assert self.limit
        fixed, parts = self._division(shared)
        return (
            f"the memory limit is {size_text(self.limit.size)}, and the {pool.name} pool needs "
            f"one of {size_text(fixed + parts * (needed - shared))} for {what}; raise the limit"
        )

    def _division(self, shared: int) -> tuple[int, int]:
        """The bytes of the limit that are spoken for, and how many processes divide the rest."""
        assert self.limit
        given = [budget for budget in self.limit.neighbours if budget is not None]
        theirs = sum(max(0, budget - shared) for budget in given)
        fixed = self.limit.taken + self.processes * self.overhead + shared + theirs
        return fixed, self.processes - len(given) if self.chosen is None else self.ranks


@dataclass(frozen=True)
class Holding:
    roles: tuple[Role, ...]
    blocks: int  # For each model.
    context: int
    memory: int
    shared: int = 0  # Of `memory`, what the machine's workers map together.
    shortfall: str = ""  # Why it holds no more models.


def overhead(configs: Collection[ModelConfig], max_context: int | None, threads: int) -> int:
    context = max_context or max(config.context for config in configs)
    return (
        PROCESS_BYTES
        + _TRANSFORMERS_BYTES * any(not config.is_native for config in configs)
        + _TOKENIZER_BYTES * max(config.vocabulary for config in configs)
        + _SCORES_BYTES * threads * context
    )


def check_limit(pool: Pool, budget: Budget) -> None:
    """Before torch is imported, since the kernel would not wait for a word from us."""
    if budget.limit and budget.limit.size - budget.limit.taken < PROCESS_BYTES:
        raise BudgetError(budget.over_limit(pool, 0, 0, "Python and torch, before any model"))


def limits_of(pool: Pool, role: Role, on_gpu: bool) -> Limits:
    if role == "drafter":
        return GPU_DRAFTER_LIMITS if on_gpu else DRAFTER_LIMITS
    return pool.gpu_limits if on_gpu else pool.limits


def fit(
    pool: Pool,
    models: Mapping[Role, tuple[ModelConfig, Storage]],
    max_context: int | None,
    budget: Budget,
) -> Holding:
    config, storage = models["target"]
    longest, size = max_context or config.context, storage.block_tokens
    shortest = max_context or min(longest, _SMALLEST_CONTEXT)
    shortfall = ""
    for roles in (roles for roles in pool.holdings if all(role in models for role in roles)):
        parts = [
            footprint(*models[role], capacity_for(limits_of(pool, role, budget.on_card), longest))
            for role in roles
        ]
        weights = sum(part.weights for part in parts)
        fixed, shared = weights + sum(part.workspace for part in parts), weights * storage.is_packed
        block = sum(part.block for part in parts)
        useful = fixed + block * blocks_for(longest + _SPARE_TOKENS, size)
        memory = _memory(pool, budget, shared, useful)
        blocks = (memory - fixed) // block
        if blocks >= blocks_for(shortest, size):
            context = min(longest, blocks * size)
            return Holding(roles, blocks, context, fixed + blocks * block, shared, shortfall)
        needed = fixed + block * blocks_for(shortest, size)
        what = f"{', '.join(ROLE_NAMES[role] for role in roles)} and {shortest} tokens"
        shortfall = (
            f"{_too_little(pool, budget, memory, needed, shared, what)}, or lower --max-context"
        )
    raise BudgetError(shortfall)


def fit_feeds(pool: Pool, config: ModelConfig, storage: Storage, budget: Budget) -> tuple[int, int]:
    """How many units of feed-forward weights fit with nothing else, and their bytes."""
    one = feed_footprint(config, storage, range(1))
    memory = _memory(pool, budget, 0, one.workspace + config.units * one.weights)
    if (count := min(config.units, (memory - one.workspace) // one.weights)) < 1:
        needed = one.workspace + one.weights
        raise BudgetError(_too_little(pool, budget, memory, needed, 0, "one feed-forward layer"))
    # A worker that holds a whole model packs it in the memory that it will then map it in.
    if storage.is_packed and budget.room(0) < (packing := packing_bytes(config)):
        raise BudgetError(budget.over_limit(pool, packing, 0, "packing the model"))
    return count, one.workspace + count * one.weights


def _memory(pool: Pool, budget: Budget, shared: int, useful: int) -> int:
    """`shared` bytes are mapped once, for all the machine's workers."""
    if budget.chosen is None and budget.on_card:
        return int(_USABLE_CARD * budget.free) - _CARD_RESERVE
    if budget.chosen is None:
        share = shared + int(_USABLE * budget.free - shared) // budget.workers
        return min(useful, share, budget.room(shared))
    if budget.chosen * budget.ranks > budget.free:
        raise BudgetError(
            f"the {pool.name} pool's budget is {size_text(budget.chosen * budget.ranks)}, and only "
            f"{size_text(budget.free)} of memory is free; lower {budget.option}"
        )
    if budget.chosen > budget.room(shared):
        what = f"a budget of {size_text(budget.chosen)}"
        raise BudgetError(
            f"{budget.over_limit(pool, budget.chosen, shared, what)}, or lower {budget.option}"
        )
    return budget.chosen


def _too_little(
    pool: Pool, budget: Budget, memory: int, needed: int, shared: int, what: str
) -> str:
    if budget.chosen is None and budget.room(shared) < needed:
        return f"{budget.over_limit(pool, needed, shared, what)}, use a smaller model"
    cure = "free some, use a smaller model" if budget.chosen is None else f"raise {budget.option}"
    return (
        f"the {pool.name} pool has {size_text(max(0, memory))} of memory and needs "
        f"{size_text(needed)} for {what}; {cure}"
    )


def host_cache(chosen: int | None, held: int, shared: int, budget: Budget, wanted: bool) -> int:
    """Bytes for evicted KV. A budget that the user gave is not exceeded unasked."""
    under_limit = (budget.room(shared) - held) // budget.processes
    if chosen is not None:
        if chosen > (left := max(0, min(budget.free - held, under_limit))):
            raise BudgetError(
                f"--host-cache is {size_text(chosen)}, and only {size_text(left)} of memory is "
                f"left; lower it, or {budget.option}"
            )
        return chosen
    if budget.chosen and not wanted:
        return 0
    spare = int(_USABLE * budget.free) // budget.workers - held
    return max(0, min(_USUAL_HOST_CACHE, spare, under_limit))


def size_text(size: int) -> str:
    """Rounded up, so that a figure which an error asks for is enough."""
    if size < 2**30:
        return f"{-(-size // 2**20)}MiB"
    return f"{-(-10 * size // 2**30) / 10:g}GiB"
