"""A step that runs a layer at a time, so that its feed-forward layers can run elsewhere.

All that it has between two tasks is its rows, so other steps can use the back end meanwhile.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ...checkpoint.config import ModelConfig
from ..backends.base import FfnInput, FfnOutput, LayerwiseBackend, Outputs, Rows
from ..step import Step
from .base import Task
from .ffn_batches import FfnBatch, combine, dispatch


class FfnPlacement:
    """Where a step's feed-forward layers run. With this one, they all run here."""

    def holder_of(self, shard: int, rows: int) -> str | None:
        """The worker that is to run these rows, or None for this one."""
        return None

    def run(self, step: "LayerwiseStep", holder: str | None, batch: FfnBatch, now: float) -> None:
        """Sooner or later, it gives the batch to the step's `absorb` or `run_here`."""
        step.run_here(batch)


@dataclass(eq=False)
class LayerwiseStep:
    step: Step
    backend: LayerwiseBackend
    config: ModelConfig
    tasks: deque[Task]
    done: Callable[[Outputs, float, float], None]  # As a task's, with the seconds of all of them.
    attention_name: str
    ffn_name: str
    placement: FfnPlacement = field(default_factory=FfnPlacement)

    _seconds: float = field(default=0.0, init=False)
    _awaited: int = field(default=0, init=False)  # Rows of the current layer.

    def start(self) -> None:
        self._queue_attention(0, lambda: None)

    def run_here(self, batch: FfnBatch) -> None:
        def done(output: Rows, seconds: float, now: float) -> None:
            self._seconds += seconds
            self.absorb(batch, output)

        run = partial(self.backend.run_ffn, batch.layer, batch.groups, batch.rows)
        self.tasks.append(Task(self.ffn_name, len(batch.rows), run, done))

    def absorb(self, batch: FfnBatch, output: Rows) -> None:
        self._results.append((batch, output))
        self._awaited -= len(batch.rows)
        if not self._awaited:
            self._next_layer(batch.layer + 1)

    def _queue_attention(self, layer: int, before: Callable[[], FfnOutput | None]) -> None:
        def run() -> FfnInput:
            return self.backend.attend_layer(self.step.slices, layer, before())

        done = partial(self._attended, layer)
        self.tasks.append(Task(self.attention_name, self.step.load.rows, run, done))

    def _attended(self, layer: int, input: FfnInput, seconds: float, now: float) -> None:
        self._seconds += seconds
        batches = list(dispatch(self.config, layer, input, self.placement.holder_of))
        self._input, self._awaited = input, sum(len(batch.rows) for _, batch in batches)
        self._results: list[tuple[FfnBatch, Rows]] = []
        for holder, batch in batches:
            self.placement.run(self, holder, batch, now)
        if not batches:  # The layer has no experts, or it is the last and no row wants logits.
            self._next_layer(layer + 1)

    def _next_layer(self, layer: int) -> None:
        output = partial(combine, self.config, self._input, self._results)
        if layer < self.config.layers:
            self._queue_attention(layer, output)
            return

        def run() -> Outputs:
            return self.backend.finish(self.step.slices, output()) if len(self._input.rows) else []

        def done(outputs: Outputs, seconds: float, now: float) -> None:
            self.done(outputs, self._seconds + seconds, now)

        self.tasks.append(Task(self.attention_name, self.step.load.rows, run, done))
