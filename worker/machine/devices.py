"""Which devices a machine has, and which worker gets which. It leaves torch unloaded if it can."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Collection
from itertools import cycle, islice

from ...bridge.messages import PoolName
from ..budget import BudgetError

_ASK = """
import json, torch
found = {f"cuda:{i}": torch.cuda.mem_get_info(i)[0] for i in range(torch.cuda.device_count())}
print(json.dumps(found or ({"mps": 0} if torch.backends.mps.is_available() else {})))
"""
_DRIVERS = "/dev/nvidiactl", "/dev/dxg"  # The second is WSL's.


def gpus() -> dict[str, int]:
    """With the bytes that are free on each GPU, the roomiest first."""
    is_mac = (sys.platform, platform.machine()) == ("darwin", "arm64")
    if not (is_mac or _has_driver()):
        return {}
    asked = subprocess.run([sys.executable, "-P", "-c", _ASK], stdout=subprocess.PIPE)
    found: dict[str, int] = {} if asked.returncode else json.loads(asked.stdout.splitlines()[-1])
    return dict(sorted(found.items(), key=lambda gpu: -(gpu[1] >> 30)))


def assign(
    wanted: list[tuple[PoolName, str]], found: Collection[str], require_gpu: bool = False
) -> list[str]:
    """A device for each worker. `auto` gives GPUs to prefill first, and shares one only there."""
    if not found and any(d.startswith("cuda") or (d == "auto" and require_gpu) for _, d in wanted):
        raise BudgetError(f"{_why_no_gpu()}; or choose the device cpu")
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


def _has_driver() -> bool:
    return any(map(os.path.exists, _DRIVERS))


def _why_no_gpu() -> str:
    if _has_driver():
        return "torch can use no GPU; install its CUDA build, and an NVIDIA driver as new as that"
    return (
        "no GPU is visible; install NVIDIA's driver, and for a container the NVIDIA Container "
        "Toolkit, and start that with --gpus all"
    )


def for_ranks(listed: str, ranks: int, workers: int | None) -> list[str]:
    """One device for each rank. With two ranks, `cuda:2` is short for `cuda:2,cuda:3`."""
    devices = listed.split(",")
    if ranks > 1 and len(devices) == 1 and listed.startswith("cuda:"):
        first = int(listed.removeprefix("cuda:"))
        return [
            f"cuda:{first + index}" for index in range(ranks * (1 if workers is None else workers))
        ]
    if len(devices) > 1 and len(devices) % ranks:
        raise BudgetError(
            f"{len(devices)} devices make no whole groups of {ranks}; list one for each rank"
        )
    count = max(ranks, len(devices)) if workers is None else ranks * workers
    return list(islice(cycle(devices), count))


def check_group(devices: list[str]) -> None:
    found = {device for device in devices if device.startswith("cuda")}
    if len(devices) > 1 and set(devices) != {"cpu"} and len(found) < len(devices):
        raise BudgetError(
            f"{len(devices)} ranks cannot be on {', '.join(devices)}; "
            "give each a CUDA card of its own, or give the pool the device cpu"
        )


def free_memory_of(device: str) -> int:
    import torch

    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
