"""A worker's share of its machine: cores of its own, and cores that it borrows while they idle.

Whatever only Linux offers is optional here.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from msgspec import Struct
from numpy.typing import NDArray

from .cgroups import MemoryLimit, cpu_quota, read_kernel_file

_prctl, _mallopt = (getattr(ctypes.CDLL(None), name, None) for name in ("prctl", "mallopt"))
_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4


class Share(Struct, frozen=True):
    own: list[int]  # CPU numbers; -1 is a core wherever the system finds one.
    free_memory: int  # Of the machine.
    workers: int
    memory_option: str  # How the user sets this worker's budget.
    index: int = 0  # Of its first byte in the busy file.
    borrowed: list[tuple[int, int]] = []  # A CPU, and the index of its owner's byte.
    busy_file: str | None = None  # A worker's bytes are set while it has work.
    flag_count: int = 1  # How many of those bytes are its.
    memory_limit: MemoryLimit | None = None
    shares_weights: bool = True  # Whether all the workers on the CPU hold the model in one way.
    gpu_memory: int | None = None  # Its part of a GPU that it shares.
    folder: str | None = None  # Of `serve`, which cannot remove it if it is killed.

    @property
    def seats(self) -> list[tuple[int, int]]:
        return [(cpu, -1) for cpu in self.own] + self.borrowed

    @property
    def is_exclusive(self) -> bool:
        """Whether no other worker may want its cores."""
        return not self.borrowed and (self.busy_file is not None or self.folder is None)

    def map_busy_flags(self) -> NDArray[np.uint8]:
        if self.busy_file is None:
            return np.zeros(self.workers, np.uint8)
        return np.asarray(np.memmap(self.busy_file, np.uint8, "r+"))

    def own_flags(self, flags: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return flags[self.index :][: self.flag_count]

    def move_in(self) -> None:
        """Keep this thread, and those that it starts, off the other workers' cores."""
        if min(self.own) >= 0:
            with suppress(AttributeError, OSError):
                os.sched_setaffinity(0, self.own)


def usable_cores() -> list[int]:
    """One CPU for each physical core that we may use; -1 for each where we should not pin."""
    if not hasattr(os, "sched_getaffinity"):
        return [-1] * (psutil.cpu_count(logical=False) or 1)
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        by_core.setdefault(read_kernel_file(topology / "thread_siblings_list") or str(cpu), cpu)
    quota = cpu_quota()
    # Under a quota the cores are other containers' too, and ours would all pick the same ones.
    return [-1] * max(1, int(quota)) if quota < len(by_core) else list(by_core.values())


def free_memory() -> int:
    return psutil.virtual_memory().available


def lower_priority(niceness: int) -> None:
    """Linux has one for each thread, and with its autogroups, one for the process's session."""
    threads = [each.id for each in psutil.Process().threads()] if sys.platform == "linux" else [0]
    for thread in threads:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread, niceness)
    if os.getsid(0) == os.getpid():
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(niceness))


def yield_to_others() -> None:
    """This process gets a core last, and is the first to be killed when memory runs out."""
    os.nice(19)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def die_with_parent() -> None:
    """Even if this process is stopped by then."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep_freed_memory() -> None:
    """Or each large tensor's pages are faulted in anew, which is over a quarter of training."""
    if _mallopt:
        _mallopt(_M_MMAP_MAX, 0)
        _mallopt(_M_TRIM_THRESHOLD, -1)
