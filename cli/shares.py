"""How `serve` divides the machine among its models, and among each one's workers."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, cycle, islice, pairwise, starmap
from typing import Any, Self

from msgspec.structs import replace

from ..bridge.messages.base import PoolName
from ..engine.backends.storage import Storage, footprint
from ..engine.loop import capacity_for
from ..engine.pooling.loading import pooled_bytes
from ..engine.quantization.recipe import QUANTIZED
from ..kvcache.prefix import blocks_for
from ..prefill.role import PREFILL
from ..server.models.base import ServedModel
from ..worker.budget import PROCESS_BYTES, USABLE, contexts, gpu_share, size_text
from ..worker.machine.cgroups import MemoryLimit, memory_limit
from ..worker.machine.devices import Gpus, assign, check_group, for_ranks, gpus
from ..worker.machine.host import Share, free_memory, usable_cores
from . import options as o
from .config_file import ModelEntry
from .failure import StartError
from .option_groups import CacheOptions, PoolOptions, PrefillPoolOptions


@dataclass(frozen=True)
class PoolSettings:
    name: PoolName
    devices: list[str]  # One for each rank of each worker.
    options: PoolOptions

    @property
    def workers(self) -> int:
        return len(self.devices) // self.options.ranks


@dataclass(frozen=True)
class LocalWorkers:
    """One model's."""

    pools: list[PoolSettings]
    gpu_memory: dict[str, int]  # Free bytes, by device.
    lend: bool
    options: Mapping[str, Any]  # Given to every worker.
    precision: str = "auto"  # The router's.
    is_pooled: bool = False

    @classmethod
    def of(cls, entry: ModelEntry, for_all: Mapping[str, Any], lend: bool) -> Self:
        """Its devices may still be `auto`."""
        values, pools = entry.values, list[PoolSettings]()
        kinds: dict[PoolName, type[PoolOptions]] = {"prefill": PrefillPoolOptions}
        if not entry.task:
            kinds["decode"] = PoolOptions
        for name, kind in kinds.items():
            own = o.group_of(kind, values, f"{name}_")
            devices = for_ranks(own.device, own.ranks, values.get(f"{name}_workers"))
            pools.append(PoolSettings(name, devices, own))
        caches = {} if entry.task else dataclasses.asdict(o.group_of(CacheOptions, values))
        options = {**for_all, **caches, "worker_model": entry.names[0]}
        return cls(pools, {}, lend, options, values["precision"], bool(entry.task))

    @property
    def ranks(self) -> list[tuple[PoolSettings, str]]:
        """Each one's pool and device."""
        return [(pool, device) for pool in self.pools for device in pool.devices]

    @property
    def kinds(self) -> set[tuple[str, int, str]]:
        """The ways in which they hold the model: on a device, in so many ranks, in a precision."""
        return {(each, pool.options.ranks, self.precision_of(pool)) for pool, each in self.ranks}

    @property
    def shares_weights(self) -> bool:
        """Whether those on the CPU map the same file."""
        return sum(device == "cpu" for device, *_ in self.kinds) <= 1

    def precision_of(self, pool: PoolSettings) -> Any:
        return next(x for x in (pool.options.precision, self.precision, "int8") if x != "auto")


@dataclass(frozen=True)
class PlacedWorker:
    pool: PoolSettings
    devices: list[str]
    share: Share
    options: Mapping[str, Any]


def with_devices(every: list[LocalWorkers], require_gpu: bool) -> list[LocalWorkers]:
    """With a device in place of each `auto`, and the machine's GPUs."""
    wanted: list[tuple[PoolName, str]] = [(p.name, each) for x in every for p, each in x.ranks]
    found = gpus() if any(device != "cpu" for _, device in wanted) else Gpus()
    if any(x.precision in QUANTIZED for x in every) and all(each != "mps" for _, each in wanted):
        found.free.pop("mps", None)  # It has no quantised kernels.
    devices = iter(assign(wanted, found, require_gpu))

    def placed(pool: PoolSettings) -> PoolSettings:
        return dataclasses.replace(pool, devices=[*islice(devices, len(pool.devices))])

    return [
        dataclasses.replace(each, pools=[*map(placed, each.pools)], gpu_memory=found.free)
        for each in every
    ]


def place(
    every: list[LocalWorkers], models: Sequence[ServedModel], busy_file: str
) -> Iterator[PlacedWorker]:
    free, limit = free_memory(), memory_limit()
    room = min(int(USABLE * free), limit.size - limit.taken if limit else free)
    portions = _memory_of(every, models, max(0, room))
    for local, by_rank, own in zip(every, _cores_of(every, busy_file), portions, strict=True):
        pools = [pool for pool in local.pools for _ in range(pool.workers)]
        sizes, others = [pool.options.ranks for pool in pools], sum(portions) - own
        spans = starmap(range, pairwise(accumulate(sizes, initial=0)))
        for pool, share, ranks in zip(pools, grouped(by_rank, sizes), spans, strict=True):
            devices = [local.ranks[rank][1] for rank in ranks]
            check_group(devices, pool.options.pipeline_parallel)
            share = replace(
                share,
                free_memory=free - int(others / USABLE),
                workers=len(local.ranks),
                borrowed=share.borrowed if local.lend else [],
                memory_limit=limit and _worker_limit(limit, others, local, ranks),
                shares_weights=local.shares_weights,
                gpu_memory=gpu_memory_of(every, pool, devices),
            )
            yield PlacedWorker(pool, devices, share, local.options)


