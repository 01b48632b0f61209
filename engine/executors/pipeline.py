"""Pipeline parallelism: several steps in flight, so that every stage has one to work on.

The worker's own rank is the last stage. So logits never cross a link, and a step's task waits for
the earlier stages and then finishes it.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

from ..backends.base import Outputs, PipelineBackend
from ..loop import Engine
from ..sequence import Sequence
from ..slo import micro_batch_load, plain_load
from ..step import Step
from .base import Executor, Task


class PipelineExecutor(Executor):
    takes_prompts = True

    def __init__(self, engine: Engine, tasks: deque[Task]) -> None:
        super().__init__(engine.slo)
        self._backend, self._tasks = cast(PipelineBackend, engine.backend), tasks
        self._scheduler = engine.scheduler
        self._endings: dict[Step, Callable[[], object]] = {}

    @property
    def has_room(self) -> bool:
        """A step that queues for the first stage keeps it busy, but would delay every chat."""
        slo = self._slo
        if not slo.tuning.overlap:
            most = slo.tuning.micro_batches or 1
        elif self._scheduler.decoding():
            most = max(slo.stages, slo.tuning.micro_batches or 1)
        else:
            most = self._scheduler.limits.prompt_steps
        return len(self.in_flight) < most

    def _best_micro_batches(self, decoding: list[Sequence]) -> int:
        """One for each stage: with fewer a stage idles, and with more each is read more often."""
        return self._slo.micro_batch_counts(len(decoding), self._slo.stages)[-1]

    def round_seconds(self, decoding: list[Sequence]) -> float:
        count = self._best_micro_batches(decoding)
        step = self._slo.costs.assured().seconds(micro_batch_load(plain_load(decoding), count))
        return step * max(1, count / self._slo.stages)

    def submit(self, step: Step, now: float) -> None:
        super().submit(step, now)
        end = self._endings[step] = self._backend.begin(step.slices)
        self._tasks.append(Task(step.kind, step.load.rows, end, partial(self._done, step), step))

    def clear(self) -> list[Step]:
        """The other ranks go on with what has begun, so this one must too."""
        for step in self.in_flight:
            self._endings.pop(step)()
        return super().clear()

    def _done(self, step: Step, result: tuple[Outputs, float], waited: float, now: float) -> None:
        outputs, seconds = result
        del self._endings[step]
        self._slo.costs.learn(step.cores, step.load, seconds)
        self.finish(step, outputs)
