"""What the engine asks of an executor, and what an executor gives the compute thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from ..backends.base import Outputs
from ..sequence import Sequence
from ..slo import SloPolicy, micro_batch_load, plain_load
from ..step import Step


class Task(NamedTuple):
    """One call on the compute thread: a whole step, or a part of one layer."""

    name: str  # As traces show it.
    rows: int
    run: Callable[[], Any]
    done: Callable[[Any, float, float], None]  # Gets the result, its seconds, and the time.
    step: Step | None = None  # If it is the whole of one.
    may_be_brief: bool = True  # Whether the last task of its name says how long it will take.


class Executor(ABC):
    """Runs the steps of the sequences that it takes. Several may be in flight."""

    takes_prompts = False
    may_run_ahead = False  # Whether its back end may begin a step before the last is committed.

    def __init__(self, slo: SloPolicy) -> None:
        self._slo = slo
        self.micro_batches = 1  # As last chosen.
        self.in_flight: list[Step] = []
        self._finished: list[tuple[Step, Outputs]] = []

    @property
    def has_room(self) -> bool:
        """Whether it might take a step now."""
        return True

    def takes(self, sequence: Sequence) -> bool:
        """Whether it runs this sequence's decode steps."""
        return True

    def batch_size(self, decoding: list[Sequence]) -> int:
        """How many of its sequences its next step should have. Some may be in flight."""
        if not decoding:
            return 0
        self.micro_batches = count = self._best_micro_batches(decoding)
        self._slo.micro_batch = micro_batch_load(plain_load(decoding), count)
        return -(-len(decoding) // count) if len(self.in_flight) < count else 0

    @abstractmethod
    def _best_micro_batches(self, decoding: list[Sequence]) -> int:
        """More of them hide a longer wait for the other pool, and each reads the weights again."""

    @abstractmethod
    def round_seconds(self, decoding: list[Sequence]) -> float:
        """For each to take one step with no draft, on the cores that nobody can take back."""

    def submit(self, step: Step, now: float) -> None:
        self.in_flight.append(step)

    def poll(self) -> list[tuple[Step, Outputs]]:
        """The steps that have finished. Their outputs last until the next task runs."""
        finished, self._finished = self._finished, []
        return finished

    def clear(self) -> list[Step]:
        """Forget the steps in flight, and return them."""
        steps, self.in_flight = self.in_flight, []
        return steps

    def finish(self, step: Step, outputs: Outputs) -> None:
        """For the next `poll`."""
        self.in_flight.remove(step)
        self._finished.append((step, outputs))
