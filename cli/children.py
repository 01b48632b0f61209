"""The worker processes that `serve` starts and keeps alive, and their shares of the machine."""

import asyncio
import dataclasses
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from ..bridge.messages.base import PoolName
from ..engine.quantization.recipe import QUANTIZED
from ..worker.budget import PROCESS_BYTES, gpu_share, named_limit
from ..worker.machine.addresses import dialled
from ..worker.machine.cgroups import MemoryLimit, memory_limit
from ..worker.machine.devices import Gpus, assign, check_group, gpus
from ..worker.machine.host import Share, free_memory, usable_cores
from . import logs
from .failure import PREFIX, describe_exit
from .option_groups import PoolOptions, WorkerOptions

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0  # Seconds before a restart; each is twice the last.
_SETTLED_SECONDS = 2.0  # A worker that has served this long is not failing at start-up.
_FROZEN_SECONDS = 10.0  # A worker that the router dropped has this long to rejoin, or is killed.
_STOP_SECONDS = 7.0  # How long a stopping worker may go on writing to the disk cache.
_STRAGGLER_SECONDS = 5.0  # Workers that fail to start for one cause do so within this time.
# These variables are meant for workers that are started by hand.
_NOT_INHERITED = {f"TWINPOOL_{field.name.upper()}" for field in dataclasses.fields(WorkerOptions)}


@dataclass(frozen=True)
class PoolSettings:
    name: PoolName
    devices: list[str]  # One for each rank of each worker.
    options: PoolOptions
    first_port: int | None = None

    @property
    def workers(self) -> int:
        return len(self.devices) // self.options.ranks


@dataclass(frozen=True)
class LocalWorkers:
    pools: list[PoolSettings]
    gpu_memory: dict[str, int]  # Free bytes, by device.
    lend: bool
    options: Mapping[str, Any]  # Given to every worker.
    precision: str = "auto"  # The router's.

    @property
    def kinds(self) -> set[tuple[str, int, str]]:
        """The ways in which they hold the model: on a device, in so many ranks, in a precision."""
        kinds = set()
        for pool in self.pools:
            named = [each for each in (pool.options.precision, self.precision) if each != "auto"]
            kinds |= {(each, pool.options.ranks, (*named, "int8")[0]) for each in pool.devices}
        return kinds

    @property
    def shares_weights(self) -> bool:
        """Whether those on the CPU map the same file."""
        return sum(device == "cpu" for device, *_ in self.kinds) <= 1


class WorkerProcess:
    """Restarted, with exponential backoff, whenever it exits or hangs."""

    def __init__(self, pool: PoolName, share: Share, options: dict[str, object]) -> None:
        self._pool, self._share, self._options = pool, share, options
        self._delay = 0.0
        self._start()

    def exit_reason(self) -> str:
        """The line that it printed as it failed, or else its exit status."""
        line = self.process.communicate()[0].strip().removeprefix(PREFIX)
        return line or f"the {self._pool} worker {describe_exit(self.process.returncode)}"

    def supervise(self, joined: Collection[int], now: float) -> None:
        """`joined` are the process ids of the router's workers."""
        if self._start_at is not None:
            if now >= self._start_at:
                self._start()
        elif self.process.poll() is not None:
            self._free_cores()
            self._delay = min(_LONGEST_DELAY, max(_FIRST_DELAY, 2 * self._delay))
            self._start_at = now + self._delay
            text = "Starting a worker again in %g s: %s."
            log.warning(text, self._delay, self.exit_reason(), extra={"error": "worker_lost"})
        elif self.process.pid in joined:
            self._joined_at, self._seen_at = self._joined_at or now, now
            if now - self._joined_at > _SETTLED_SECONDS:
                self._delay = 0.0
        elif self._joined_at:
            self._free_cores()
            if now - self._seen_at > _FROZEN_SECONDS:
                self.process.kill()

    def _start(self) -> None:
        self._start_at: float | None = None
        self._joined_at = self._seen_at = 0.0
        environment = {name: os.environ[name] for name in os.environ.keys() - _NOT_INHERITED}
        # Not as arguments, which would show the secret to every user of the machine.
        environment |= {
            f"TWINPOOL_{name.upper()}": str(value)
            for name, value in self._options.items()
            if value is not None
        }
        share = msgspec.json.encode(self._share).decode()
        self.process = subprocess.Popen(
            # -P keeps the working folder off sys.path, where any kernels/ would hide a library's.
            [sys.executable, "-P", "-m", "twinpool.cli", self._pool, "--share", share],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            pass_fds=logs.descriptors(),
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )

    def _free_cores(self) -> None:
        if self._share.busy_file:
            with suppress(OSError), open(self._share.busy_file, "r+b") as flags:
                os.pwrite(flags.fileno(), b"\0", self._share.index)


async def start_failure(
    children: list[WorkerProcess], joined: Callable[[], Collection[int]]
) -> str | None:
    """Why start-up failed, or None. It waits briefly for the workers that are still starting.

    Pools may need different memory limits, and only the largest is enough for all. Otherwise the
    reason is the first worker's, so that it is the same from one start to the next.
    """
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while failed := [child for child in children if child.process.poll() is not None]:
        reason = max((child.exit_reason() for child in failed), key=named_limit)
        awaited = children if named_limit(reason) else children[: children.index(failed[0])]
        is_settled = all(child in failed or child.process.pid in joined() for child in awaited)
        if is_settled or time.monotonic() > deadline:
            return reason
        await asyncio.sleep(0.05)
    return None


