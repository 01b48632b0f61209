"""The `cuda` back end: small steps replay CUDA graphs, and large ones run packed, as they are.

While plain decoding goes on, the next step is launched before this one is waited for, on the guess
that it is the same sequences one token further. Its tokens are this step's picks, which are already
on the device. A wrong guess wastes a step and no more: it wrote KV only past what is computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from ...kvcache.prefix import blocks_for
from .base import Capacity, FfnInput, Groups, Logits, Outputs, Ranked, Rows, Slice, Source
from .eager import WrapOps, to_host
from .fixed import LAST_PICK, FixedStep, Shape

_GRAPH_ROWS = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256


class _Staging:
    """Pinned host memory for one step. There are two, since two steps can be under way."""

    def __init__(self, step: FixedStep, on_gpu: bool) -> None:
        self.inputs = torch.zeros(step.inputs.shape, dtype=torch.int32, pin_memory=on_gpu)
        self.ranked = torch.zeros(step.ranked.shape, pin_memory=on_gpu)
        self.done = torch.cuda.Event() if on_gpu else None


@dataclass(frozen=True)
class _Launched:
    slices: list[Slice]
    staging: _Staging


class CudaBackend:
    samples_on_device = True
    cores = 1

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        cache: DeviceCache,
        capacity: Capacity,
        int8: bool,
        wrap: WrapOps = lambda ops: ops,
    ) -> None:
        self.cache = cache
        self._steps = 0
        self.steps_ahead = 0  # That were guessed right.
        self._config, self._context = config, capacity.context
        self._on_gpu = cache.kv.is_cuda
        self._guess: list[Slice] | None = None
        self._ahead: _Launched | None = None
        self._shapes = [
            Shape(rows, rows, min(rows, capacity.outputs))
            for rows in sorted({min(rows, capacity.rows) for rows in _GRAPH_ROWS})
        ]
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._step = FixedStep(config, source, cache, capacity, int8, wrap)
        with self._step.on_device():
            self._mixed_rows = torch.zeros(
                config.experts, dtype=torch.int64, pin_memory=self._on_gpu
            )
            self._stagings = cycle([_Staging(self._step, self._on_gpu) for _ in range(2)])
            self._logits = torch.zeros(self._step.logits.shape, pin_memory=self._on_gpu)
            if self._on_gpu:
                self._capture(capacity)

    @property
    def progress(self) -> int:
        return self._steps + self._step.progress

    @property
    def expert_rows(self) -> NDArray[np.int64]:
        return self._step.expert_rows + self._mixed_rows.numpy()

    def run(self, slices: Sequence[Slice]) -> Outputs:
        slices = [self._trimmed(part) for part in slices]
        was_foreseen, ahead = slices == self._guess, self._ahead
        with self._step.on_device():
            launched = ahead if was_foreseen and ahead else self._launch(slices)
            self.steps_ahead += launched is ahead
            following = self._following(slices)
            self._ahead = self._launch(following) if was_foreseen and following else None
            if launched.staging.done:
                launched.staging.done.synchronize()
        outputs = self._outputs(launched)
        picks = zip(following or (), launched.staging.ranked[:, 0, 0].tolist(), strict=False)
        self._guess = following and [replace(part, tokens=[int(token)]) for part, token in picks]
        self._steps += 1
        return outputs

    def attend_layer(self, slices: Sequence[Slice], layer: int, rows: Rows | None) -> FfnInput:
        self._guess, self._steps = None, self._steps + 1
        shape, outputs = self._step.exact_shape(slices), sum(part.outputs for part in slices)
        with self._step.on_device():
            self._stage(slices, shape)
            return self._step.attend_layer(shape, outputs, layer, rows)

    def run_ffn(self, layer: int, groups: Groups, rows: Rows) -> Rows:
        return self._step.run_ffn(layer, groups, rows)

    def finish(self, rows: Rows) -> Logits:
        with self._step.on_device():
            return to_host(self._step.model.logits(self._step.ops, self._step.to_device(rows)))

    def _stage(self, slices: Sequence[Slice], shape: Shape) -> _Staging:
        step, staging = self._step, next(self._stagings)
        if staging.done and not staging.done.query():  # A wrong guess may still be reading it.
            staging.done.synchronize()
        used = step.describe(slices, shape, staging.inputs.numpy())
        step.inputs[:used].copy_(staging.inputs[:used], non_blocking=True)
        return staging

    def _launch(self, slices: list[Slice]) -> _Launched:
        step = self._step
        exact = step.exact_shape(slices)
        shape = next((shape for shape in self._shapes if shape.rows >= exact.rows), exact)
        staging = self._stage(slices, shape)
        if shape in self._graphs:
            self._graphs[shape].replay()
        else:
            step.run(shape)
        staging.ranked.copy_(step.ranked, non_blocking=True)
        if self._config.experts > 1:
            self._mixed_rows.copy_(step.mixed_rows, non_blocking=True)
        output = 0
        for part in slices:
            rows, output = slice(output, output + part.outputs), output + part.outputs
            if part.outputs and not part.sampling_params:
                self._logits[rows].copy_(step.logits[rows], non_blocking=True)
        if staging.done:
            staging.done.record()
        return _Launched(slices, staging)

    def _outputs(self, launched: _Launched) -> Outputs:
        ranked, logits = launched.staging.ranked.numpy(), self._logits.numpy()
        outputs: list[Logits | Ranked] = []
        for part in launched.slices:
            for row in range(len(outputs), len(outputs) + part.outputs):
                pairs = zip(*ranked[row].tolist(), strict=True)
                picked = [(int(token), score) for token, score in pairs if score != -torch.inf]
                outputs.append(picked if part.sampling_params else logits[row])
        return outputs

    def _following(self, slices: list[Slice]) -> list[Slice] | None:
        def has_room(part: Slice) -> bool:
            return part.end < min(self._context, len(part.blocks) * self.cache.block_tokens)

        if not all(len(p.tokens) == len(p.sampling_params) == 1 and has_room(p) for p in slices):
            return None
        params = ((each.sampling_params[0].following(),) for each in slices)
        return [
            replace(part, start=part.end, tokens=[LAST_PICK], sampling_params=following)
            for part, following in zip(slices, params, strict=True)
        ]

    def _trimmed(self, part: Slice) -> Slice:
        """With a list of blocks that is its own, and ends where its tokens do."""
        return replace(part, blocks=part.blocks[: blocks_for(part.end, self.cache.block_tokens)])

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
