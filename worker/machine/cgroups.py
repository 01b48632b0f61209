"""The limits that a container puts on this process, in either version of Linux's cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
from msgspec import Struct

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For version 2 and version 1: the limit's file, and what memory.stat calls the pages that the
# kernel cannot drop to make room.
_MEMORY_NAMES = (
    ("memory.max", ("anon", "shmem")),
    ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


class MemoryLimit(Struct, frozen=True):
    """Past it, the kernel kills a process. All are bytes."""

    size: int
    taken: int  # By processes that are not workers.
    neighbours: tuple[int | None, ...] = ()  # The other workers under it: each one's given budget.
    are_alike: bool = True  # Whether all are on the CPU, and hold the model in one precision.


def memory_limit() -> MemoryLimit | None:
    """The tightest. Version 1 writes "no limit" as a huge one."""
    limits: list[MemoryLimit] = []
    machine = psutil.virtual_memory().total
    for group in _groups("memory"):
        for file, pinned in _MEMORY_NAMES:
            if (size := read_kernel_file(group / file)).isdigit() and int(size) < machine:
                stats = dict(map(str.split, read_kernel_file(group / "memory.stat").splitlines()))
                limits.append(MemoryLimit(int(size), sum(int(stats.get(n, 0)) for n in pinned)))
    return min(limits, key=lambda limit: limit.size - limit.taken, default=None)


def cpu_quota() -> float:
    """In cores; infinite if there is none."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        version_1 = [read_kernel_file(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_kernel_file(group / "cpu.max").split() or version_1
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas)


def is_main_process() -> bool:
    """Whether a container was started to run this process: directly, or through an init."""
    return os.getpid() == 1 or (os.getppid() == 1 and len(psutil.Process(1).children()) == 1)


def read_kernel_file(path: Path) -> str:
    """The text of a file in /sys or /proc, or nothing where this kernel lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """Ours and those above it: the limits of each apply.

    A container may be told its group's name on the host, and have that group mounted as the root.
    """
    for line in read_kernel_file(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, ours = _ROOT / controller if controllers else _ROOT, Path(name.lstrip("/"))
            yield from (mount / group for group in (ours, *ours.parents))
