"""The worker processes that `serve` starts, and their shares of the machine."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..bridge.messages import PoolName
from ..worker.host import Share, free_memory, usable_cores
from .failure import PREFIX


@dataclass(frozen=True)
class PoolSettings:
    name: PoolName
    workers: int
    device: str
    memory: int | None


@dataclass(frozen=True)
class Child:
    pool: PoolName
    index: int
    process: subprocess.Popen[str]

    def last_words(self) -> str:
        """Why it ended."""
        said = self.process.stdout.read().strip() if self.process.stdout else ""
        code = self.process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return said.removeprefix(PREFIX) or f"the {self.pool} worker {how}"


def divide(cores: list[int], pools: list[PoolName], memory: int, busy_file: str) -> list[Share]:
    """Equal runs of cores for the workers of `pools`, each core lent to one of the other pool."""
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
        for borrower, seat in zip(cycle(borrowers), lent):
            borrowed[borrower].append(seat)
    return [
        Share(own[i], memory, count, options[i], i, borrowed[i], busy_file) for i in range(count)
    ]


@contextmanager
def started(
    pools: list[PoolSettings], router: str, busy_file: Path, lend: bool
) -> Iterator[list[Child]]:
    workers = [pool for pool in pools for _ in range(pool.workers)]
    busy_file.write_bytes(bytes(len(workers)))
    shares = divide(usable_cores(), [pool.name for pool in workers], free_memory(), str(busy_file))
    if not lend:
        shares = [replace(share, borrowed=[]) for share in shares]
    children: list[Child] = []
    try:
        for pool, share in zip(workers, shares, strict=True):
            children.append(Child(pool.name, share.index, _start(pool, share, router)))
        yield children
    finally:
        for child in children:
            child.process.kill()  # A worker has nothing to save.
        for child in children:
            child.process.wait()


def _start(pool: PoolSettings, share: Share, router: str) -> subprocess.Popen[str]:
    # -P keeps the working folder off sys.path, where any kernels/ would hide a library's.
    command = [sys.executable, "-P", "-m", "twinpool.cli", pool.name, "--router", router]
    command += "--device", pool.device, "--share", msgspec.json.encode(share).decode()
    if pool.memory is not None:
        command += "--memory", str(pool.memory)
    # These are meant for workers that are started by hand.
    theirs = {
        f"TWINPOOL_{name}"
        for name in ("MEMORY", "THREADS", "BRIDGE_PORT", "BRIDGE_HOST", "ADVERTISE")
    }
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={name: value for name, value in os.environ.items() if name not in theirs},
        start_new_session=True,  # Ctrl-C is the parent's to handle.
    )
