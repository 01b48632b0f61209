"""The operations that need no KV, with our kernels where torch has none or needs several."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from ....checkpoint.config import ModelConfig
from ....kernels.gpu import matmul, routing, rowwise
from ....kernels.gpu.layout import ROTATED
from ....kernels.gpu.packed import Packed
from ...models.ops import ExpertRouter, Weight
from ...quantization.recipe import QUANTIZED, Recipe, Segment
from ...quantization.source import Source
from ..base import Groups, Rows, max_ffn_rows
from ..eager import EagerOps
from .weights import pack_stack


class GpuOps(EagerOps):
    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        weights: Iterable[Weight],
        like: Tensor,
        precision: str,
    ) -> None:
        self._recipe = Recipe(config, precision)
        self._packed: dict[Weight, list[Packed]] = {}
        self._plan_rotations()
        self._arrivals = matmul.arrival_counters(like.device)
        super().__init__(config, source, weights, like)

    def run_ffn(self, layer: int, groups: Groups, rows: Rows) -> Rows:
        with self.on_device():
            self.progress += 1
            return super().run_ffn(layer, groups, rows)

    def compile_ffn(self, shards: range) -> None:
        """For every format and tile. A compilation while serving would look like a hung worker."""

        def formats(shard: int) -> tuple[object, ...]:
            _, mlp = self.model.shard(shard)
            matrices = self._packed.get(mlp.gate_up, ()), self._packed.get(mlp.down, ())
            return tuple(segment.layout for matrix in matrices for segment in matrix)

        for shard in {formats(shard): shard for shard in shards}.values():
            layer, expert = self._config.layer_and_expert(shard)
            for count in range(1, max_ffn_rows(self._config) + 1, 16):
                rows = np.zeros((count, self._config.hidden_size), np.float32)
                self.run_ffn(layer, [(expert, count)], rows)

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._like.device) if self._like.is_cuda else nullcontext()

    def linear(self, x: Tensor, matrix: Weight, add_to: Tensor | None = None) -> Tensor:
        if packed := self._packed.get(matrix):
            may_unpack = not matrix.is_vocabulary  # The head, unpacked, would take a gigabyte.
            is_rotated = matrix in self._rotated_early
            return matmul.multiply(x, packed, add_to, self._arrivals, is_rotated, may_unpack)
        weights = self._floats[matrix.parts].T
        return x @ weights if add_to is None else add_to.addmm_(x, weights)

    def glu(self, gate_up: Tensor) -> Tensor:
        return rowwise.glu(gate_up, self._config.glu, self._glu_rotates)

    def _route(self, h: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        config, gate = self._config, self._floats[router.gate.parts]
        rule = routing.Rule(
            config.top_k, router.is_sigmoid, config.norm_topk_prob, config.expert_groups,
            config.top_groups, router.input_scale, router.output_scale,
        )  # fmt: skip
        bias, correction, scales = (
            self._floats[w.parts] if w else None
            for w in (router.bias, router.correction, router.expert_scales)
        )
        return routing.route(h.to(gate.dtype) @ gate.T, rule, bias, correction, scales)

    def _weighted_norm(self, x: Tensor, weight: Weight, epsilon: float | None = None) -> Tensor:
        rotates, epsilon = weight in self._rotated_early, epsilon or self._config.norm_epsilon
        return rowwise.norm(x, self._floats[weight.parts], epsilon, rotates)

    def _segments(self, weight: Weight) -> list[Segment]:
        """A matrix for each head stays in floats."""
        is_quantized = self._recipe.precision in QUANTIZED and not weight.heads
        return self._recipe.segments(weight) if is_quantized else []

    def _plan_rotations(self) -> None:
        """A norm or GLU rotates its own result, where all that reads it wants it rotated."""

        def is_rotated(matrix: Weight) -> bool:
            rotations = {segment.format.is_rotated for segment in self._segments(matrix)}
            return rotations == {True} and not matrix.columns % ROTATED

        model = self._recipe.model
        downs = [mlp.down for _, mlp in model.mlps()]
        self._glu_rotates = all(map(is_rotated, downs))
        readers = [(mixer.norm, *mixer.inputs) for mixer in model.attentions]
        readers += [(ffn.norm, mlp.gate_up) for ffn, mlp in model.mlps() if not ffn.router]
        # The norms that rotate, and the matrices whose inputs come rotated.
        self._rotated_early = {
            weight for each in readers if all(map(is_rotated, each[1:])) for weight in each
        }
        self._rotated_early.update(downs if self._glu_rotates else ())

    def _hold(self, weight: Weight, source: Source) -> None:
        if not self._segments(weight):
            super()._hold(weight, source)
        elif (holder := self._recipe.holder(weight)) not in self._packed:
            (stacks,) = pack_stack(source, self._recipe, [holder], self._like.device)
            self._packed[holder] = [stack[0] for stack in stacks]

    def _replacements(self, source: Source) -> Iterator[tuple[Tensor, Tensor]]:
        yield from super()._replacements(source)
        for weight, segments in self._packed.items():
            (stacks,) = pack_stack(source, self._recipe, [weight], torch.device("cpu"))
            for held, stack in zip(segments, stacks, strict=True):
                yield held.words, stack[0].words
