"""This machine as the planner's devices: its CPU measured, and its GPUs found in the catalogue."""

import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from timeit import repeat

import numpy as np
import psutil

from ...kernels.native import best_isa, cpu, zeros
from ...planner.hardware.catalogue import Device, row_for
from ...planner.hardware.machines import ARITHMETIC_SHARE, BANDWIDTH_SHARE
from ...planner.output.wording import counted, number
from ...worker.machine.cgroups import memory_limit
from ...worker.machine.devices import gpus
from ...worker.machine.host import free_memory, usable_cores

_WIDTH = 2048  # Of the matrices that are timed.
_STREAMED_BYTES = 1 << 29  # Far more than a CPU's caches hold.
_CHUNK_ROWS = 96  # Enough for arithmetic to set the pace.
_TRIALS = 15
_BUSY_PERCENT = 25
_ETHERNET = 1.25e9, 50e-6  # Between the CPUs of several such machines, as in the catalogue.


def this_machine(catalogue: list[Device]) -> dict[Device, int]:
    limit = memory_limit()
    memory = min(free_memory(), limit.size - limit.taken) if limit else free_memory()
    cards = Counter(_described(gpu, memory) for gpu in gpus().free)
    offer = {_gpu(catalogue, *card): count for card, count in cards.items()}
    return offer | {_cpu(memory): 1}


def _described(gpu: str, host_memory: int) -> tuple[str, int]:
    """Its name and its memory. A Mac's is the host's."""
    if gpu == "mps":
        asked = "sysctl", "-n", "machdep.cpu.brand_string"
        return subprocess.check_output(asked, text=True).strip(), host_memory
    import torch

    properties = torch.cuda.get_device_properties(gpu)
    return properties.name, properties.total_memory


def _gpu(catalogue: list[Device], name: str, memory: int) -> Device:
    own_name = f"this machine's {name}"
    if not (row := row_for(catalogue, name, memory)):
        origin = f"{name} is not in the catalogue; add it to a copy, and pass that as --catalogue."
        return Device(own_name, memory, 0, {}, origin=origin)
    origin = f"The speeds of {own_name} are not measured: they are the catalogue's for {row.name}."
    return replace(row, name=own_name, memory=memory, origin=origin)


def _cpu(memory: int) -> Device:
    cores, busy = len(usable_cores()), psutil.cpu_percent(interval=0.2)
    bandwidth, int8, floats = cpu_speeds(cores, min(_STREAMED_BYTES, memory // 4))
    origin = (
        f"This machine's CPU was measured just now, on {counted(cores, 'core')} with "
        f"{number(memory / 1e9)} GB free: it reads weights at {number(bandwidth / 1e9)} GB/s, and "
        f"does {number(int8 / 1e12)} TOPS in int8."
    )
    if busy > _BUSY_PERCENT:
        origin += f" Other work kept it {busy:.0f}% busy, so expect more when it is idle."
    # The planner takes a share of a maker's peak, but these speeds were reached.
    return Device(
        "this machine's CPU",
        memory,
        bandwidth / BANDWIDTH_SHARE,
        {"int8": int8 / ARITHMETIC_SHARE, "bf16": floats / ARITHMETIC_SHARE},
        link_bandwidth=_ETHERNET[0],
        link_latency=_ETHERNET[1],
        back_end="cpu",
        origin=origin,
    )


def cpu_speeds(cores: int, streamed_bytes: int) -> tuple[float, float, float]:
    """Each second: bytes of weights read and int8 operations, by our kernels, and float32 ones."""
    team = cpu.Team([(-1, -1)] * cores)

    def int8_layout(outputs: int) -> cpu.Layout:
        return cpu.Layout(outputs, _WIDTH, bits=8, group=64, block=64)

    def multiplying(rows: int, outputs: int) -> float:
        program = cpu.Program(best_isa(), team, rows, rows, context=1, blocks=[], vocabulary=1)
        inputs, out = zeros((rows, _WIDTH), np.float32), zeros((rows, outputs), np.float32)
        layout = int8_layout(outputs)
        program.multiply(inputs, layout, zeros((layout.bytes,), np.uint8), out)
        program.end_segment()
        return _least_seconds(lambda: program.replay(0, rows))

    many, few = streamed_bytes // _WIDTH // 32 * 32, 128 * 32 * cores
    bandwidth = int8_layout(many).bytes / multiplying(1, many)
    int8 = 2 * _CHUNK_ROWS * few * _WIDTH / multiplying(_CHUNK_ROWS, few)
    square = np.ones((1024, 1024), np.float32)
    return bandwidth, int8, 2 * len(square) ** 3 / _least_seconds(lambda: square @ square)


def _least_seconds(work: Callable[[], object]) -> float:
    """The quickest trial is the one that other processes disturbed least."""
    return min(repeat(work, number=1, repeat=_TRIALS))
