"""Steps that run wholly on this worker's back end, whether that is one device or a group."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..backends.base import Outputs
from ..sequence import Sequence
from ..slo import micro_batch_load, plain_load
from ..step import Step
from .base import Executor, Task
from .layerwise import LayerwiseStep

if TYPE_CHECKING:
    from ..loop import Engine

_MOST_MICRO_BATCHES = 4


class LocalExecutor(Executor):
    """One step at a time. While `must_interleave`, it gives up the thread after each layer."""

    takes_prompts = may_run_ahead = True

    def __init__(
        self,
        engine: "Engine",
        tasks: deque[Task],
        must_interleave: Callable[[float], bool] = lambda now: False,
        name: str | None = None,
    ) -> None:
        super().__init__(engine.slo)
        self._engine, self._tasks = engine, tasks
        self._must_interleave = must_interleave
        self._name = name  # Of its tasks, in place of their steps' kinds.
        self._done_at = 0.0

    @property
    def has_room(self) -> bool:
        return not self.in_flight

    def _best_micro_batches(self, decoding: list[Sequence]) -> int:
        """While one is verified, a remote drafter makes and sends the others' drafts."""
        slo, delay = self._slo, max(sequence.proposer.delay for sequence in decoding)
        counts = slo.micro_batch_counts(len(decoding), _MOST_MICRO_BATCHES if delay else 1)
        if len(counts) == 1:
            return counts[0]
        plain = plain_load(decoding)

        def seconds(count: int) -> float:
            step = slo.roofline.seconds(micro_batch_load(plain, count, slo.rows_each))
            return max(count * step, step + delay)

        return min(counts, key=seconds)

    def round_seconds(self, decoding: list[Sequence]) -> float:
        return self._slo.costs.assured().seconds(plain_load(decoding))

    def submit(self, step: Step, now: float) -> None:
        super().submit(step, now)
        engine, name, done = self._engine, self._name or step.kind, partial(self._done, step)
        if engine.layerwise and self._must_interleave(now):
            LayerwiseStep(
                step, engine.layerwise, engine.config, self._tasks, done, name, name
            ).start()
        else:
            run = partial(engine.backend.run, step.slices)
            self._tasks.append(Task(name, step.load.rows, run, done, step))

    def _done(self, step: Step, outputs: Outputs, seconds: float, now: float) -> None:
        # A step ahead also ran between the two tasks. After a long pause, its time is unknown.
        between = now - seconds - self._done_at if step.is_ahead else 0.0
        self._done_at = now
        if not between or between < self._slo.roofline.seconds(step.load):
            self._slo.costs.learn(step.cores, step.load, between + seconds)
        self.finish(step, outputs)