def divide(cores: list[int], pools: list[PoolName], memory: int, busy_file: str) -> list[Share]:
    """An equal range of cores for each rank in `pools`. Each core is lent to the other pool."""
    count, options = len(pools), [f"--{pool}-memory" for pool in pools]
    edges = [-(-len(cores) * index // count) for index in range(count + 1)]
    if len(cores) < count:
        return [Share([cores[i % len(cores)]], memory, count, options[i], i) for i in range(count)]
    own = [cores[edges[index] : edges[index + 1]] for index in range(count)]
    borrowed: list[list[tuple[int, int]]] = [[] for _ in pools]
    for pool in set(pools):
        borrowers = [index for index in range(count) if pools[index] != pool]
        lent = [
            (cpu, index) for index in range(count) if pools[index] == pool for cpu in own[index]
        ]
        for borrower, core in zip(cycle(borrowers), lent):
            borrowed[borrower].append(core)
    return [
        Share(own[i], memory, count, options[i], i, borrowed[i], busy_file) for i in range(count)
    ]


def grouped(by_rank: list[Share], sizes: list[int]) -> list[Share]:
    """Merges the shares of each worker's ranks. The first rank's busy flag stands for them all."""
    firsts = list(accumulate(sizes, initial=0))
    leader = [first for first, size in zip(firsts, sizes, strict=False) for _ in range(size)]
    return [
        replace(
            by_rank[first],
            own=[cpu for share in by_rank[first:end] for cpu in share.own],
            borrowed=[(cpu, leader[owner]) for cpu, owner in by_rank[first].borrowed],
        )
        for first, end in pairwise(firsts)
    ]


def assign_devices(
    pools: list[PoolSettings], precision: str, require_gpu: bool
) -> tuple[list[PoolSettings], dict[str, int]]:
    """The pools with a device in place of each `auto`, and the machine's GPUs."""
    wanted: list[tuple[PoolName, str]] = [(p.name, each) for p in pools for each in p.devices]
    found = gpus() if any(device != "cpu" for _, device in wanted) else Gpus()
    if precision in QUANTIZED and all(device != "mps" for _, device in wanted):
        found.free.pop("mps", None)  # It has no quantised kernels.
    devices = iter(assign(wanted, found, require_gpu))
    placed = [dataclasses.replace(p, devices=list(islice(devices, len(p.devices)))) for p in pools]
    return placed, found.free


@contextmanager
def start_workers(local: LocalWorkers, bridge: str, folder: Path) -> Iterator[list[WorkerProcess]]:
    names: list[PoolName] = [pool.name for pool in local.pools for _ in pool.devices]
    devices = [device for pool in local.pools for device in pool.devices]
    busy_file = folder / "busy"
    busy_file.write_bytes(bytes(len(devices)))
    workers = [(pool, index) for pool in local.pools for index in range(pool.workers)]
    by_rank = divide(usable_cores(), names, free_memory(), str(busy_file))
    shares, limit = grouped(by_rank, [pool.options.ranks for pool, _ in workers]), memory_limit()
    children: list[WorkerProcess] = []
    try:
        for (pool, index), share in zip(workers, shares, strict=True):
            group = devices[share.index : share.index + pool.options.ranks]
            check_group(group, pool.options.pipeline_parallel)
            port = pool.first_port + index if pool.first_port and "tcp:" in bridge else None
            own = {
                "router": bridge.replace("//0.0.0.0:", "//127.0.0.1:"),
                "device": ",".join(group),
                "bridge_port": port,
            }
            if "//0.0.0.0:" in bridge:
                own |= {"bridge_host": "0.0.0.0", "advertise": urlsplit(dialled(bridge)).hostname}
            share = replace(
                share,
                borrowed=share.borrowed if local.lend else [],
                folder=str(folder),
                memory_limit=limit and _worker_limit(limit, local, share.index, pool.options.ranks),
                shares_weights=local.shares_weights,
                gpu_memory=gpu_memory_of(local, pool, group),
            )
            options = {**local.options, **dataclasses.asdict(pool.options), **own}
            children.append(WorkerProcess(pool.name, share, options))
        yield children
    finally:
        _stop([child.process for child in children], gently=bool(local.options.get("disk_cache")))


def gpu_memory_of(local: LocalWorkers, pool: PoolSettings, group: list[str]) -> int | None:
    """What each rank of the worker on `group` may take of its card, beside the other workers."""
    shares: list[int] = []
    for card in local.gpu_memory.keys() & group:
        others = [p.options.memory for p in local.pools for each in p.devices if each == card]
        others.remove(pool.options.memory)
        shares.append(gpu_share(local.gpu_memory[card], pool.options.memory, others))
    return min(shares, default=None)


def _worker_limit(limit: MemoryLimit, local: LocalWorkers, first: int, ranks: int) -> MemoryLimit:
    """The cgroup's limit as the worker whose ranks begin at `first` sees it, beside the others."""
    budgets = [
        pool.options.memory if device == "cpu" else None
        for pool in local.pools
        for device in pool.devices
    ]
    del budgets[first : first + ranks]
    host_caches = (local.options.get("host_cache") or 0) * sum(map(bool, budgets))
    router = PROCESS_BYTES // 2  # Room for the router to grow.
    taken = limit.taken + router + host_caches
    return MemoryLimit(limit.size, taken, tuple(budgets), are_alike=len(local.kinds) == 1)


def _stop(processes: list[subprocess.Popen[str]], gently: bool) -> None:
    deadline = time.monotonic() + (_STOP_SECONDS if gently else 0)
    for process in processes:
        process.send_signal(signal.SIGUSR1)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()
