"""The `cuda` back end: small steps replay CUDA graphs, and large ones run packed, as they are.

While plain decoding goes on, the next step is launched before this one is waited for, on the guess
that it is the same sequences one token further. Its tokens are this step's picks, which are already
on the device. A wrong guess wastes a step and no more: it wrote KV only past what is computed.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle

import torch

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from .base import Capacity, Logits, Outputs, Ranked, Slice, Source
from .fixed import LAST_PICK, FixedStep, Shape

_GRAPH_ROWS = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256


class _Staging:
    """Pinned host memory for one step. There are two, since two steps can be under way."""

    def __init__(self, step: FixedStep, on_card: bool) -> None:
        self.inputs = torch.zeros(step.inputs.shape, dtype=torch.int32, pin_memory=on_card)
        self.ranked = torch.zeros(step.ranked.shape, pin_memory=on_card)
        self.done = torch.cuda.Event() if on_card else None


@dataclass(frozen=True)
class _Launched:
    slices: list[Slice]
    staging: _Staging


class CudaBackend:
    picks = True
    cores = 1

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        cache: DeviceCache,
        capacity: Capacity,
        int8: bool,
    ) -> None:
        self.cache = cache
        self.progress = 0
        self.steps_ahead = 0  # That were guessed right.
        self._context = capacity.context
        self._on_card = cache.kv.is_cuda
        self._guess: list[Slice] | None = None
        self._ahead: _Launched | None = None
        self._shapes = [
            Shape(rows, rows, min(rows, capacity.outputs))
            for rows in sorted({min(rows, capacity.rows) for rows in _GRAPH_ROWS})
        ]
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        with self._device():
            self._step = FixedStep(config, source, cache, capacity, int8)
            self._stagings = cycle([_Staging(self._step, self._on_card) for _ in range(2)])
            self._logits = torch.zeros(self._step.logits.shape, pin_memory=self._on_card)
            if self._on_card:
                self._capture(capacity)

    def run(self, slices: Sequence[Slice]) -> Outputs:
        slices = [self._trimmed(part) for part in slices]
        was_foreseen, ahead = slices == self._guess, self._ahead
        with self._device():
            launched = ahead if was_foreseen and ahead else self._launch(slices)
            self.steps_ahead += launched is ahead
            following = self._following(slices)
            self._ahead = self._launch(following) if was_foreseen and following else None
            if launched.staging.done:
                launched.staging.done.synchronize()
        outputs = self._outputs(launched)
        self._guess = following and [
            replace(part, tokens=[int(token)])
            for part, token in zip(
                following, launched.staging.ranked[:, 0, 0].tolist(), strict=False
            )
        ]
        self.progress += 1
        return outputs

    def _launch(self, slices: list[Slice]) -> _Launched:
        step, staging = self._step, next(self._stagings)
        if staging.done and not staging.done.query():  # A wrong guess may still be reading it.
            staging.done.synchronize()
        exact = step.exact_shape(slices)
        shape = next((shape for shape in self._shapes if shape.rows >= exact.rows), exact)
        used = step.describe(slices, shape, staging.inputs.numpy())
        step.inputs[:used].copy_(staging.inputs[:used], non_blocking=True)
        if shape in self._graphs:
            self._graphs[shape].replay()
        else:
            step.run(shape)
        staging.ranked.copy_(step.ranked, non_blocking=True)
        output = 0
        for part in slices:
            rows, output = slice(output, output + part.outputs), output + part.outputs
            if part.outputs and not part.draws:
                self._logits[rows].copy_(step.logits[rows], non_blocking=True)
        if staging.done:
            staging.done.record()
        return _Launched(slices, staging)

    def _outputs(self, launched: _Launched) -> Outputs:
        ranked, logits = launched.staging.ranked.numpy(), self._logits.numpy()
        outputs: list[Logits | Ranked] = []
        for part in launched.slices:
            for row in range(len(outputs), len(outputs) + part.outputs):
                tokens, scores = ranked[row].tolist()
                picked = [
                    (int(t), s) for t, s in zip(tokens, scores, strict=True) if s != -torch.inf
                ]
                outputs.append(picked if part.draws else logits[row])
        return outputs

    def _following(self, slices: list[Slice]) -> list[Slice] | None:
        def has_room(part: Slice) -> bool:
            return part.end < min(self._context, len(part.blocks) * self.cache.block_tokens)

        if not all(len(p.tokens) == len(p.draws) == 1 and has_room(p) for p in slices):
            return None
        return [
            replace(p, start=p.end, tokens=[LAST_PICK], draws=(p.draws[0].following(),))
            for p in slices
        ]

    def _trimmed(self, part: Slice) -> Slice:
        """With a list of blocks that is its own, and ends where its tokens do."""
        return replace(part, blocks=part.blocks[: -(-part.end // self.cache.block_tokens)])

    def _capture(self, capacity: Capacity) -> None:
        """Each shape runs once first, on padding alone: nothing may compile during a capture, or
        while we serve."""
        step, staging = self._step, next(self._stagings)
        largest = Shape(capacity.rows, 1, capacity.outputs)
        step.describe([], largest, staging.inputs.numpy())
        step.inputs.copy_(staging.inputs)
        for shape in largest, Shape(capacity.rows, 1, 1), *self._shapes:
            step.run(shape)
        torch.cuda.synchronize()
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for shape in reversed(self._shapes):  # The smaller then fit in the memory of the larger.
            self._graphs[shape] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[shape], pool, stream):
                step.run(shape)

    def _device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.cache.kv.device) if self._on_card else nullcontext()
