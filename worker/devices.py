"""Which devices a machine has, and which worker gets which. It leaves torch unloaded if it can."""

import os
import platform
import subprocess
import sys
from itertools import cycle

from ..bridge.messages import PoolName
from .budget import BudgetError

_ASK = """
import torch
cards = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
print(*cards or ["mps"] * torch.backends.mps.is_available())
"""
_DRIVERS = "/dev/nvidiactl", "/dev/dxg"  # The second is WSL's.


def gpus() -> list[str]:
    if not (
        any(map(os.path.exists, _DRIVERS))
        or (sys.platform, platform.machine()) == ("darwin", "arm64")
    ):
        return []
    return subprocess.run(
        [sys.executable, "-P", "-c", _ASK], capture_output=True, text=True
    ).stdout.split()


def assign(wanted: list[tuple[PoolName, str]], found: list[str]) -> list[str]:
    """A device for each worker. `auto` gives cards to prefill first, and shares one only there."""
    if missing := [d for _, d in wanted if d not in ("auto", "cpu", *found)]:
        raise BudgetError(
            f"torch finds no device {missing[0]}; choose from {', '.join(['cpu', *found])}, "
            "or install a torch that is built for it"
        )
    spare = [device for device in found if all(device != named for _, named in wanted)]
    shared, devices = cycle(spare[:] or ["cpu"]), [device for _, device in wanted]
    for index in sorted(range(len(wanted)), key=lambda index: wanted[index][0] != "prefill"):
        if devices[index] == "auto":
            is_prefill = wanted[index][0] == "prefill"
            devices[index] = spare.pop(0) if spare else next(shared) if is_prefill else "cpu"
    return devices


def free_memory_of(device: str, workers: int) -> int:
    """For one of the workers on a card, whether the others have taken their parts yet or not."""
    import torch

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total // workers)