def _memory_of(every: list[LocalWorkers], models: Sequence[ServedModel], room: int) -> list[int]:
    """Each model's part of the host's: its need, and if it has KV, an equal share of the rest."""
    if len(every) == 1:  # Its workers know better what to advise.
        return [room]
    needs = [*map(_least_memory, every, models)]
    if sum(needs) > room:
        names = (model.settings.served_name for model in models)
        listed = ", ".join(f"{x} {size_text(need)}" for x, need in zip(names, needs, strict=True))
        raise StartError(
            f"the models need {size_text(sum(needs))} of memory ({listed}), and "
            f"{size_text(room)} can be used; serve fewer, or lower a precision or a budget"
        )
    spare = (room - sum(needs)) // max(1, sum(not each.is_pooled for each in every))
    return [need if x.is_pooled else need + spare for x, need in zip(every, needs, strict=True)]


def _least_memory(local: LocalWorkers, model: ServedModel) -> int:
    """For its workers to start. A decode worker makes do with less than the model, if it must."""
    needs, config = PROCESS_BYTES * len(local.ranks), model.target.config
    shared = 0  # The packed file, which is mapped once.
    for pool in (pool for pool, device in local.ranks if device == "cpu"):
        precision = local.precision_of(pool)
        precision = "int8" if local.is_pooled and precision in QUANTIZED else precision
        storage = Storage("portable" if precision in QUANTIZED else "torch", precision)
        if pool.options.memory:
            needs += pool.options.memory
        elif local.is_pooled:
            needs += pooled_bytes(config, storage, model.context, on_gpu=False)
        elif pool.name == "prefill":
            shortest, longest = contexts(config, model.settings.max_context)
            held = footprint(config, storage, capacity_for(PREFILL.limits, longest))
            shared = held.weights if storage.is_packed else 0
            whole = held.with_blocks(blocks_for(shortest, storage.block_tokens))
            needs += (whole - shared) // pool.options.ranks
    return needs + shared


def _cores_of(every: list[LocalWorkers], busy_file: str) -> Iterator[list[Share]]:
    """For each model, a share for each rank.

    With too few cores for each rank to own one, each model has them all as if it were alone, and
    the system divides their time. A pooled model owns none, since it gives way to the others.
    """
    cores = usable_cores()
    ranks: list[list[tuple[int, PoolName]]] = [
        [] if local.is_pooled else [(at, pool.name) for pool, _ in local.ranks]
        for at, local in enumerate(every)
    ]
    firsts = [*accumulate(map(len, ranks), initial=0)]
    together = [*chain.from_iterable(ranks)]
    divided = divide(cores, together, busy_file) if 0 < len(together) <= len(cores) else None
    for at, local in enumerate(every):
        if local.is_pooled:
            threads = max(1, len(cores) // len(local.ranks))
            yield [Share([-1] * threads, 0, 1, "prefill-memory")] * len(local.ranks)
        elif divided:
            yield divided[firsts[at] : firsts[at + 1]]
        else:
            turn = len(cores) * firsts[at] // len(together)  # So that decode workers lie apart.
            yield divide(cores[turn:] + cores[:turn], ranks[at], busy_file, firsts[at])


def divide(
    cores: list[int], pools: Sequence[tuple[Hashable, PoolName]], busy_file: str, first: int = 0
) -> list[Share]:
    """An equal range of cores for each rank, of a model and a pool. Each is lent to the others."""
    count, options = len(pools), [f"--{pool}-memory" for _, pool in pools]
    edges = [-(-len(cores) * index // count) for index in range(count + 1)]
    if len(cores) < count:
        return [Share([cores[i % len(cores)]], 0, count, options[i]) for i in range(count)]
    own = [cores[edges[index] : edges[index + 1]] for index in range(count)]
    borrowed: list[list[tuple[int, int]]] = [[] for _ in pools]
    for pool in set(pools):
        borrowers = [index for index in range(count) if pools[index] == pool]
        lent = [(cpu, first + i) for i in range(count) if pools[i] != pool for cpu in own[i]]
        for borrower, core in zip(cycle(borrowers), lent):
            borrowed[borrower].append(core)
    return [
        Share(own[i], 0, count, options[i], first + i, borrowed[i], busy_file) for i in range(count)
    ]


def grouped(by_rank: list[Share], sizes: list[int]) -> list[Share]:
    """Merges the shares of each worker's ranks. It sets all their busy flags together."""
    return [
        replace(
            by_rank[first],
            own=[cpu for share in by_rank[first:end] for cpu in share.own],
            flag_count=end - first if by_rank[first].busy_file else 1,
        )
        for first, end in pairwise(accumulate(sizes, initial=0))
    ]


def gpu_memory_of(every: list[LocalWorkers], pool: PoolSettings, group: list[str]) -> int | None:
    """What each rank of the worker on `group` may take of its card, beside the other workers."""
    shares, free = list[int](), every[0].gpu_memory  # The machine's.
    for card in free.keys() & group:
        others = [p.options.memory for local in every for p, each in local.ranks if each == card]
        others.remove(pool.options.memory)
        shares.append(gpu_share(free[card], pool.options.memory, others))
    return min(shares, default=None)


def _worker_limit(limit: MemoryLimit, taken: int, local: LocalWorkers, own: range) -> MemoryLimit:
    """The cgroup's limit as a worker with these ranks sees it, once other models have `taken`."""
    budgets = [pool.options.memory if device == "cpu" else None for pool, device in local.ranks]
    del budgets[own.start : own.stop]
    host_caches = (local.options.get("host_cache") or 0) * sum(map(bool, budgets))
    router = PROCESS_BYTES // 2  # Room for the router to grow.
    taken += limit.taken + router + host_caches
    return MemoryLimit(limit.size, taken, tuple(budgets), are_alike=len(local.kinds) == 1)
