"""One rank's part in a pipeline's step: rows from the stage before, and rows to the one after.

Rows cross as float32, so nothing is lost. After them comes one more number: the seconds that the
stages have computed for so far.
"""

import time
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from msgspec import Struct
from numpy.typing import NDArray

from ...backends.base import Outputs, Slice, StageBackend
from .group import Group


class StageStep(Struct, tag=True):
    slices: list[Slice]
    hidden_size: int


class Arrival(NamedTuple):
    """A step whose rows are on their way, unless this is the first stage."""

    step: StageStep
    numbers: NDArray[np.float32] | None = None
    transfer: Any = None


def expect(step: StageStep, group: Group) -> Arrival:
    """Call it as soon as the step is known, so that its rows cross while the last one runs."""
    if (before := group.rank + group.stage_size) >= group.size:
        return Arrival(step)
    rows = sum(len(part.tokens) for part in step.slices)
    numbers = np.empty(rows * step.hidden_size + 1, np.float32)
    return Arrival(step, numbers, dist.irecv(torch.from_numpy(numbers), before, group.activations))


class Stage:
    def __init__(self, backend: StageBackend, group: Group) -> None:
        self._backend, self._group = backend, group
        self._sending: Any = None

    def run(self, arrival: Arrival) -> tuple[Outputs, float]:
        (step, numbers, transfer), group = arrival, self._group
        rows, seconds = None, 0.0
        if numbers is not None:
            transfer.wait()
            rows, seconds = numbers[:-1].reshape(-1, step.hidden_size), float(numbers[-1])
        started = time.monotonic()
        result = self._backend.run_stage(step.slices, rows)
        seconds += time.monotonic() - started
        if (after := group.rank - group.stage_size) >= 0:
            if self._sending:
                self._sending.wait()
            numbers = np.append(np.asarray(result), np.float32(seconds))
            self._sending = dist.isend(torch.from_numpy(numbers), after, group.activations)
        return result, seconds
