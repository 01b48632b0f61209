"""Which devices a machine has, and which worker gets which. It leaves torch unloaded if it can."""

import json
import logging
import os
import platform
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import cycle, islice

from ...bridge.messages.base import PoolName
from ..budget import BudgetError
from . import probe
from .probe import Probe

log = logging.getLogger(__name__)

_NVIDIA_NODE, _WSL_NODE = "/dev/nvidiactl", "/dev/dxg"  # WSL has its own for any maker's GPU.
_NO_DRIVER = (
    "no GPU is visible; install NVIDIA's driver, and for a container the NVIDIA Container "
    "Toolkit, and start that with --gpus all"
)


@dataclass(frozen=True)
class Gpus:
    """A fault is part of a line: what is wrong, and what to do."""

    free: dict[str, int] = field(default_factory=dict)  # Bytes on each, the roomiest first.
    card_faults: dict[str, str] = field(default_factory=dict)
    cuda_fault: str = ""  # Why none can be used, on a machine that has a driver.

    @property
    def faults(self) -> list[str]:
        return [self.cuda_fault] if self.cuda_fault else list(self.card_faults.values())


def gpus() -> Gpus:
    is_mac = (sys.platform, platform.machine()) == ("darwin", "arm64")
    if not (is_mac or _has_driver()):
        return Gpus()
    command = sys.executable, "-P", probe.__file__
    asked = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if asked.returncode:
        said = asked.stderr.strip().rpartition("\n")[2] or f"status {asked.returncode}"
        fault = f"torch failed as it looked for GPUs ({said}); check its install and the driver's"
        return Gpus(cuda_fault=fault)
    found = Probe(**json.loads(asked.stdout.splitlines()[-1]))
    return Gpus(found.free) if is_mac else diagnosed(found)


def diagnosed(found: Probe) -> Gpus:
    return Gpus(
        dict(sorted(found.free.items(), key=lambda gpu: -(gpu[1] >> 30))),
        {device: _card_fault(device, error) for device, error in found.errors.items()},
        found.error and _cuda_fault(found),
    )


def assign(wanted: list[tuple[PoolName, str]], found: Gpus, require_gpu: bool = False) -> list[str]:
    """A device for each worker. `auto` gives GPUs to prefill first, and shares one only there."""
    devices = [device for _, device in wanted]
    _check_usable(devices, found, require_gpu)
    spare = [device for device in found.free if device not in devices]
    shared = cycle(spare[:] or ["cpu"])
    automatic = [index for index, device in enumerate(devices) if device == "auto"]
    for index in sorted(automatic, key=lambda index: wanted[index][0] != "prefill"):
        is_prefill = wanted[index][0] == "prefill"
        devices[index] = spare.pop(0) if spare else next(shared) if is_prefill else "cpu"
    if automatic and found.faults:
        taken = dict.fromkeys(devices[index].replace("cpu", "the CPU") for index in automatic)
        log.warning("Using %s, since %s.", " and ".join(taken), "; and ".join(found.faults))
    return devices


def _check_usable(devices: list[str], found: Gpus, require_gpu: bool) -> None:
    for device in devices:
        fault = found.card_faults.get(device)
        if not found.free and (device.startswith("cuda") or (device == "auto" and require_gpu)):
            fault = fault or "; and ".join(found.faults) or _NO_DRIVER
        if fault:
            raise BudgetError(f"{fault}; or choose the device {' or '.join([*found.free, 'cpu'])}")
        if device not in ("auto", "cpu", *found.free):
            raise BudgetError(
                f"torch finds no device {device}; choose from {', '.join(['cpu', *found.free])}, "
                "or install a torch that is built for it"
            )


def _has_driver() -> bool:
    return os.path.exists(_NVIDIA_NODE) or (os.path.exists(_WSL_NODE) and bool(probe.driver_cuda()))


def _cuda_fault(found: Probe) -> str:
    driver, built = found.driver_cuda, found.torch_cuda
    fitting = f"a torch that is built for CUDA {driver} or older" if driver else "its CUDA build"
    if not built:
        return f"this torch is built without CUDA; install {fitting} (see pytorch.org)"
    if not driver:
        return (
            "the NVIDIA driver's libcuda.so.1 cannot be loaded; install it, or add its folder to "
            "LD_LIBRARY_PATH"
        )
    if "too old" in found.error:  # Not merely older: a driver runs later minor versions too.
        return (
            f"the NVIDIA driver supports CUDA {driver}, and torch is built for CUDA {built}; "
            f"update the driver, or install {fitting} (see pytorch.org)"
        )
    return (
        f"torch, built for CUDA {built}, cannot start on this driver for CUDA {driver} "
        f"({found.error}); check that nvidia-smi lists a GPU, and CUDA_VISIBLE_DEVICES"
    )


def _card_fault(device: str, error: str) -> str:
    if "no kernel image" in error:
        return f"this torch has no kernels for {device}; install a build that supports that card"
    return f"{device} cannot be used ({error}); see in nvidia-smi whether another process holds it"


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


def check_group(devices: list[str], stages: int = 1) -> None:
    """The stages of a pipeline may be unlike. The ranks of one are all cards, or all on the CPU."""
    others, size = [device for device in devices if device != "cpu"], len(devices) // stages
    kinds = [{each[:3] for each in devices[n : n + size]} for n in range(0, len(devices), size)]
    if len(set(others)) < len(others) or any(len(kind) > 1 for kind in kinds):
        raise BudgetError(
            f"{len(devices)} ranks cannot be on {', '.join(devices)}; "
            "give each a CUDA card of its own, or give the pool the device cpu"
        )


def free_memory_of(device: str) -> int:
    import torch

    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
